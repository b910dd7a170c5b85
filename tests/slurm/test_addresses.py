import socket

import pytest

from imexd.common.problem import ImexdError
from imexd.slurm import addresses


@pytest.fixture
def names(monkeypatch):
    known = {}

    def getaddrinfo(host, *_, **__):
        if host not in known:
            raise socket.gaierror
        return [(0, 0, 0, "", (address, 0)) for address in known[host]]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return known


@pytest.mark.parametrize("order", [1, -1])
def test_every_node_picks_the_same_address_of_a_name(names, order):
    names["b-ib"] = ["fd00::2", "10.1.0.2", "127.0.1.1", "10.0.0.2"][::order]

    found = addresses.of_nodes({"a": "FD00:0::1", "b": "b-ib"}, "b")

    assert found == {"a": "fd00::1", "b": "10.0.0.2"}


def test_an_own_name_on_loopback_gives_way_to_the_address_that_reaches_a_peer(names):
    names["a"] = ["127.0.1.1"]

    assert addresses.of_nodes({"a": "a", "b": "127.9.9.9"}, "a")["a"] == "127.0.0.1"


@pytest.mark.parametrize("known", [{}, {"b": ["127.0.1.1"]}])
def test_a_peer_without_a_reachable_address_is_named(names, known):
    names |= known

    with pytest.raises(ImexdError, match=r"known for gpu2 \(b\)"):
        addresses.of_nodes({"gpu1": "10.0.0.1", "gpu2": "b"}, "gpu1")
