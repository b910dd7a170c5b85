"""Find NVIDIA's binaries, and the environment they need."""

import functools
import os
from pathlib import Path

from imexd.problem import ImexdError
from imexd.process.spawn import Command

SMI, IMEX, CTL = "nvidia-smi", "nvidia-imex", "nvidia-imex-ctl"
SMI_QUERY = ("-q", "-x")  # XML works on every driver, and shows when it is cut off

_BIN_FOLDERS = ("usr/bin", "bin", "usr/sbin", "sbin", "usr/local/bin", ".")
_LIB_FOLDERS = ("usr/lib64", f"usr/lib/{os.uname().machine}-linux-gnu", "usr/lib", "lib64", "lib")
_NVML = "libnvidia-ml.so.1"


@functools.cache
def _places(name: str, driver_root: Path | None) -> list[str]:
    folders = [driver_root / folder for folder in _BIN_FOLDERS] if driver_root else []
    return [str(folder / name) for folder in [*folders, *map(Path, os.get_exec_path())]]


def find(name: str, driver_root: Path | None) -> str:
    for path in _places(name, driver_root):
        if os.path.isfile(path):
            return path
    package = "driver" if name == SMI else "nvidia-imex package"
    raise ImexdError(
        "missing-binary",
        f"{name} is not on PATH" + (f" or under {driver_root}" if driver_root else ""),
        f"install NVIDIA's {package} on the node and mount it into the container "
        "(DRA claim, NVIDIA runtime class), or set IMEXD_DRIVER_ROOT",
    )


@functools.cache
def _inherited() -> dict[str, str]:
    # Only the supervisor speaks to systemd.
    return {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}


def environment(driver_root: Path | None) -> dict[str, str]:
    environ = dict(_inherited())
    for folder in [f"{driver_root}/{folder}" for folder in _LIB_FOLDERS] if driver_root else []:
        if os.path.exists(nvml := f"{folder}/{_NVML}"):
            # Searching a folder that has the host's libc would pair it with the image's loader.
            shared = os.path.exists(f"{folder}/libc.so.6")
            name, value = ("LD_PRELOAD", nvml) if shared else ("LD_LIBRARY_PATH", folder)
            environ[name] = ":".join(filter(None, [value, environ.get(name)]))
            break
    return environ


def command(driver_root: Path | None, name: str, *arguments: str) -> Command:
    return Command([find(name, driver_root), *arguments], environment(driver_root))
