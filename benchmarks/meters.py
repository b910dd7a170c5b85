"""Read a process's cost from /proc, and files' times from their inodes."""

import os
import struct
import time
from pathlib import Path

from imexd.sim.knobs import read
from imexd.sim.node import wait_for
from tests.support.container import ContainedNode
from tests.support.waiting import stat_fields

_PRESENT_FILE_PAGE = 1 << 63 | 1 << 61  # in /proc/PID/pagemap


def wait(condition, within=120, poll=0.2):
    """Seldom, so as not to take CPU from what is measured. Times come from stamps instead."""
    if not (value := wait_for(condition, within, poll)):
        raise TimeoutError(f"{condition.__code__.co_filename}:{condition.__code__.co_firstlineno}")
    return value


def written_at(path):
    """On the monotonic clock, as the simulator's journal is. Good to one kernel tick."""
    return path.stat().st_mtime - time.time() + time.monotonic()


def rss_mib(pid):
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    )


def open_files(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def cpu_seconds(pid):
    """Of all its threads, living or ended, to the nanosecond."""
    return time.clock_gettime((~pid << 3) | 2)  # the clock that clock_getcpuclockid() names


def children_cpu_seconds(pid):
    fields = stat_fields(pid)
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def daemon_pid(node):
    return int(node.machine.journal("start")[-1].detail)


def still_runs(entry):
    """Whether the process that made this journal entry lives. In a long run, PIDs are reused."""
    if not (fields := stat_fields(entry.detail)):
        return False
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return fields[0] != "Z" and time.monotonic() - age <= entry.at


def children(pid):
    """Of any of its threads."""
    pids = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        pids += map(int, read(str(listing)).split())
    return pids


def supervisor_pid(node):
    """The holder's child that runs the same command line, or None between two of them."""
    holder = node.main_pid() if isinstance(node, ContainedNode) else node.process.pid
    last_word = read(f"/proc/{holder}/cmdline").split("\0")[-2:]
    same = (
        pid
        for pid in children(holder)
        if read(f"/proc/{pid}/cmdline").split("\0")[-2:] == last_word
    )
    return next(same, None)


def memory_mib(pid, name):
    """A line of smaps_rollup, such as Rss or Anonymous."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(text.partition(f"\n{name}:")[2].split()[0]) / 1024


def resident_mib(pids):
    """The RSS of several processes, with a page of a file counted once however many map it."""
    page, file_pages = os.sysconf("SC_PAGESIZE"), set()
    for pid in pids:
        with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
            for line in read(f"/proc/{pid}/maps").splitlines():
                span, _, offset, device, inode = line.split()[:5]
                first, end = (int(address, 16) // page for address in span.split("-"))
                if inode != "0":
                    entries = os.pread(pagemap.fileno(), 8 * (end - first), 8 * first)
                    file_pages |= {
                        (device, inode, int(offset, 16) // page + number)
                        for number, (bits,) in enumerate(struct.iter_unpack("Q", entries))
                        if bits & _PRESENT_FILE_PAGE == _PRESENT_FILE_PAGE
                    }
    return len(file_pages) * page / 2**20 + sum(memory_mib(pid, "Anonymous") for pid in pids)
