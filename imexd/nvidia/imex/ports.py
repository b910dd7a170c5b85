"""Whether IMEX's ports are free, and who listens on them."""

import contextlib
import errno
import socket

from imexd.common.problem import ImexdError, Problem

ONLY_ONE_IMEX = (
    "either the host's nvidia-imex.service runs, or this node's previous pod is still terminating"
)
ONLY_ONE_IMEX_FIX = (
    "run `systemctl disable --now nvidia-imex` on the host, or wait for that pod; "
    "imexd starts once the other is gone"
)


def stream_socket(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)


def in_use(port: int) -> Problem:
    cause = f"another IMEX holds port {port}: {ONLY_ONE_IMEX}"
    return Problem("imex-in-use", cause, ONLY_ONE_IMEX_FIX)


def require_free(address: str, port: int) -> None:
    try:
        with stream_socket(address) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = in_use(port)
            raise ImexdError(problem.code, problem.cause, problem.fix) from None
        raise ImexdError(
            "address-not-local",
            f"cannot listen on {address} port {port}: {error.strerror}",
            "check that POD_IP and BIND_INTERFACE_IP are addresses of this node",
        ) from None


def is_open(address: str, port: int) -> bool:
    with contextlib.suppress(OSError), stream_socket(address) as probe:
        probe.settimeout(0.05)  # the address is local, so only a full backlog takes any time
        return probe.connect_ex((address, port)) == 0
    return False
