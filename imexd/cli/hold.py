"""Help and error messages for the holder. entry.py starts it, before this module is imported."""

import argparse

from imexd.common.problem import ImexdError


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has only the settings."""


def refusal(error: OSError, folder: str) -> ImexdError:
    """Explain why a holder could not start."""
    if isinstance(error, BlockingIOError):
        return already_running(folder)
    fix = "mount a writable volume there, or point IMEXD_STATE_DIR elsewhere"
    return ImexdError("unwritable", f"cannot use the state folder {folder}: {error.strerror}", fix)


def already_running(folder: object) -> ImexdError:
    fix = "stop that one first; a node has one IMEX"
    return ImexdError("already-running", f"another imexd is running in {folder}", fix)
