"""Whether IMEX's ports are free, and which program has one that is not."""

import contextlib
import errno
import functools
import glob
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from imexd.common.problem import ImexdError, Problem
from imexd.common.text import decode
from imexd.nvidia.tools import IMEX

OTHER_PROGRAM = "port-in-use"
CHANGE_PORT = "stop that program, or set another SERVER_PORT or IMEX_CMD_PORT on every node"
_WILDCARDS = {"0.0.0.0", "::"}


class _Socket(NamedTuple):
    port: int
    listens: bool
    inode: str


class _Process(NamedTuple):
    pid: str
    name: str
    is_imex: bool


def another_imex(evidence: str) -> Problem:
    return Problem(
        "imex-in-use",
        f"{evidence}: either the host's nvidia-imex.service runs, "
        "or this node's previous pod is still terminating",
        "wait for that pod, or run `systemctl disable --now nvidia-imex` on the host, which ends "
        "the jobs that use it; imexd starts once the other is gone. "
        "`imexd observe` watches that IMEX and leaves it running",
    )


def in_use(port: int) -> Problem:
    return another_imex(f"another IMEX holds port {port}")


def how_to_reserve(imex_ports: Sequence[int]) -> str:
    numbers = ",".join(map(str, imex_ports))
    return f"add {numbers} to the sysctl net.ipv4.ip_local_reserved_ports on the host"


def stream_socket(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)


def require_free(address: str, port: int, imex_ports: Sequence[int] = (50000, 50005)) -> None:
    try:
        with stream_socket(address) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = _who_has(address, port, imex_ports)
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


def imex_at(address: str, port: int) -> tuple[int, int | None] | None:
    """The inode of the socket that listens there, and IMEX's PID if its process can be seen."""
    if not (listener := next((s for s in _sockets_at(address, {port}) if s.listens), None)):
        return None
    if not (owner := _owner(listener.inode)):
        return int(listener.inode), None
    return (int(listener.inode), int(owner.pid)) if owner.is_imex else None


def _who_has(address: str, port: int, imex_ports: Sequence[int]) -> Problem:
    sockets = list(_sockets_at(address, {port, *imex_ports}))
    listening = {each.port for each in sockets if each.listens}
    inodes = [s.inode for s in sockets if s.port == port and s.listens == (port in listening)]
    owner = _owner(inodes[0]) if inodes else None
    # A pod without hostPID sees the host's sockets, but not its processes.
    if owner.is_imex if owner else listening >= set(imex_ports):
        return in_use(port)
    program = f"{owner.name} (pid {owner.pid})" if owner else "a program that imexd cannot see"
    if port in listening:
        fix = CHANGE_PORT if owner else f"run `ss -ltnp` on the host to find it; {CHANGE_PORT}"
        return Problem(OTHER_PROGRAM, f"{program} listens on IMEX's port {port}", fix)
    cause = f"{program} has IMEX's port {port} for an outgoing connection"
    fix = f"imexd starts once that ends; to prevent it, {how_to_reserve(imex_ports)}"
    return Problem(OTHER_PROGRAM, cause, fix)


def _sockets_at(address: str, ports: set[int]) -> Iterator[_Socket]:
    """The TCP sockets on those ports whose address overlaps `address`."""
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as rows:
            next(rows)
            for columns in map(str.split, rows):
                host, port = columns[1].split(":")
                if int(port, 16) in ports:
                    # The kernel prints an address as 32-bit words, each in its own byte order.
                    words = struct.unpack(f">{len(host) // 8}I", bytes.fromhex(host))
                    host = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
                    if host.removeprefix("::ffff:") == address or {host, address} & _WILDCARDS:
                        yield _Socket(int(port, 16), columns[3] == "0A", columns[9])


@functools.lru_cache(maxsize=8)  # the supervisor asks four times a second
def _owner(inode: str) -> _Process | None:
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == f"socket:[{inode}]":
                process = Path(link).parents[1]
                name = decode((process / "comm").read_bytes()).strip()
                words = decode((process / "cmdline").read_bytes()).split("\0")
                return _Process(process.name, name, IMEX in map(os.path.basename, words))
    return None
