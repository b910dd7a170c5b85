"""Look at the device nodes that IMEX and jobs need. The driver picks their numbers, but makes none.

Nothing here writes; mknod.py does.
"""

import contextlib
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.nvidia import tools

MANAGEMENT = "fabric-imex-mgmt"
CAPABILITY = f"proc/driver/nvidia/capabilities/{MANAGEMENT}"
CAPS, CHANNELS = "nvidia-caps", "nvidia-caps-imex-channels"  # in /proc/devices and in /dev
# A simulated driver root has this folder, with a proc and a dev that stand in for the machine's.
SIMULATED_KERNEL = "simulated-kernel"
CHANNEL_MODE = 0o666

NO_DEVICE, NO_CHANNEL, BAD_CHANNEL = "imex-no-device", "channel-missing", "channel-unusable"
AS_ROOT = "run imexd as root, in a pod privileged and with the host's /dev"
FIX = f"{AS_ROOT}, as the chart does by default; or give the pod a ComputeDomain's daemon claim"
_SLURM_CONFIGS = ("etc/slurm/slurm.conf", "run/slurm/conf/slurm.conf")
_SLURM_MAKES_CHANNELS = re.compile(r"(?im)^\s*SwitchType\s*=\s*switch/nvidia_imex")


class Device(NamedTuple):
    path: Path
    number: int  # major and minor
    mode: int
    owner: tuple[int, int] = (-1, -1)  # -1: whoever creates it

    @property
    def is_private(self) -> bool:
        """Whether only root or imexd's own user may write to it, as a umask leaves a new node."""
        shared = any(self.mode & bits == bits for bits in (0o060, 0o006))
        return not shared and self.owner[0] in (0, os.geteuid())


class Kernel:
    """What the loaded driver asks for, and what /dev has."""

    def __init__(self, top: Path, driver_root: Path | None) -> None:
        self.top, self.driver_root = top, driver_root
        self.simulated = top.name == SIMULATED_KERNEL  # its nodes are files that hold major:minor
        characters = _text(top / "proc/devices").partition("Block devices")[0]
        self.majors = {
            name: int(major) for major, name in re.findall(r"(\d+) (nvidia\S*)", characters)
        }

    def management(self) -> Device | None:
        """None if the driver is not loaded, has no IMEX, or its capability file is hidden."""
        # NVIDIA's container runtime hides parts of /proc/driver, but not a mounted root's.
        for top in filter(None, (self.top, self.driver_root)):
            minor = re.search(r"DeviceFileMinor: *(\d{1,6})\b", _text(top / CAPABILITY))
            if minor and CAPS in self.majors:
                path = self.top / "dev" / CAPS / f"nvidia-cap{minor[1]}"
                return Device(path, os.makedev(self.majors[CAPS], int(minor[1])), 0o400)
        return None

    def gpus(self) -> list[Device]:
        """The nodes that the Operator's driver makes in its own root, as /dev should have them."""
        found = []
        for path in self.driver_root.glob("dev/nvidia*") if self.driver_root else ():
            if re.fullmatch(r"nvidia(ctl|\d+)", path.name) and (theirs := self.read(path)):
                found.append(theirs._replace(path=self.top / "dev" / path.name))
        return found

    def channels(self, numbers: tuple[int, ...]) -> list[Device]:
        """These channels as they should be, in each folder where a job may get them from."""
        if CHANNELS not in self.majors:
            return []
        major = self.majors[CHANNELS]
        return [
            Device(folder / f"channel{number}", os.makedev(major, number), CHANNEL_MODE)
            for folder in self._channel_folders()
            for number in numbers
        ]

    def channels_present(self) -> list[Device]:
        """As they should be, the channels that have a file."""
        names = [path.name for folder in self._channel_folders() for path in folder.glob("*")]
        numbers = {int(name[7:]) for name in names if re.fullmatch("channel[0-9]{1,6}", name)}
        return [
            each for each in self.channels(tuple(sorted(numbers))) if os.path.lexists(each.path)
        ]

    def _channel_folders(self) -> list[Path]:
        folders = [self.top / "dev"]
        # The CDI spec of NVIDIA's device plugin names the driver root's dev, and not /dev.
        root = self.driver_root
        if root and (root.match(tools.OPERATOR_ROOT) or os.path.isdir(root / "dev")):
            folders.append(root / "dev")
        return [folder / CHANNELS for folder in dict.fromkeys(folders)]

    def read(self, path: Path) -> Device | None:
        with contextlib.suppress(OSError):
            about = path.stat()
            found = Device(path, about.st_rdev, about.st_mode & 0o777, (about.st_uid, about.st_gid))
            if stat.S_ISCHR(about.st_mode):
                return found
            if self.simulated and (numbers := re.fullmatch(r"(\d+):(\d+)\s*", _text(path))):
                return found._replace(number=os.makedev(int(numbers[1]), int(numbers[2])))
        return None

    def fault(self, wanted: Device) -> str:
        """How the node differs from `wanted`, or ""."""
        if not (found := self.read(wanted.path)):
            state = "is not a device node" if os.path.lexists(wanted.path) else "is missing"
        elif found.number != wanted.number:
            has, needs = (f"{os.major(n)}:{os.minor(n)}" for n in (found.number, wanted.number))
            state = f"has the numbers {has}, and should have {needs}"
        elif wanted.path.parent.name == CHANNELS and found.is_private:
            state = f"has mode {found.mode:04o}, and needs {CHANNEL_MODE:04o} for users to open it"
        else:
            return ""
        return f"{wanted.path} {state}"

    def faults(self, wanted: list[Device]) -> str:
        return listed(list(filter(None, map(self.fault, wanted))), 3)


def machine_root(driver_root: Path | None) -> Path:
    """Where this machine's /proc and /etc are. A simulated one must not see the real ones."""
    simulated = tools.root_in_use(driver_root) / SIMULATED_KERNEL if driver_root else None
    return simulated if simulated and os.path.isdir(simulated) else Path("/")


def kernel_of(settings: Settings) -> Kernel | None:
    """None on a machine without IMEX, whose /dev imexd must leave alone."""
    root = tools.root_in_use(settings.driver_root) if settings.driver_root else None
    if (top := machine_root(root)).name:
        return Kernel(top, root)
    try:
        imex = Path(tools.find(tools.IMEX, settings.driver_root))
    except ImexdError:
        return None
    # A simulated root can also be on PATH.
    if os.path.isdir(simulated := imex.parent.parent.parent / SIMULATED_KERNEL):
        return Kernel(simulated, None)
    return Kernel(Path("/"), root)


def access_problem(management: Device) -> Problem | None:
    # This also asks the container's device cgroup. Opening the node would pin the kernel module.
    if os.access(management.path, os.R_OK):
        return None
    return Problem(NO_DEVICE, f"imexd may not open {MANAGEMENT} ({management.path})", FIX)


def channel_problems(settings: Settings) -> list[Problem]:
    """Only IMEXD_CHANNELS proves that jobs depend on the host's channels, so only it can block."""
    if not (kernel := kernel_of(settings)):
        return []
    if settings.channels and CHANNELS not in kernel.majors:
        cause = f"IMEXD_CHANNELS is set, but /proc/devices does not list {CHANNELS}"
        return [Problem(NO_CHANNEL, cause, "load an NVIDIA driver that has IMEX", blocks=True)]
    wanted = kernel.channels(settings.channels) or kernel.channels_present()
    if faults := kernel.faults(wanted):
        code = BAD_CHANNEL if all(kernel.read(each.path) for each in wanted) else NO_CHANNEL
        fix = AS_ROOT if settings.channels else "correct it, or list it in IMEXD_CHANNELS"
        cause = f"jobs need an IMEX channel, but {faults}"
        return [Problem(code, cause, fix, blocks=bool(settings.channels))]
    if wanted or CHANNELS not in kernel.majors or settings.peers != "file":
        return []
    return [] if slurm_makes_channels(kernel) else [no_channel(kernel)]


def slurm_makes_channels(kernel: Kernel) -> bool:
    return any(_SLURM_MAKES_CHANNELS.search(_text(kernel.top / name)) for name in _SLURM_CONFIGS)


def no_channel(kernel: Kernel) -> Problem:
    return Problem(
        NO_CHANNEL,
        f"{kernel.top / 'dev' / CHANNELS} has no channel, and a job without one fails with "
        "CUDA_ERROR_NOT_PERMITTED while IMEX is READY",
        "set IMEXD_CHANNELS=0, unless NVIDIA's DRA driver, a CDI spec or Slurm's "
        "switch/nvidia_imex gives each job its channel",
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
