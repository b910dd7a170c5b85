"""Find NVIDIA's binaries, and the environment they need.

Nothing is remembered, because the GPU Operator may install or replace the driver at any time.
"""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from imexd.common.problem import ImexdError
from imexd.process.spawn import Command

SMI, IMEX, CTL = "nvidia-smi", "nvidia-imex", "nvidia-imex-ctl"
SMI_QUERY = ("-q", "-x")  # XML works on every driver, and shows when it is cut off
OPERATOR_ROOT = "run/nvidia/driver"

_BIN_FOLDERS = ("usr/bin", "bin", "usr/sbin", "sbin", "usr/local/bin", "opt/bin", ".")
_LIB_FOLDERS = ("usr/lib64", f"usr/lib/{os.uname().machine}-linux-gnu", "usr/lib", "lib64", "lib")
_NVML = "libnvidia-ml.so.1"
_MOST_LINKS = 40  # as in the kernel


def _within(root: str, path: str) -> str:
    """Where `path` leads for a process whose root folder is `root`, or "" if nowhere."""
    reached, ahead, links = root, path.split("/"), 0
    while ahead and links <= _MOST_LINKS:
        part = ahead.pop(0)
        if part == "..":
            reached = reached if reached == root else reached.rpartition("/")[0]
        elif part not in ("", "."):
            try:
                target = os.readlink(f"{reached}/{part}")
            except FileNotFoundError:
                return ""
            except OSError:  # not a link
                reached = f"{reached}/{part}"
            else:
                reached = root if target.startswith("/") else reached
                ahead, links = target.split("/") + ahead, links + 1
    return "" if ahead else reached


def _file_in(root: str, folders: Iterable[str], name: str) -> str:
    for folder in folders:
        # A root that was put together by hand may have links that are meant to leave it.
        for path in (_within(root, f"{folder}/{name}"), f"{root}/{folder}/{name}"):
            if os.path.isfile(path):
                return path
    return ""


def root_in_use(driver_root: Path) -> str:
    """The root that all parts come from, with no final slash.

    The Operator installs a driver only where the host's does not work, so its own comes first.
    """
    root = str(driver_root).rstrip("/")
    operators = _within(root, OPERATOR_ROOT)
    if operators and any(_file_in(operators, _BIN_FOLDERS, name) for name in (SMI, IMEX)):
        return operators
    return root


def find(name: str, driver_root: Path | None) -> str:
    if driver_root and (path := _file_in(root_in_use(driver_root), _BIN_FOLDERS, name)):
        return path
    for folder in os.get_exec_path():
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    package = "driver" if name == SMI else "nvidia-imex package"
    if driver_root:
        cause = f"{name} is not on PATH or under {root_in_use(driver_root) or '/'}"
        fix = (
            f"install NVIDIA's {package} on the node, wait for the GPU Operator to do so, "
            "or correct IMEXD_DRIVER_ROOT"
        )
    else:
        cause = f"{name} is not on PATH"
        fix = (
            f"install NVIDIA's {package} on the node and mount it into the container "
            "(DRA claim, NVIDIA runtime class), or set IMEXD_DRIVER_ROOT"
        )
    raise ImexdError("missing-binary", cause, fix)


@functools.cache
def _inherited() -> dict[str, str]:
    # Only imexd speaks to systemd.
    return {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}


def environment(driver_root: Path | None) -> dict[str, str]:
    environ = dict(_inherited())
    if driver_root and (nvml := _file_in(root_in_use(driver_root), _LIB_FOLDERS, _NVML)):
        folder = os.path.dirname(nvml)
        # Searching a folder that has the host's libc would pair it with the image's loader.
        shared = os.path.lexists(f"{folder}/libc.so.6")
        searchable = not shared and os.path.isfile(f"{folder}/{_NVML}")
        name, value = ("LD_LIBRARY_PATH", folder) if searchable else ("LD_PRELOAD", nvml)
        environ[name] = ":".join(filter(None, [value, environ.get(name)]))
    return environ


def command(driver_root: Path | None, name: str, *arguments: str) -> Command:
    return Command([find(name, driver_root), *arguments], environment(driver_root))
