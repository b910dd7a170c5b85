"""Carry the daemon's output into our log, in bounded memory and time whatever it prints."""

import re
import time
from collections import deque

import structlog

from imexd.nvidia.imex import version
from imexd.pacing import TokenBucket
from imexd.text import one_line

LONGEST_LINE = 2000
BURST, LINES_PER_SECOND = 2000, 100

_PREFIX = re.compile(r"\[[^\]]*\] \[([A-Z]+)\] (?:\[tid \d+\] )?")
_LEVELS = {"WARNING": "warning", "ERROR": "error", "CRITICAL": "error", "FATAL": "error"}

log = structlog.get_logger()


class DaemonLog:
    def __init__(self) -> None:
        self.version = ""
        self._errors: deque[str] = deque(maxlen=5)
        self._untagged = ""  # the loader and the C runtime write no level
        self._partial = b""
        self._dropped = 0
        self._budget = TokenBucket(BURST, LINES_PER_SECOND)
        self._error_budget = TokenBucket(burst=10, per_second=1)

    @property
    def errors(self) -> list[str]:
        return list(self._errors) or list(filter(None, [self._untagged]))

    def feed(self, chunk: bytes) -> None:
        *lines, rest = (self._partial + chunk).split(b"\n")
        self._partial = rest[:LONGEST_LINE]
        allowed = self._budget.take(time.monotonic(), len(lines))
        # The line that explains a crash comes last, when a flood has used the budget up.
        last_error = next((line for line in reversed(lines[allowed:]) if b"[ERROR]" in line), None)
        for line in lines[:allowed]:
            self._carry(line, aloud=True)
        if last_error:
            self._carry(last_error, aloud=bool(self._error_budget.take(time.monotonic())))
        if allowed == len(lines) > 0:
            self._own_up()
        self._dropped += len(lines) - allowed

    def finish(self) -> None:
        self._carry(self._partial, aloud=True)
        self._own_up()

    def _own_up(self) -> None:
        if self._dropped:
            log.warning("nvidia-imex flooded its log", dropped_lines=self._dropped)
            self._dropped = 0

    def _carry(self, raw: bytes, *, aloud: bool) -> None:
        line = one_line(raw[:LONGEST_LINE].decode(errors="replace"), LONGEST_LINE)
        prefix = _PREFIX.match(line)
        if not (message := line[prefix.end() :] if prefix else line):
            return
        level = _LEVELS.get(prefix[1], "info") if prefix else "info"
        if level == "error":
            self._errors.append(one_line(message))
        elif not prefix and re.search("error|fail|abort|fault", message, re.IGNORECASE):
            self._untagged = self._untagged if message.startswith("WARNING") else one_line(message)
        self.version = self.version or version.stated_in(message)
        if aloud:
            getattr(log, level)(message, source="nvidia-imex")
