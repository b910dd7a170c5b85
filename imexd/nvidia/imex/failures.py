"""What it means when IMEX exits."""

import re
import signal
from collections.abc import Sequence

from imexd.common.problem import Problem
from imexd.common.text import describe_exit
from imexd.nvidia import devices
from imexd.nvidia.imex import lines, version
from imexd.nvidia.imex.ports import ONLY_ONE_IMEX, ONLY_ONE_IMEX_FIX

_MISMATCH = (
    "imex-version",
    "its version is not the driver's",
    "install the nvidia-imex package of exactly the driver's version",
)
# Every start prints these, because LOG_FILE_NAME is empty.
_HARMLESS = re.compile("failed to (open|chmod) IMEX log file")
# Only "No matching network interface" has been published. The rest are guesses, and so are wide.
# The first match counts.
_KNOWN = {
    r"NV_ERR_IN_USE|already in use|(fail|unable|cannot).{0,30}bind(?!.*(assign|no such file))": (
        "imex-in-use",
        f"another IMEX runs on this node: {ONLY_ONE_IMEX}",
        ONLY_ONE_IMEX_FIX,
    ),
    r"version.{0,80}(mismatch|not match|n't match|incompatible)|mismatch.{0,40}version": _MISMATCH,
    r"/dev/nvidia|device node|device file|imex.mgmt|NV_ERR_INSUFFICIENT_PERMISSIONS": (
        devices.NO_DEVICE,
        f"it cannot open {devices.MANAGEMENT} (in /dev/{devices.CAPS}), /dev/nvidiactl or a GPU",
        devices.FIX,
    ),
    r"no matching network interface|(not|n't|unable|fail).{0,80}(nodes?.config|nodes? file)": (
        "imex-not-listed",
        "it does not find this node's address in the nodes file",
        "check that the node's line is, or resolves to, an address of one of its interfaces",
    ),
    r"error while loading shared libraries": (
        "cannot-execute",
        "a library is missing",
        "mount the driver's libraries with the binary, or set IMEXD_DRIVER_ROOT",
    ),
}


def _is_routine(line: str) -> bool:
    """IMEX logs a peer's leaving as an error, perhaps hours before it ends."""
    return bool(_HARMLESS.search(line)) or lines.changes_links(line)


def explain(
    status: int,
    errors: Sequence[str],
    *,
    served: bool,
    imex: str,
    driver: str,
    device_problems: Sequence[Problem] = (),
) -> Problem:
    """`errors` are the daemon's last error lines; `served` is whether it ever answered.

    `device_problems` are from `devices.ensure`, and name the cause whatever words IMEX has for it.
    """
    errors = [line for line in errors if not _is_routine(line)]
    ended = f"nvidia-imex {describe_exit(status)}"
    said = f"; its last error: {errors[-1]}" if errors else ""
    if not served and status >= 0:
        for problem in device_problems:
            if problem.code == devices.NO_DEVICE:
                return Problem(problem.code, f"{ended}: {problem.cause}{said}", problem.fix)
        for pattern, (code, meaning, fix) in _KNOWN.items():
            if any(re.search(pattern, line, re.IGNORECASE) for line in errors):
                return Problem(code, f"{ended}: {meaning}{said}", fix)
        if imex and driver and not version.same(imex, driver):
            code, meaning, fix = _MISMATCH
            return Problem(code, f"{ended}: {meaning} ({imex}, not {driver}){said}", fix)
    if status == -signal.SIGKILL:
        fix = "look for an out-of-memory kill in dmesg, and check the container's memory limit"
    else:
        fix = "read the daemon's lines in the log before this one"
    return Problem("imex-exited", ended + said, fix)
