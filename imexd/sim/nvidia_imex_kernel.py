"""What the simulated daemon needs of its machine's kernel."""

import contextlib
import fcntl
import os
import stat

from imexd.sim import nvidia_imex_log as says
from imexd.sim.knobs import CAPABILITY, KERNEL, Knobs, read


def open_session(knobs: Knobs) -> str:
    """The error if it fails. The session lasts as long as the process."""
    if knobs["driver"] not in ("", knobs["version"]):
        return says.GUESSED_MISMATCH.format(knobs["driver"])
    if "no-device" in knobs["faults"].split():
        return says.GUESSED_NO_CONTROL
    if not _open_management_device(knobs):
        return says.GUESSED_NO_MANAGEMENT
    try:  # one instance per kernel
        fcntl.flock(os.open(knobs.root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return says.GUESSED_IN_USE
    return ""


def _open_management_device(knobs: Knobs) -> bool:
    real = knobs["devices"] == "kernel"
    top = "" if real else f"{knobs.root}/{KERNEL}"
    words = read(f"{top}/proc/devices").split()
    capability = (read(f"{top}/{CAPABILITY}") or read(f"{knobs.root}/{CAPABILITY}")).split()
    try:
        major, minor = int(words[words.index("nvidia-caps") - 1]), int(capability[1])
        path = f"{top}/dev/nvidia-caps/nvidia-cap{minor}"
        about = os.stat(path)
    except (OSError, ValueError, IndexError):
        return False
    if not real:
        return read(path) == f"{major}:{minor}"
    if not stat.S_ISCHR(about.st_mode) or about.st_rdev != os.makedev(major, minor):
        return False
    with contextlib.suppress(OSError):  # a made-up major may have no driver behind it
        os.open(path, os.O_RDONLY)  # left open, which keeps the module loaded
    return os.access(path, os.R_OK)
