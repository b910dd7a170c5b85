"""The status of the supervisor that is at work in a state folder."""

from pathlib import Path
from typing import cast

from imexd.common.problem import Problem
from imexd.common.records import versioned
from imexd.holder import probe
from imexd.status.model import FORMAT, Status

STATUS_FILE = "status.json"


def ask(state_dir: Path) -> Status | Problem:
    """From the holder, which stays right when the folder is full. A problem if there is none."""
    seen = probe.peek(str(state_dir))
    absence = probe.why_absent(seen)
    if not absence and (status := versioned(seen["public.status"], FORMAT)):
        return cast(Status, status)
    cause, _, fix = (absence or "the supervisor is of a later version").partition(". Fix: ")
    return Problem("not-running", cause, fix)


def read_status(state_dir: Path) -> Status | None:
    return None if isinstance(status := ask(state_dir), Problem) else status
