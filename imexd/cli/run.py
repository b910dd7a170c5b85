"""`imexd run`, up to the slow imports: take the state folder and start nvidia-smi first."""

import argparse
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Mapping

from imexd import settings as imexd_settings
from imexd.nvidia import tools
from imexd.nvidia.imex import config as imex_config
from imexd.problem import ImexdError, Problem
from imexd.process.spawn import Child
from imexd.report import logs
from imexd.settings import Settings
from imexd.status.folder import StateFolder


def main(_: argparse.Namespace, environ: Mapping[str, str]) -> int:
    return supervise(environ, imexd_settings.load)


def supervise(environ: Mapping[str, str], load: Callable[[Mapping[str, str]], Settings]) -> int:
    # PID 1 has no default signal actions. Until the loop runs there is nothing to wind down.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    # Their default would take IMEX down with us, and `pkill -USR1 -f imex` matches us too.
    for number in (signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    termination_log = environ.get("IMEXD_TERMINATION_LOG") or str(Settings.termination_log)
    try:
        fatal = _run(load(environ), environ)
    except ImexdError as error:
        print(f"imexd: {error}", file=sys.stderr)
        _leave_last_words(termination_log, error.problem)
        return error.exit_status
    if fatal:
        _leave_last_words(termination_log, fatal)
    return 1 if fatal else 0


def _run(settings: Settings, environ: Mapping[str, str]) -> Problem | None:
    imex_config.check_overrides(settings.overrides)
    if settings.peers != "file":
        imexd_settings.require_pod_identity(settings)
    config = imex_config.load(settings)
    folder = StateFolder(settings.state_dir)
    early_smi = None
    if settings.clique is None:
        with contextlib.suppress(ImexdError):  # the first reading finds and reports the same
            early_smi = Child(tools.command(settings.driver_root, tools.SMI, *tools.SMI_QUERY))

    # Imports make many objects and almost no garbage, so collecting often only slows them.
    gc.set_threshold(50_000)
    logs.configure(settings)
    from imexd.cli import wiring

    return wiring.run(settings, config, folder, early_smi, environ)


def _leave_last_words(path: str, problem: Problem) -> None:
    # The kubelet makes this file. Without one there is nobody to read it.
    with contextlib.suppress(OSError), open(path, "r+", encoding="utf-8") as file:
        file.write(f"{problem}\n")
        file.truncate()
