"""Checks of the device nodes: the one that IMEX needs, and the channels that jobs need."""

from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.nvidia import devices
from imexd.nvidia.devices import MANAGEMENT, Kernel

_DEVICE, _CHANNELS = "IMEX device", "IMEX channels"


def examine(settings: Settings, *, running: bool) -> list[Check]:
    if not (kernel := devices.kernel_of(settings)):
        return []  # the check of the binary reports it
    # A supervisor that runs has had its chance.
    will_create = not running and kernel.may_create()
    return [_management(kernel, will_create), _channels(kernel, settings, will_create)]


def _management(kernel: Kernel, will_create: bool) -> Check:
    if devices.CAPS not in kernel.majors:
        detail = f"IMEX needs {MANAGEMENT}, but /proc/devices does not list {devices.CAPS}"
        return Check(_DEVICE, FAIL, detail, "load the NVIDIA driver")
    if not (device := kernel.management()):
        detail = f"cannot tell which node is {MANAGEMENT}: /{devices.CAPABILITY} is not visible"
        return Check(_DEVICE, WARN, detail, f"use a driver that has IMEX, and {devices.FIX}")
    if kernel.has(device):
        if problem := devices.refused(device):
            return of_problem(_DEVICE, FAIL, problem)
        return Check(_DEVICE, PASS, f"{MANAGEMENT} is {device.path}")
    state = "has other numbers than the driver's" if kernel.read(device.path) else "is missing"
    detail = f"{MANAGEMENT} ({device.path}) {state}"
    if will_create:
        return Check(_DEVICE, PASS, f"{detail}; `imexd run` will create it")
    return Check(_DEVICE, FAIL, f"{detail}, and imexd cannot create it", devices.FIX)


def _channels(kernel: Kernel, settings: Settings, will_create: bool) -> Check:
    folder, present = kernel.top / "dev" / devices.CHANNELS, kernel.channels_present()
    if missing := [f"channel{n}" for n in settings.channels if n not in present]:
        detail = f"{folder} lacks {listed(missing)}"
        if will_create and devices.CHANNELS in kernel.majors:
            return Check(_CHANNELS, PASS, f"{detail}, which `imexd run` will create")
        fix = "load a driver that has IMEX, and run imexd as root with the host's /dev"
        return Check(_CHANNELS, FAIL, f"{detail}, which imexd cannot create", fix)
    if present:
        return Check(_CHANNELS, PASS, f"{folder} has {listed([f'channel{n}' for n in present])}")
    if settings.peers == "clique":
        return Check(_CHANNELS, PASS, "NVIDIA's driver gives each job its ComputeDomain's channel")
    return Check(
        _CHANNELS,
        WARN,
        f"{folder} has none, so jobs fail with CUDA_ERROR_NOT_PERMITTED while IMEX is READY",
        "set IMEXD_CHANNELS=0, unless NVIDIA's DRA driver, a CDI spec or Slurm's "
        "switch/nvidia_imex gives each job its channel",
    )
