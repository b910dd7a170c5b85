"""Checks of the device nodes: the one that IMEX needs, and the channels that jobs need."""

from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.nvidia import devices, mknod
from imexd.nvidia.devices import MANAGEMENT, Kernel

_DEVICE, _CHANNELS = "IMEX device", "IMEX channels"


def examine(settings: Settings, *, running: bool) -> list[Check]:
    if not (kernel := devices.kernel_of(settings)):
        return []  # the check of the binary reports it
    # A supervisor that runs has already tried to create them.
    will_create = not running and mknod.is_allowed(kernel)
    return [_management(kernel, will_create), _channels(kernel, settings, will_create)]


def _management(kernel: Kernel, will_create: bool) -> Check:
    if devices.CAPS not in kernel.majors:
        detail = f"IMEX needs {MANAGEMENT}, but /proc/devices does not list {devices.CAPS}"
        return Check(_DEVICE, FAIL, detail, "load the NVIDIA driver")
    if not (device := kernel.management()):
        detail = f"cannot tell which node is {MANAGEMENT}: /{devices.CAPABILITY} is not visible"
        return Check(_DEVICE, WARN, detail, f"use a driver that has IMEX, and {devices.FIX}")
    if fault := kernel.fault(device):
        if will_create:
            return Check(_DEVICE, PASS, f"{MANAGEMENT}: {fault}; `imexd run` will create it")
        return Check(_DEVICE, FAIL, f"{MANAGEMENT}: {fault}; imexd cannot create it", devices.FIX)
    if problem := devices.access_problem(device):
        return of_problem(_DEVICE, FAIL, problem)
    return Check(_DEVICE, PASS, f"{MANAGEMENT} is {device.path}")


def _channels(kernel: Kernel, settings: Settings, will_create: bool) -> Check:
    for problem in devices.channel_problems(settings):
        if will_create and (wanted := kernel.channels(settings.channels)):
            # A missing node is normal before the first start. Jobs may be failing on a wrong one.
            wrong = any(kernel.fault(each) and kernel.read(each.path) for each in wanted)
            if wrong:
                return Check(_CHANNELS, WARN, problem.cause, "`imexd run` will replace it")
            return Check(_CHANNELS, PASS, f"{kernel.faults(wanted)}; `imexd run` will create it")
        return of_problem(_CHANNELS, FAIL if problem.blocks else WARN, problem)
    if present := [kernel.read(each.path) for each in kernel.channels_present()]:
        found = [f"{each.path} (mode {each.mode:04o})" for each in present if each]
        return Check(_CHANNELS, PASS, f"found {listed(found)}")
    if settings.peers == "clique":
        return Check(_CHANNELS, PASS, "NVIDIA's driver gives each job its ComputeDomain's channel")
    if devices.slurm_makes_channels(kernel):
        return Check(_CHANNELS, PASS, "Slurm's switch/nvidia_imex gives each job its channel")
    return of_problem(_CHANNELS, WARN, devices.no_channel(kernel))
