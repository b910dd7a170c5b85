"""Who listens on a port, and what keeps IMEX from running. Only the holder sees its PID."""

import os

OURS, ANOTHER, NOBODY, UNKNOWN = "ours", "another", "nobody", "unknown"


def _proc_is_ours() -> bool:
    return os.readlink("/proc/self") == str(os.getpid())  # and not another PID namespace's


def listener_of(port: int, group: int) -> str:
    try:
        if not (listeners := _listeners(port)):
            return NOBODY
        if not _proc_is_ours():
            return UNKNOWN
        ours = listeners & _sockets(group) or any(listeners & _sockets(p) for p in _members(group))
    except OSError:
        return UNKNOWN
    return OURS if ours else ANOTHER


def is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return _proc_is_ours() and stat.read().rpartition(b") ")[2][:1] in (b"T", b"t")
    except OSError:
        return False


def seconds_without_cpu(pid: int) -> float:
    """How long its threads have been ready to run, and had to wait."""
    waited = 0
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/schedstat") as times:
                waited += int(times.read().split()[1])
    except OSError:
        return 0
    return waited / 1e9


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
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        try:
            found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
        except FileNotFoundError:
            continue
    return found


def _members(group: int) -> list[int]:
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            if os.getpgid(pid) == group:
                found.append(pid)
        except ProcessLookupError:
            continue
    return found
