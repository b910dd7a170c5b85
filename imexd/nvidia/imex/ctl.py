"""What `nvidia-imex-ctl -q` says of the daemon, and of itself."""

import re
from enum import Enum, auto
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.text import decode, describe_exit, one_line

READY, WAITING_FOR_RECOVERY = "READY", "WAITING_FOR_RECOVERY"

# No other code is documented, so no other says anything about the daemon.
_UNREACHABLE = re.compile(r"Query Status returned error code: 14\b")
_KNOWN_STATES = (
    "INITIALIZING|STARTING_AUTH_SERVER|WAITING_FOR_[A-Z_]{1,30}|INIT_GPU|READY|SHUTTING_DOWN"
    "|UNAVAILABLE"
)


class Outcome(Enum):
    STATE = auto()  # the daemon said what it is doing
    REFUSED = auto()  # ctl works, and could not reach the daemon
    TIMED_OUT = auto()
    FAILED = auto()  # for a reason that says nothing about the daemon, which `problem` gives


class Answer(NamedTuple):
    outcome: Outcome
    state: str = ""
    problem: Problem | None = None


SHORT_OF_CPU = Problem(
    "short-of-cpu",
    "this node is short of CPU: IMEX or ctl gets too little of it to answer in time",
    "raise the CPU request or limit of imexd, or IMEXD_CTL_TIMEOUT; IMEX is left running",
)


def failed(problem: Problem) -> Answer:
    return Answer(Outcome.FAILED, problem=problem)


def broken(cause: str) -> Problem:
    fix = "run nvidia-imex-ctl in the container to see why; IMEX is left running meanwhile"
    return Problem("ctl-failed", f"nvidia-imex-ctl {cause}", fix)


def interpret(status: int, output: bytes) -> Answer:
    text = decode(output)
    if _UNREACHABLE.search(text):
        return Answer(Outcome.REFUSED)
    known = re.findall(f"^ *({_KNOWN_STATES}) *$", text, re.MULTILINE)
    state = known[-1] if known else text.strip()
    if (status == 0 and re.fullmatch("[A-Z_]{3,40}", state)) or (known and state != READY):
        return Answer(Outcome.STATE, state)
    return failed(broken(f"{describe_exit(status)} and said {one_line(text, 200)!r}"))
