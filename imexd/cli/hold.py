"""`imexd hold`, the long way: only with unusual flags, or to say what is wrong."""

import argparse
from collections.abc import Mapping

from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.holder.loop import Loop


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has only the settings."""


def main(_: argparse.Namespace, environ: Mapping[str, str]) -> int:
    return hold(imexd_settings.load(environ), environ, with_supervisor=False)


def hold(settings: Settings, environ: Mapping[str, str], *, with_supervisor: bool) -> int:
    given = str(settings.state_dir) if environ.get("IMEXD_STATE_DIR") else ""
    folder = wire.state_dir(given, socket_path := str(settings.holder or ""))
    try:
        loop = Loop(folder, socket_path, with_supervisor=with_supervisor)
    except OSError as error:
        raise refusal(error, folder) from None
    return loop.run()


def refusal(error: OSError, folder: str) -> ImexdError:
    """Explain why a holder could not start."""
    if isinstance(error, BlockingIOError):
        return already_running(folder)
    fix = "mount a writable volume there, or point IMEXD_STATE_DIR elsewhere"
    return ImexdError("unwritable", f"cannot use the state folder {folder}: {error.strerror}", fix)


def already_running(folder: object) -> ImexdError:
    fix = "stop that one first; a node has one IMEX"
    return ImexdError("already-running", f"another imexd is running in {folder}", fix)
