import socket
import threading
import time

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

    found = addresses.of_nodes({"a": "FD00:0::1", "b": "b-ib"}, "b", 0)

    assert found == {"a": "fd00::1", "b": "10.0.0.2"}


def test_an_own_name_on_loopback_gives_way_to_the_address_that_reaches_a_peer(names):
    names["a"] = ["127.0.1.1"]

    assert addresses.of_nodes({"a": "a", "b": "127.9.9.9"}, "a", 0)["a"] == "127.0.0.1"


@pytest.mark.parametrize("known", [{}, {"b": ["127.0.1.1"]}])
def test_a_peer_without_a_reachable_address_is_named(names, known):
    names |= known

    with pytest.raises(ImexdError, match=r"known for gpu2 \(b\)"):
        addresses.of_nodes({"gpu1": "10.0.0.1", "gpu2": "b"}, "gpu1", 0)


def test_all_names_are_looked_up_at_once(monkeypatch):
    together = threading.Barrier(18)

    def getaddrinfo(host, *_, **__):
        together.wait(30)
        return [(0, 0, 0, "", (f"10.0.0.{host[1:]}", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    hosts = {f"n{n}": f"n{n}" for n in range(1, 19)}

    found = addresses.of_nodes(hosts, "n1", time.monotonic() + 60)
    assert list(found.values()) == [f"10.0.0.{n}" for n in range(1, 19)]


@pytest.mark.parametrize("seconds", [60, 0])
def test_a_silent_name_server_is_asked_again_and_never_replaced_by_a_guess(monkeypatch, seconds):
    answers = [[(0, 0, 0, "", ("10.0.0.1", 0))], None]

    def getaddrinfo(*_, **__):
        if not (answer := answers.pop()):
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return answer

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    arguments = {"a": "a", "b": "127.9.9.9"}, "a", time.monotonic() + seconds

    if seconds:
        assert addresses.of_nodes(*arguments)["a"] == "10.0.0.1"
    else:
        with pytest.raises(ImexdError, match="no name server answered"):
            addresses.of_nodes(*arguments)
