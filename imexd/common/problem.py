"""The one shape in which imexd says that something is wrong."""

from dataclasses import dataclass
from typing import TypedDict

from imexd.common.text import one_line


class ProblemJson(TypedDict):
    code: str
    cause: str
    fix: str


@dataclass(frozen=True)
class Problem:
    code: str  # a stable name, listed in docs/troubleshooting.md
    cause: str
    fix: str = ""
    nodes: tuple[str, ...] = ()  # the nodes that it is about; empty for the node that reports it
    blocks: bool = False  # a job would fail because of it; otherwise it is only a warning

    def __post_init__(self) -> None:
        # Causes quote pods and tools, and end up in line-based files and on terminals.
        object.__setattr__(self, "cause", one_line(self.cause, 900).rstrip("."))
        object.__setattr__(self, "fix", one_line(self.fix, 600).rstrip("."))

    def __str__(self) -> str:
        return f"{self.cause}. Fix: {self.fix}" if self.fix else self.cause

    def as_json(self) -> ProblemJson:
        # Exactly these keys: imexd 0.2 passes them to a constructor, and fails on any other.
        return {"code": self.code, "cause": self.cause, "fix": self.fix}


class ImexdError(Exception):
    exit_status = 1

    def __init__(self, code: str, cause: str, fix: str) -> None:
        self.problem = Problem(code, cause, fix)
        super().__init__(str(self.problem))


class SettingError(ImexdError):
    exit_status = 2

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__("bad-setting", cause, fix)


def unexpected(job: str, error: BaseException) -> Problem:
    """`job` is what failed, such as "following the peers"."""
    if isinstance(error, ImexdError):
        return error.problem
    if isinstance(error, OSError):
        fix = "check the limits on open files, processes and memory"
        return Problem("task-failed", f"{job} failed: {error.strerror or error}", fix)
    return Problem("internal", f"{job} failed: {error!r}", "report this as a bug in imexd")
