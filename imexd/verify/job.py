"""Which rank this process is, and where its job's ranks meet."""

import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from imexd.common.problem import SettingError
from imexd.common.settings import MAX_SLOTS
from imexd.common.text import one_line

_TORCH_PORT = "29500"
# Below Linux's range for outgoing connections, so that no other program has one by chance.
_SLURM_PORTS = range(20000, 29000)


@dataclass(frozen=True)
class Job:
    node: str
    rank: int = 0
    size: int = 1
    host: str = ""  # of the leader, which is rank 0
    port: int = 0
    name: str = ""  # tells it from another job that meets at the same port


def find(flags: Mapping[str, str | None], environ: Mapping[str, str]) -> Job:
    """Each of `rank`, `size` and `leader` comes from its flag, PyTorch's variables, or Slurm's."""

    def first(*names: str) -> str:
        return next(filter(None, (environ.get(name, "").strip() for name in names)), "")

    node = one_line(first("NODE_NAME") or socket.gethostname(), 253)
    rank = flags["rank"] or first("RANK", "SLURM_PROCID")
    # A batch script may export a WORLD_SIZE for its training step, which has more ranks than ours.
    tasks = first("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    size = flags["size"] or (tasks if not first("RANK") else "") or first("WORLD_SIZE") or tasks
    if not (size or flags["leader"]) and rank in ("", "0"):
        return Job(node)
    count = _number(size, "--size (or WORLD_SIZE)", 1, MAX_SLOTS)
    own = _number(rank or "0" * (count == 1), "--rank (or RANK)", 0, count - 1)
    if count == 1:
        return Job(node)
    name = first("SLURM_JOB_ID") and f"{first('SLURM_JOB_ID')}.{first('SLURM_STEP_ID')}"
    host, port = first("MASTER_ADDR"), first("MASTER_PORT")
    if leader := flags["leader"]:
        host, _, port = leader.strip().rpartition(":")
        if not host or not port.isdecimal():
            raise SettingError(f"--leader is {leader!r}", "write it as HOST:PORT or [IPV6]:PORT")
    elif not host:
        host = _first_host(first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
        port = port or str(_SLURM_PORTS[zlib.crc32(name.encode()) % len(_SLURM_PORTS)])
    if not re.fullmatch(r"[\w.:%-]{1,253}", host := host.strip("[]"), re.ASCII):
        fix = "give --leader HOST:PORT, or set MASTER_ADDR and MASTER_PORT"
        raise SettingError(f"the host of rank 0 is {repr(host) if host else 'not given'}", fix)
    number = _number(port or _TORCH_PORT, "the leader's port", 1, 65535)
    return Job(node, own, count, host, number, name)


def _number(text: str, what: str, least: int, most: int) -> int:
    if not re.fullmatch("[0-9]{1,5}", text.strip()) or not least <= int(text) <= most:
        cause = f"{what} is {repr(text) if text else 'not given'}"
        raise SettingError(cause, f"set it to a whole number from {least} to {most}")
    return int(text)


def _first_host(node_list: str) -> str:
    """Slurm's "rack[2-3]-n[07,09],other" starts with "rack2-n07"."""
    return re.sub(r"\[(\d+)[-,\d]*\]", r"\1", node_list).partition(",")[0]
