"""What it means when IMEX exits."""

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from imexd.common.problem import Problem
from imexd.common.text import describe_exit
from imexd.nvidia import devices
from imexd.nvidia.imex import lines, ports, version

_MISMATCH = Problem(
    "imex-version",
    "its version is not the driver's",
    "install the nvidia-imex package of exactly the driver's version",
)
# Every start prints these, because LOG_FILE_NAME is empty.
_HARMLESS = re.compile("failed to (open|chmod) IMEX log file")
# An error line -> what it means; the first match counts. NVIDIA has published only the wording
# "No matching network interface", so the other patterns are broad guesses.
_KNOWN = {
    r"NV_ERR_IN_USE": ports.another_imex("another IMEX runs on this node"),
    r"already in use|(fail|unable|cannot).{0,30}bind(?!.*(assign|no such file))": Problem(
        ports.OTHER_PROGRAM, "another program has one of its ports", ports.CHANGE_PORT
    ),
    r"version.{0,80}(mismatch|not match|n't match|incompatible)|mismatch.{0,40}version": _MISMATCH,
    r"/dev/nvidia|device node|device file|imex.mgmt|NV_ERR_INSUFFICIENT_PERMISSIONS": Problem(
        devices.NO_DEVICE,
        f"it cannot open {devices.MANAGEMENT} (in /dev/{devices.CAPS}), /dev/nvidiactl or a GPU",
        devices.FIX,
    ),
    r"no matching network interface|(not|n't|unable|fail).{0,80}nodes?(.config| file)": Problem(
        "imex-not-listed",
        "it does not find this node's address in the nodes file",
        "check that the node's line is, or resolves to, an address of one of its interfaces",
    ),
    r"error while loading shared libraries: libnvidia-imex": Problem(
        "cannot-execute",
        "the driver's libnvidia-imex is missing",
        "install the driver's package libnvidia-imex1 or libnvidia-imex, or set IMEXD_DRIVER_ROOT",
    ),
    r"error while loading shared libraries": Problem(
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

    A missing device among `device_problems` (from `devices.ensure`) outranks what IMEX said.
    """
    errors = [line for line in errors if not _is_routine(line)]
    ended = f"nvidia-imex {describe_exit(status)}"
    said = f"; its last error: {errors[-1]}" if errors else ""
    if not served and status >= 0:
        known = [problem for problem in device_problems if problem.code == devices.NO_DEVICE]
        for pattern, problem in _KNOWN.items():
            if any(re.search(pattern, line, re.IGNORECASE) for line in errors):
                known.append(problem)
        if imex and driver and not version.same(imex, driver):
            known.append(replace(_MISMATCH, cause=f"{_MISMATCH.cause} ({imex}, not {driver})"))
        if known:
            return Problem(known[0].code, f"{ended}: {known[0].cause}{said}", known[0].fix)
    if status == -signal.SIGKILL:
        fix = "look for an out-of-memory kill in dmesg, and check the container's memory limit"
    else:
        fix = "read the daemon's lines in the log before this one"
    return Problem("imex-exited", ended + said, fix)
