"""Whether a job can run. No I/O, and no clock."""

from imexd.status.model import Phase, Status


def is_usable(status: Status) -> bool:
    cut_off = any(warning["code"] == "cut-off" for warning in status["warnings"])
    sound = status["fabric"]["healthy"] and not status["blockers"]
    return status["phase"] == Phase.READY and sound and not cut_off
