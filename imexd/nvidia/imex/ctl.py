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
    NO_ANSWER = auto()  # ctl works, and the daemon did not answer
    NO_PROOF = auto()  # no answer came, but the daemon may not be to blame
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
    if _UNREACHABLE.search(text):
        return Answer(Outcome.NO_ANSWER)
    known = re.findall(f"^ *({_KNOWN_STATES}) *$", text, re.MULTILINE)
    state = known[-1] if known else text.strip()
    if (status == 0 and re.fullmatch("[A-Z_]{3,40}", state)) or (known and state != READY):
        return Answer(Outcome.STATE, state)
    return broken(f"{describe_exit(status)} and said {one_line(text, 200)!r}")


def short_of_cpu(seconds: float) -> Answer:
    cause = (
        f"this node is short of CPU: IMEX or ctl got too little of it to answer in {seconds:g} s"
    )
    fix = "raise the CPU request or limit of imexd, or IMEXD_CTL_TIMEOUT; IMEX is left running"
    return Answer(Outcome.NO_PROOF, problem=Problem("short-of-cpu", cause, fix))
