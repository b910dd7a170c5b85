"""What `nvidia-imex-ctl -q` says of the daemon, and of itself."""

import re
from enum import Enum, auto
from typing import NamedTuple

from imexd.problem import Problem
from imexd.text import decode, describe_exit, one_line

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


def broken(cause: str) -> Answer:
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
    return broken(f"{describe_exit(status)} and said {one_line(text, 200)!r}")
