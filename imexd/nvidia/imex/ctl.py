"""Ask nvidia-imex-ctl for the daemon's state, and tell a silent daemon from a broken ctl."""

import contextlib
import re
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from imexd import files
from imexd.nvidia.imex import ports
from imexd.nvidia.imex.config import Config
from imexd.nvidia.tools import CTL
from imexd.problem import ImexdError, Problem
from imexd.process.children import Children, Result
from imexd.process.spawn import describe_exit
from imexd.text import decode, one_line

QUERY_TIMEOUT = 3
READY, WAITING_FOR_RECOVERY = "READY", "WAITING_FOR_RECOVERY"

_UNREACHABLE = "Query Status returned error code"
_KNOWN_STATES = (
    "INITIALIZING|STARTING_AUTH_SERVER|WAITING_FOR_[A-Z_]{1,30}|INIT_GPU|READY|SHUTTING_DOWN"
    "|UNAVAILABLE"
)


class Outcome(Enum):
    STATE = auto()  # the daemon said what it is doing
    NO_ANSWER = auto()  # ctl works, and the daemon did not answer
    CTL_FAILED = auto()  # ctl does not work, which says nothing about the daemon
    OTHER_IMEX = auto()  # another daemon answered


class Answer(NamedTuple):
    outcome: Outcome
    state: str = ""
    problem: Problem | None = None


def _broken(cause: str) -> Answer:
    fix = "run nvidia-imex-ctl in the container to see why; IMEX is left running meanwhile"
    return Answer(
        Outcome.CTL_FAILED, problem=Problem("ctl-failed", f"nvidia-imex-ctl {cause}", fix)
    )


def interpret(status: int, output: bytes) -> Answer:
    text = decode(output)
    if _UNREACHABLE in text:
        return Answer(Outcome.NO_ANSWER)
    known = re.findall(f"^ *({_KNOWN_STATES}) *$", text, re.MULTILINE)
    state = known[-1] if known else text.strip()
    if (status == 0 and re.fullmatch("[A-Z_]{3,40}", state)) or (known and state != READY):
        return Answer(Outcome.STATE, state)
    return _broken(f"{describe_exit(status)} and said {one_line(text, 200)!r}")


async def query(
    children: Children, config: Config, address: str, pid: int, scratch: Path
) -> Answer:
    try:
        status, output = await _ask(children, config.path)
        if status is not None:
            return interpret(status, output)
        if _is_stopped(pid) or await _ctl_works(children, config, address, scratch):
            return Answer(Outcome.NO_ANSWER)
    except ImexdError as error:
        return Answer(Outcome.CTL_FAILED, problem=error.problem)
    return _broken(f"does not finish in {QUERY_TIMEOUT} s, even with no daemon to wait for")


async def _ask(children: Children, config_path: Path) -> Result:
    return await children.run(CTL, "-c", str(config_path), "-q", within=QUERY_TIMEOUT)


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False


async def _ctl_works(children: Children, config: Config, address: str, scratch: Path) -> bool:
    """Point ctl at a closed port. If it reports that at once, it was the daemon that hung."""
    path = scratch / "ctl-check.cfg"
    with contextlib.suppress(OSError), ports.stream_socket(address) as closed:
        closed.bind((address, 0))
        port = str(closed.getsockname()[1])
        text = config.render(address, IMEX_CMD_PORT=port, IMEX_CMD_UNIX_DOMAIN_PATH="")
        files.replace(path, text, "IMEXD_STATE_DIR")
        status, output = await _ask(children, path)
        return status is not None and interpret(status, output).outcome is Outcome.NO_ANSWER
    return False
