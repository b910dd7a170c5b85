"""The device nodes that IMEX and jobs need. The kernel picks their numbers, but makes none."""

import contextlib
import os
import re
import stat
import threading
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

NO_DEVICE, NO_CHANNEL = "imex-no-device", "channel-missing"
FIX = (
    "run imexd as root, in a pod privileged and with the host's /dev, as the chart does by "
    "default; or give the pod a ComputeDomain's daemon claim"
)


class Device(NamedTuple):
    path: Path
    number: int  # major and minor
    mode: int  # for a new node
    owner: tuple[int, int] = (-1, -1)


class Kernel:
    """What the loaded driver asks for, and what /dev has."""

    def __init__(self, top: Path, driver_root: Path | None) -> None:
        self.top, self.driver_root = top, driver_root
        characters = _text(top / "proc/devices").partition("Block devices")[0]
        self.majors = {
            name: int(major) for major, name in re.findall(r"(\d+) (nvidia\S*)", characters)
        }

    def management(self) -> Device | None:
        """None if the driver is not loaded, has no IMEX, or keeps the number from us."""
        # NVIDIA's container runtime hides parts of /proc/driver, but not a mounted root's.
        for top in filter(None, (self.top, self.driver_root)):
            minor = re.search(r"DeviceFileMinor: *(\d{1,6})\b", _text(top / CAPABILITY))
            if minor and CAPS in self.majors:
                path = self.top / "dev" / CAPS / f"nvidia-cap{minor[1]}"
                return Device(path, os.makedev(self.majors[CAPS], int(minor[1])), 0o400)
        return None

    def channel(self, number: int) -> Device:
        path = self.top / "dev" / CHANNELS / f"channel{number}"
        return Device(path, os.makedev(self.majors[CHANNELS], number), 0o666)

    def channels_present(self) -> list[int]:
        names = [path.name for path in (self.top / "dev" / CHANNELS).glob("channel*")]
        numbers = [int(name[7:]) for name in names if re.fullmatch("[0-9]{1,6}", name[7:])]
        return sorted(n for n in numbers if CHANNELS in self.majors and self.has(self.channel(n)))

    def gpus(self) -> list[Device]:
        """The nodes that the Operator's driver makes in its own root, and not on the host."""
        found = []
        for path in self.driver_root.glob("dev/nvidia*") if self.driver_root else ():
            if re.fullmatch(r"nvidia(ctl|\d+)", path.name) and (theirs := self.read(path)):
                found.append(theirs._replace(path=self.top / "dev" / path.name))
        return found

    def has(self, device: Device) -> bool:
        found = self.read(device.path)
        return found is not None and found.number == device.number

    def read(self, path: Path) -> Device | None:
        with contextlib.suppress(OSError):
            about = path.stat()
            if (number := self._number(path, about)) is not None:
                owner = about.st_uid, about.st_gid
                return Device(path, number, stat.S_IMODE(about.st_mode), owner)
        return None

    def create(self, device: Device) -> None:
        path = device.path
        # The mode and owner of a stale node are somebody's choice of who may use it.
        _, _, mode, owner = self.read(path) or device
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir()
            path.parent.chmod(0o755)  # whatever our umask is
        draft = path.with_name(f".{path.name}.{threading.get_native_id()}")
        try:
            self._make(draft, device.number)
            draft.chmod(mode)
            os.chown(draft, *owner)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def may_create(self) -> bool:
        effective = re.search(r"CapEff:\s*(\w+)", _text(Path("/proc/self/status")))
        cap_mknod = bool(effective and int(effective[1], 16) >> 27 & 1)
        return cap_mknod and os.access(self.top / "dev", os.W_OK)

    def _number(self, path: Path, about: os.stat_result) -> int | None:
        return about.st_rdev if stat.S_ISCHR(about.st_mode) else None

    def _make(self, path: Path, number: int) -> None:
        os.mknod(path, stat.S_IFCHR, number)


class SimulatedKernel(Kernel):
    """Its nodes are files that hold `major:minor`, which takes no privilege."""

    def may_create(self) -> bool:
        return os.access(self.top / "dev", os.W_OK)

    def _number(self, path: Path, about: os.stat_result) -> int | None:
        numbers = re.fullmatch(r"(\d+):(\d+)", _text(path))
        return os.makedev(int(numbers[1]), int(numbers[2])) if numbers else None

    def _make(self, path: Path, number: int) -> None:
        path.write_text(f"{os.major(number)}:{os.minor(number)}")


def machine_root(driver_root: Path | None) -> Path:
    """Where this machine's /proc and /etc are. A simulated one must not see the real ones."""
    own = Path(tools.root_in_use(driver_root) or "/", SIMULATED_KERNEL) if driver_root else None
    return own if own and os.path.isdir(own) else Path("/")


def kernel_of(settings: Settings) -> Kernel | None:
    """None on a machine without IMEX, whose /dev is none of our business."""
    root = Path(tools.root_in_use(settings.driver_root) or "/") if settings.driver_root else None
    if (top := machine_root(root)).name:
        return SimulatedKernel(top, root)
    try:
        imex = Path(tools.find(tools.IMEX, settings.driver_root))
    except ImexdError:
        return None
    # A simulated root can also be on PATH.
    if os.path.isdir(simulated := imex.parent.parent.parent / SIMULATED_KERNEL):
        return SimulatedKernel(simulated, None)
    return Kernel(Path("/"), root)


def ensure(settings: Settings) -> list[Problem]:
    """Create what is missing or has other numbers, and return what is still wrong."""
    try:
        kernel = kernel_of(settings)
        return _for_imex(kernel) + _for_jobs(kernel, settings.channels) if kernel else []
    except OSError as error:  # the driver root went away under us
        return [Problem(NO_DEVICE, f"cannot check the device nodes: {error}", FIX)]


def refused(device: Device) -> Problem | None:
    # This also asks the container's device cgroup. Opening the node would pin the module.
    if os.access(device.path, os.R_OK):
        return None
    return Problem(NO_DEVICE, f"imexd may not open {MANAGEMENT} ({device.path})", FIX)


def _for_imex(kernel: Kernel) -> list[Problem]:
    problems = []
    if device := kernel.management():
        if why := _put_right(kernel, [device]):
            problems.append(Problem(NO_DEVICE, f"IMEX needs {MANAGEMENT}, but {why}", FIX))
        elif problem := refused(device):
            problems.append(problem)
    if why := _put_right(kernel, kernel.gpus()):
        problems.append(Problem(NO_DEVICE, f"IMEX needs the GPUs, but {why}", FIX))
    return problems


def _for_jobs(kernel: Kernel, channels: tuple[int, ...]) -> list[Problem]:
    if channels and CHANNELS not in kernel.majors:
        cause = f"IMEXD_CHANNELS is set, but /proc/devices does not list {CHANNELS}"
        return [Problem(NO_CHANNEL, cause, "load an NVIDIA driver that has IMEX")]
    if why := _put_right(kernel, [kernel.channel(number) for number in channels]):
        fix = "run imexd as root, in a pod privileged and with the host's /dev"
        return [Problem(NO_CHANNEL, f"jobs need an IMEX channel, but {why}", fix)]
    return []


def _put_right(kernel: Kernel, devices: list[Device]) -> str:
    """What could not be created and why, or ""."""
    failed, why = [], ""
    for device in devices:
        try:
            if not kernel.has(device):
                kernel.create(device)
        except OSError as error:
            failed.append(str(device.path))
            why = error.strerror or str(error)
    return why and f"imexd cannot create {listed(failed, 3)}: {why}"


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
