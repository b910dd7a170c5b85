"""Set structlog up for `run`."""

import contextlib
import os
import sys

from imexd.settings import Settings


class _Stderr:
    """One write a line, so threads cannot interleave; and a full log disk must not stop IMEX."""

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = _write


def configure(settings: Settings) -> None:
    # structlog loads rich whenever it is installed: 6 MiB, for tracebacks that we never print.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    import structlog

    terminal = sys.stderr.isatty()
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
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
