"""The status of the supervisor that is at work in a state folder."""

from pathlib import Path
from typing import cast

from imexd.common.problem import Problem
from imexd.common.records import versioned
from imexd.holder import probe
from imexd.status.model import FORMAT, Status

STATUS_FILE = "status.json"


def ask(state_dir: Path) -> Status | Problem:
    """The status, or why there is none. The holder is asked, since the disk may be full."""
    seen = probe.peek(str(state_dir))
    if absence := probe.absence(seen):
        return Problem("not-running", *absence)
    if status := versioned(seen["public.status"], FORMAT):
        return cast(Status, status)
    return Problem("not-running", "the supervisor is of a later version")


def read_status(state_dir: Path) -> Status | None:
    return None if isinstance(status := ask(state_dir), Problem) else status
