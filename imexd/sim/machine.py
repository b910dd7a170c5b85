"""A simulated machine: a folder that serves as IMEXD_DRIVER_ROOT."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from imexd.common import files
from imexd.nvidia import tools
from imexd.sim.knobs import CAPABILITY, DEFAULTS, KERNEL, LIBRARY, read

_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); from imexd.sim.launcher import launch; "
    "launch(sys.argv[2], sys.argv[3], sys.argv[4:])"
)
_PACKED = "usr/lib/simulator"
# A host and a container see one root at different paths, and each has its own Python.
# A SIGUSR1 that comes before the daemon answers is lost.
_SCRIPT = """#!/bin/sh
trap "" USR1
root=${{0%/*}}/../.. python={python} packages={packages}
[ -d "$root/knobs" ] || root={root}
[ -x "$python" ] && [ -d "$packages/imexd/sim" ] || python=python3 packages=$root/{packed}
exec "$python" -IS -c {program} "$packages" "$root" {name} "$@"
"""
_PROC_DEVICES = """Character devices:
  1 mem
195 nvidia
195 nvidiactl
234 nvidia-caps-imex-channels
511 nvidia-caps

Block devices:
259 blkext
"""
_CAPABILITY = "DeviceFileMinor: 4323\nDeviceFileMode: 256\nDeviceFileModify: 1\n"


class Entry(NamedTuple):
    at: float  # time.monotonic()
    event: str
    detail: str


class Machine:
    def __init__(self, root: Path, **knobs: object) -> None:
        self.root = root.absolute()
        self.bin = self.root / "usr/bin"
        self.kernel = self.root / KERNEL
        self.channels = self.kernel / "dev/nvidia-caps-imex-channels"
        self.management_device = self.kernel / "dev/nvidia-caps/nvidia-cap4323"
        self.set(**{"devices": read(f"{self.root}/knobs/devices"), **knobs})
        self.install()  # last, since a running imexd starts to use the root once it has binaries

    def install(self) -> None:
        words = {
            "python": sys.executable,
            "packages": str(Path(__file__).parents[2]),
            "root": str(self.root),
            "packed": _PACKED,
            "program": _PROGRAM,
        }
        quoted = {key: shlex.quote(word) for key, word in words.items()}
        for name in (tools.SMI, tools.IMEX, tools.CTL):
            files.replace(self.bin / name, _SCRIPT.format(name=name, **quoted), "the simulator")
            os.chmod(self.bin / name, 0o755)

    def pack(self) -> None:
        """Copy the simulator into the root, for a Python that does not have imexd."""
        package = self.root / _PACKED / "imexd"
        shutil.copytree(Path(__file__).parent, package / "sim", dirs_exist_ok=True)
        (package / "__init__.py").touch()

    def set(self, **knobs: object) -> None:
        """An empty value restores the default."""
        for key, value in knobs.items():
            if (name := key.replace("_", "-")) not in DEFAULTS:
                raise KeyError(f"no knob is called {name}; there are {', '.join(DEFAULTS)}")
            files.replace(self.root / "knobs" / name, str(value), "the simulator")
        if knobs.get("library"):
            self._install_libraries()
        if "devices" in knobs:
            self._boot(str(knobs["devices"]))
        if "channels" in knobs:
            shutil.rmtree(self.channels, ignore_errors=True)
            for number in str(knobs["channels"]).split():
                files.replace(self.channels / f"channel{number}", f"234:{number}", "the simulator")
                (self.channels / f"channel{number}").chmod(0o666)

    def _install_libraries(self) -> None:
        """As on a host: NVIDIA's lie beside a libc that the image's programs cannot load."""
        folder = self.root / f"usr/lib/{os.uname().machine}-linux-gnu"
        for name in (LIBRARY, "libnvidia-ml.so.1", "libc.so.6"):
            if not (folder / name).exists():  # the root may be / itself
                files.replace(folder / name, "simulated", "the simulator")

    def _boot(self, devices: str) -> None:
        if devices not in ("", "missing", "kernel"):
            raise KeyError(f"devices is {devices}, but must be empty, missing or kernel")
        shutil.rmtree(self.kernel, ignore_errors=True)
        # For a kernel that has the majors but no /proc/driver/nvidia. A root may be / itself.
        top = self.root if devices == "kernel" else self.kernel
        if not (top / "proc/self").exists():
            files.replace(top / CAPABILITY, _CAPABILITY, "the simulator")
        if devices != "kernel":
            files.replace(self.kernel / "proc/devices", _PROC_DEVICES, "the simulator")
            (self.kernel / "dev").mkdir()
        if not devices:
            files.replace(self.management_device, "511:4323", "the simulator")

    def replay(self, capture: bytes) -> None:
        (self.root / "smi-output").write_bytes(capture)

    def journal(self, event: str) -> list[Entry]:
        lines = [line.split(" ", 2) for line in read(f"{self.root}/journal").split("\n")[:-1]]
        return [Entry(float(at), name, detail) for at, name, detail in lines if name == event]
