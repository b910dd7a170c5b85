import os
import socket

import pytest

from imexd.common.problem import ImexdError
from imexd.nvidia.imex import failures, ports


def refusal(port, *imex_ports):
    with pytest.raises(ImexdError) as raised:
        ports.require_free("127.0.0.1", port, *([imex_ports] if imex_ports else []))
    return raised.value.problem


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_a_listener_that_is_not_imex_is_named(listener):
    problem = refusal(listener)

    assert (problem.code, f"(pid {os.getpid()}) listens" in problem.cause) == ("port-in-use", True)
    assert "SERVER_PORT" in problem.fix


def test_an_outgoing_connection_gets_the_advice_to_reserve_the_ports(listener):
    with socket.create_connection(("127.0.0.1", listener)) as outgoing:
        port = outgoing.getsockname()[1]
        problem = refusal(port, port, 50005)

    assert (problem.code, "outgoing connection" in problem.cause) == ("port-in-use", True)
    assert f"{port},50005 to the sysctl net.ipv4.ip_local_reserved_ports" in problem.fix


def test_a_listener_out_of_sight_counts_as_imex_only_if_both_ports_are_held(listener, monkeypatch):
    monkeypatch.setattr(ports, "_owner", lambda _: None)  # as in a pod without hostPID
    with socket.create_server(("127.0.0.1", 0)) as second:
        both = listener, second.getsockname()[1]
        assert refusal(listener, *both).code == "imex-in-use"
    assert refusal(listener, *both).code == "port-in-use"


@pytest.mark.parametrize(
    ("said", "code"),
    [
        ("Failed to bind 10.0.0.1:50000: Address already in use", "port-in-use"),
        ("failed to allocate a session: NV_ERR_IN_USE", "imex-in-use"),
    ],
)
def test_a_failed_bind_does_not_blame_another_imex(said, code):
    assert failures.explain(1, [said], served=False, imex="", driver="").code == code
