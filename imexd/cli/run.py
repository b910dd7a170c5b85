"""`imexd run`, in the supervisor's process. What can overlap with the slow imports starts here."""

import argparse
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial

from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.nvidia import tools
from imexd.nvidia.imex import config as imex_config
from imexd.process.spawn import Child
from imexd.report import logs
from imexd.watch.holder_link import HolderLink

Load = Callable[[Mapping[str, str]], Settings]
# Does a service's work once it is attached, and returns the fault if one made it give up.
Work = Callable[[Settings, HolderLink], Problem | None]


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has only the settings."""


def main(_: argparse.Namespace, environ: Mapping[str, str]) -> int:
    return supervise(environ, imexd_settings.load)


def supervise(environ: Mapping[str, str], load: Load) -> int:
    def load_checked(environ: Mapping[str, str]) -> Settings:
        settings = load(environ)
        under_driver = load is not imexd_settings.load
        imex_config.check_overrides(settings.overrides, under_driver=under_driver)
        if settings.peers != "file":
            imexd_settings.require_pod_identity(settings)
        return settings

    return attach_and(partial(_supervise, environ=environ), environ, load_checked)


def attach_and(work: Work, environ: Mapping[str, str], load: Load) -> int:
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
        link = link or HolderLink.wait_for(settings)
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


def _supervise(settings: Settings, link: HolderLink, environ: Mapping[str, str]) -> Problem | None:
    try:
        config = imex_config.load(settings)
    except ImexdError:
        if not link.greeting["pid"]:
            raise
        config = None  # the IMEX that runs does not need it, and the status will say so
    early_smi = None
    if settings.clique is None:
        with contextlib.suppress(ImexdError, OSError):  # the first reading reports the same
            early_smi = Child(tools.command(settings, tools.SMI, *tools.SMI_QUERY))
    with logs.configured(settings, imexd_settings.misspelt(environ)):
        from imexd.policy.decide import Action
        from imexd.supervisor import main

        decision = main.run(settings, config, link, early_smi)
    if decision and decision.action is Action.AWAIT_NEW_HOLDER and settings.holder:
        # Start over in place, since the kubelet would wait longer and longer to restart us.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    return decision.reason if decision and decision.action is Action.GIVE_UP else None


def leave_last_words(problem: Problem, environ: Mapping[str, str]) -> None:
    # The kubelet makes this file. Without one there is nobody to read it.
    path = environ.get("IMEXD_TERMINATION_LOG") or Settings.termination_log
    with contextlib.suppress(OSError), open(path, "r+", encoding="utf-8") as file:
        file.write(f"{problem}\n")
        file.truncate()
