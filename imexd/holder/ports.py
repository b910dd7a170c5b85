"""What /proc says about IMEX: its port, and whether it gets to run.

The holder reads this for the supervisor, which may be in another PID namespace.
"""

import os

from imexd.holder.wire import Message, flag

OURS, ANOTHER, NOBODY, UNKNOWN = "ours", "another", "nobody", "unknown"
_LISTENING = "0A"  # the state in /proc/net/tcp


def inspect(pid: int, port: int) -> Message:
    return {
        "listener": listener_of(port, pid) if pid else UNKNOWN,
        "stopped": flag(_is_stopped(pid)),
    }


def listener_of(port: int, group: int) -> str:
    try:
        if not (listeners := _listeners(port)):
            return NOBODY
        ours = listeners & _sockets(group) or any(listeners & _sockets(p) for p in _members(group))
    except OSError:
        return UNKNOWN
    return OURS if ours else ANOTHER


class CpuWait:
    """The total time that IMEX's threads were ready to run, and had to wait for a CPU.

    The supervisor subtracts two readings to tell a starved IMEX from a hung one. So the total
    never falls, and time that cannot be read counts as waiting: unknown must not prove a hang.
    """

    def __init__(self) -> None:
        self._total = self._read_at = 0.0
        self._by_thread: dict[str, float] = {}

    def read(self, pid: int, now: float) -> Message:
        unknown = False
        try:
            tasks, by_thread = f"{_folder_of(pid)}/task", {}
            for thread in os.listdir(tasks):
                with open(f"{tasks}/{thread}/schedstat") as times:
                    by_thread[thread] = int(times.read().split()[1]) / 1e9
        except OSError:  # as when a thread ends meanwhile
            unknown = True
            self._total += now - self._read_at
        else:
            for thread, waited in by_thread.items():
                self._total += max(0, waited - self._by_thread.get(thread, 0))
            self._by_thread = by_thread
        self._read_at = now
        return {"waited": str(self._total), "waited_unknown": flag(unknown)}


def _folder_of(pid: int) -> str:
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc belongs to another PID namespace")
    return f"/proc/{pid}"


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"{_folder_of(pid)}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2][:1] in (b"T", b"t")
    except OSError:
        return False


def _listeners(port: int) -> set[str]:
    found, suffix = set(), f":{port:04X}"
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as rows:
            next(rows)
            for columns in map(str.split, rows):
                if columns[3] != _LISTENING:
                    break  # listeners come first, and a busy host has very many of the rest
                if columns[1].endswith(suffix):
                    found.add(f"socket:[{columns[9]}]")
    return found


def _sockets(pid: int) -> set[str]:
    found = set()
    for descriptor in os.listdir(f"{_folder_of(pid)}/fd"):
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
