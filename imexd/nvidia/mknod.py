"""Create the device nodes that IMEX and jobs need, and replace wrong ones."""

import contextlib
import dataclasses
import os
import re
import stat
import threading
from pathlib import Path

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia import devices
from imexd.nvidia.devices import FIX, MANAGEMENT, NO_DEVICE, Device, Kernel

_CAP_MKNOD = 1 << 27


def ensure(settings: Settings) -> list[Problem]:
    """Returns what is still wrong."""
    try:
        if not (kernel := devices.kernel_of(settings)):
            return []
        failure = _repair(kernel, kernel.channels(settings.channels))
        return _for_imex(kernel) + [
            dataclasses.replace(problem, cause=problem.cause + failure)
            for problem in devices.channel_problems(settings)
        ]
    except OSError as error:  # the driver root went away meanwhile
        return [Problem(NO_DEVICE, f"cannot check the device nodes: {error}", FIX)]


def is_allowed(kernel: Kernel) -> bool:
    capabilities = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0]
    privileged = kernel.simulated or bool(int(capabilities, 16) & _CAP_MKNOD)
    return privileged and os.access(kernel.top / "dev", os.W_OK)


def _for_imex(kernel: Kernel) -> list[Problem]:
    problems, management = [], kernel.management()
    needs = {MANAGEMENT: [management] if management else [], "the GPUs": kernel.gpus()}
    for name, wanted in needs.items():
        if failure := _repair(kernel, wanted):
            cause = f"IMEX needs {name}, but {kernel.faults(wanted)}{failure}"
            problems.append(Problem(NO_DEVICE, cause, FIX))
    if management and not problems and (problem := devices.access_problem(management)):
        problems.append(problem)
    return problems


def _repair(kernel: Kernel, wanted: list[Device]) -> str:
    """Returns "", or the end of a sentence that says why it failed."""
    failure = ""
    for device in filter(kernel.fault, wanted):
        try:
            create(kernel, device)
        except OSError as error:
            failure = f"; imexd cannot create {device.path.name}: {error.strerror}"
    return failure


def create(kernel: Kernel, device: Device) -> None:
    path = device.path
    # If the old node was opened to some users, that was a choice, and the new one keeps it.
    old = kernel.read(path)
    _, _, mode, owner = old if old and not old.is_private else device
    for folder in (path.parent.parent, path.parent):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o755)  # whatever our umask is
    draft = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        if kernel.simulated:
            draft.write_text(f"{os.major(device.number)}:{os.minor(device.number)}")
        else:
            os.mknod(draft, stat.S_IFCHR, device.number)
        draft.chmod(mode)
        os.chown(draft, *owner)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
