"""Set structlog up for the commands that run as a service."""

import contextlib
import functools
import json
import os
import queue
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from imexd.common.problem import Problem
from imexd.common.settings import Settings

BACKLOG = 4096  # lines
LOG_FILE, _COPY_SIZE = "imexd.log", 128 * 1024
_FROM_IMEX = re.compile(rb"source.{1,16}nvidia-imex")
_SYSLOG_LEVELS = {"debug": 7, "info": 6, "warning": 4, "error": 3}


class Stderr:
    """Writes from a thread, so that a reader who stops reading costs lines and nothing else."""

    def __init__(self, copy: Path) -> None:
        """`copy` keeps imexd's own recent lines, for a bundle."""
        self._copy = copy
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(BACKLOG)
        self._dropped = 0
        stream = os.fstat(2)
        # journald takes a line's priority from its start.
        journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
        self._prefixes = {name: f"<{n}>" * journal for name, n in _SYSLOG_LEVELS.items()}
        for level in _SYSLOG_LEVELS:
            setattr(self, level, functools.partial(self._put, level))
        threading.Thread(target=self._write_for_ever, daemon=True).start()

    def flush(self, within: float) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(written := threading.Event(), timeout=within)
            written.wait(within)

    def _put(self, level: str, line: str) -> None:
        try:
            self._lines.put_nowait(self._prefixes[level] + line)
        except queue.Full:
            self._dropped += 1

    def _write_for_ever(self) -> None:
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            data = f"{line}\n".encode(errors="replace")
            # A full disk must stop nothing either.
            with contextlib.suppress(OSError):
                self._keep_copy(data)
            with contextlib.suppress(OSError):
                os.write(2, data)
            if self._dropped and self._lines.empty():
                dropped, self._dropped = self._dropped, 0
                note = {"event": "the log's reader fell behind", "level": "warning"}
                self._put("warning", json.dumps({**note, "dropped_lines": dropped}))

    def _keep_copy(self, data: bytes) -> None:
        if _FROM_IMEX.search(data):  # the holder keeps those, and a flood would push ours out
            return
        with open(self._copy, "ab", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(data)
            if file.tell() > _COPY_SIZE:
                self._copy.replace(f"{self._copy}.1")


@contextlib.contextmanager
def configured(settings: Settings, first_warnings: list[Problem]) -> Iterator[None]:
    import structlog

    terminal, stderr = sys.stderr.isatty(), Stderr(settings.state_dir / LOG_FILE)
    console = settings.log_format == "console" or (settings.log_format == "auto" and terminal)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(colors=terminal and not os.environ.get("NO_COLOR"))
            if console
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=lambda *_: stderr,
        cache_logger_on_first_use=True,
    )
    for problem in first_warnings:
        structlog.get_logger().warning(problem.cause, code=problem.code, fix=problem.fix)
    try:
        yield
    finally:
        stderr.flush(1)


def silence() -> None:
    import structlog

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
