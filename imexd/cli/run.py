"""`imexd run` as the supervisor, up to the slow imports: attach, and start nvidia-smi first."""

import argparse
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Mapping

from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.nvidia import tools
from imexd.nvidia.imex import config as imex_config
from imexd.process.spawn import Child
from imexd.report import logs
from imexd.supervisor.effects.holder import HolderLink


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has only the settings."""


def main(_: argparse.Namespace, environ: Mapping[str, str]) -> int:
    return supervise(environ, imexd_settings.load)


def supervise(environ: Mapping[str, str], load: Callable[[Mapping[str, str]], Settings]) -> int:
    # PID 1 has no default signal actions. Until the loop runs there is nothing to wind down.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    for number in (signal.SIGUSR1, signal.SIGHUP):  # `pkill -USR1 -f imex` matches us too
        signal.signal(number, signal.SIG_IGN)
    link = HolderLink.inherited() if wire.CHILD_VARIABLE in environ else None
    termination_log = environ.get("IMEXD_TERMINATION_LOG") or str(Settings.termination_log)
    try:
        settings = load(environ)
        imex_config.check_overrides(
            settings.overrides, under_driver=load is not imexd_settings.load
        )
        if settings.peers != "file":
            imexd_settings.require_pod_identity(settings)
        if not link and not settings.holder:
            from imexd.cli.hold import hold

            return hold(settings, environ, with_supervisor=True)
        link = link or HolderLink.wait_for(settings)
        fatal, status = _run(settings, link, environ), 1
    except ImexdError as error:
        print(f"imexd: {error}", file=sys.stderr, flush=True)
        fatal, status = error.problem, error.exit_status
    if fatal:
        _leave_last_words(termination_log, fatal)
    if link and fatal:
        link.quit(status, str(fatal))
    os._exit(status if fatal else 0)  # a thread may be stuck in a call, and must not hold us up


def _run(settings: Settings, link: HolderLink, environ: Mapping[str, str]) -> Problem | None:
    if not link.attach(settings):
        from imexd.cli.hold import already_running

        raise already_running(settings.state_dir)
    try:
        config = imex_config.load(settings)
    except ImexdError:
        if not link.greeting["pid"]:
            raise
        config = None  # the IMEX that runs does not need it, and the status will say so
    early_smi = None
    if settings.clique is None:
        with contextlib.suppress(
            ImexdError, OSError
        ):  # the first reading finds and reports the same
            early_smi = Child(tools.command(settings.driver_root, tools.SMI, *tools.SMI_QUERY))

    # Imports make many objects and almost no garbage, so collecting often only slows them.
    gc.set_threshold(500_000)
    stderr = logs.configure(settings)
    from imexd.supervisor import main

    try:
        return main.run(settings, config, link, early_smi, imexd_settings.misspelt(environ))
    finally:
        stderr.flush(1)
        if settings.holder and link.lost and not link.closing:
            # Wait for the next holder, rather than for the kubelet's backoff.
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _leave_last_words(path: str, problem: Problem) -> None:
    # The kubelet makes this file. Without one there is nobody to read it.
    with contextlib.suppress(OSError), open(path, "r+", encoding="utf-8") as file:
        file.write(f"{problem}\n")
        file.truncate()
