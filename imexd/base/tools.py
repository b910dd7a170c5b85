"""Find NVIDIA's binaries, and the environment they need."""

import os
from pathlib import Path

from imexd.base.problem import ImexdError

SMI, IMEX, CTL = "nvidia-smi", "nvidia-imex", "nvidia-imex-ctl"
SMI_QUERY = ("-q", "-x")  # XML works on every driver, and shows when it is cut off

_BIN_FOLDERS = ("usr/bin", "bin", "usr/sbin", "sbin", "usr/local/bin", ".")
_LIB_FOLDERS = ("usr/lib64", f"usr/lib/{os.uname().machine}-linux-gnu", "usr/lib", "lib64", "lib")
_NVML = "libnvidia-ml.so.1"


def find(name: str, driver_root: Path | None) -> Path:
    folders = [driver_root / folder for folder in _BIN_FOLDERS] if driver_root else []
    for folder in [*folders, *map(Path, os.get_exec_path())]:
        if os.path.isfile(folder / name):
            return folder / name
    package = "driver" if name == SMI else "nvidia-imex package"
    raise ImexdError(
        "missing-binary",
        f"{name} is not on PATH" + (f" or under {driver_root}" if driver_root else ""),
        f"install NVIDIA's {package} on the node and mount it into the container "
        "(DRA claim, NVIDIA runtime class), or set IMEXD_DRIVER_ROOT",
    )


def environment(driver_root: Path | None) -> dict[str, str]:
    environ = dict(os.environ)
    environ.pop("NOTIFY_SOCKET", None)  # only the supervisor speaks to systemd
    for folder in [driver_root / folder for folder in _LIB_FOLDERS] if driver_root else []:
        if os.path.exists(folder / _NVML):
            # Searching a folder that has the host's libc would pair it with the image's loader.
            shared = os.path.exists(folder / "libc.so.6")
            name, value = ("LD_PRELOAD", folder / _NVML) if shared else ("LD_LIBRARY_PATH", folder)
            environ[name] = ":".join(filter(None, [str(value), environ.get(name)]))
            break
    return environ
