"""The start and the end of a process that works under a holder: a supervisor or an observer."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Mapping

from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.watch.holder_link import HolderLink

Load = Callable[[Mapping[str, str]], Settings]
# Does a service's work once it is attached, and returns the fault if one made it give up.
Work = Callable[[Settings, HolderLink], Problem | None]


def attach_and(
    work: Work,
    environ: Mapping[str, str],
    load: Load,
    wait_for_holder: Callable[[Settings], HolderLink] = HolderLink.wait_for,
) -> int:
    """Attach to the holder, do the work, and end the process."""
    # PID 1 has no default signal actions. Until the loop runs there is nothing to wind down.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    for number in (signal.SIGUSR1, signal.SIGHUP):  # `pkill -USR1 -f imex` matches us too
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(500_000)  # imports make many objects and almost no garbage
    link = HolderLink.inherited() if wire.CHILD_VARIABLE in environ else None
    try:
        settings = load(environ)
        link = link or wait_for_holder(settings)
        if not link.attach(settings):
            from imexd.cli.hold import already_running

            raise already_running(settings.state_dir)
        if settings.http and not link.greeting["pid"]:
            from imexd.report import http

            http.listen(*settings.http).close()  # with no IMEX at stake, a wrong port is fatal
        fatal, status = work(settings, link), 1
    except ImexdError as error:
        print(f"imexd: {error}", file=sys.stderr, flush=True)
        fatal, status = error.problem, error.exit_status
    if fatal:
        leave_last_words(fatal, environ)
    if link and fatal:
        link.quit(status, fatal)
    os._exit(status if fatal else 0)  # a thread may be stuck in a call, and must not hold us up


def leave_last_words(problem: Problem, environ: Mapping[str, str]) -> None:
    # The kubelet makes this file. Without one there is nobody to read it.
    path = environ.get("IMEXD_TERMINATION_LOG") or Settings.termination_log
    with contextlib.suppress(OSError), open(path, "r+", encoding="utf-8") as file:
        file.write(f"{problem}\n")
        file.truncate()
