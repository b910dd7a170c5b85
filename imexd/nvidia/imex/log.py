"""Carry the daemon's output into our log, in bounded memory and time whatever it prints."""

import re
import time
from typing import NamedTuple

import structlog

from imexd.common.pacing import TokenBucket
from imexd.common.text import one_line
from imexd.nvidia.imex import lines, version

LONGEST_LINE = 2000
BURST, LINES_PER_SECOND = 2000, 100

_PREFIX = re.compile(r"(?:\[[^\]]*\] )?\[([A-Z]+)\] (?:\[tid \d+\] )?")
_LEVELS = {"WARNING": "warning", "ERROR": "error", "CRITICAL": "error", "FATAL": "error"}

log = structlog.get_logger()


class News(NamedTuple):
    version: str
    about_links: bool
    import_errors: int
    last_import_error: str


def _parse(raw: bytes) -> tuple[str | None, str]:
    """A line's level, if it has one, and its message."""
    line = one_line(raw[:LONGEST_LINE].decode(errors="replace"), LONGEST_LINE)
    if prefix := _PREFIX.match(line):
        return _LEVELS.get(prefix[1], "info"), line[prefix.end() :]
    return None, line


def last_errors(output: bytes) -> list[str]:
    """The lines of a daemon's last output that may say why it ended."""
    parsed = list(map(_parse, output.split(b"\n")))
    # The loader and the C runtime write no level. IMEX's own untagged warnings are harmless.
    untagged = [
        message
        for level, message in parsed
        if not level and re.search("error|fail|abort|fault", message, re.IGNORECASE)
        if not message.startswith("WARNING")
    ]
    errors = [message for level, message in parsed if level == "error"]
    return list(map(one_line, errors[-5:] or untagged[-1:]))


class DaemonLog:
    def __init__(self) -> None:
        self._partial = b""
        self._dropped = 0
        self._budget = TokenBucket(BURST, LINES_PER_SECOND)
        self._error_budget = TokenBucket(burst=10, per_second=1)

    def feed(self, chunk: bytes, missed_bytes: int = 0) -> News:
        if missed_bytes:  # while no supervisor was reading
            self._partial, self._dropped = b"", self._dropped + 1
        *whole, rest = (self._partial + chunk).split(b"\n")
        self._partial = rest[:LONGEST_LINE]
        allowed = self._budget.take(time.monotonic(), len(whole))
        messages = [self._log_line(line) for line in whole[:allowed]]
        # Errors are still read, since the one that explains a crash comes at the end of a flood.
        if errors := [line for line in whole[allowed:] if b"[ERROR]" in line]:
            messages += [_parse(line)[1] for line in errors]
            if self._error_budget.take(time.monotonic()):
                self._log_line(errors[-1])
        if allowed == len(whole) > 0:
            self._report_dropped()
        self._dropped += len(whole) - allowed
        import_errors = list(filter(lines.is_import_error, messages))
        return News(
            next(filter(None, map(version.stated_in, messages)), ""),
            any(map(lines.changes_links, messages)),
            len(import_errors),
            import_errors[-1] if import_errors else "",
        )

    def finish(self) -> None:
        self._log_line(self._partial)
        self._partial = b""
        self._report_dropped()

    def _report_dropped(self) -> None:
        if self._dropped:
            log.warning("nvidia-imex flooded its log", dropped_lines=self._dropped)
            self._dropped = 0

    def _log_line(self, raw: bytes) -> str:
        level, message = _parse(raw)
        if message:
            getattr(log, level or "info")(message, source="nvidia-imex")
        return message
