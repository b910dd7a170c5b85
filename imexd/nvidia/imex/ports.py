"""Whether IMEX's ports are free, and who listens on them."""

import contextlib
import errno
import os
import socket
from pathlib import Path

from imexd.problem import ImexdError, Problem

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


def held_by_stranger(port: int, group: int) -> bool:
    """Whether the port has listeners and none is in our daemon's group. False if /proc hides it."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return False  # the /proc of another PID namespace
        listeners = _listeners(port)
        if not listeners or listeners & _sockets(group):
            return False
        return not any(listeners & _sockets(pid) for pid in _members(group))
    except OSError:
        return False


def _listeners(port: int) -> set[str]:
    found, suffix = set(), f":{port:04X}"
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as rows:
            next(rows)
            for columns in map(str.split, rows):
                if columns[3] != "0A":
                    break  # listeners come first, and a busy host has very many of the rest
                if columns[1].endswith(suffix):
                    found.add(f"socket:[{columns[9]}]")
    return found


def _sockets(pid: int) -> set[str]:
    found = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(link))
    return found


def _members(group: int) -> list[int]:
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == group:
                found.append(pid)
    return found
