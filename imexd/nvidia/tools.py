"""Find NVIDIA's binaries, and the libraries that they need.

They are looked for at each call, because the GPU Operator may replace the driver at any time.
"""

import contextlib
import functools
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

from imexd.common.problem import ImexdError
from imexd.common.settings import Settings
from imexd.process.spawn import Command

SMI, IMEX, CTL = "nvidia-smi", "nvidia-imex", "nvidia-imex-ctl"
SMI_QUERY = ("-q", "-x")  # XML works on every driver, and shows when it is cut off
OPERATOR_ROOT = "run/nvidia/driver"

_BIN_FOLDERS = ("usr/bin", "bin", "usr/sbin", "sbin", "usr/local/bin", "opt/bin", ".")
_LIB_FOLDERS = ("usr/lib64", f"usr/lib/{os.uname().machine}-linux-gnu", "usr/lib", "lib64", "lib")
_NVML = "libnvidia-ml.so.1"
_NVIDIA_LIBRARY = re.compile(r"lib(cuda|nv(?!me)).*\.so")  # libnvme is the host's, for its disks
_MOST_LINKS = 40  # as in the kernel


def _resolve(root: str, path: str) -> str:
    """Follow the symlinks of `path` as if chrooted to `root`. "" if it does not exist."""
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
        for path in (_resolve(root, f"{folder}/{name}"), f"{root}/{folder}/{name}"):
            if os.path.isfile(path):
                return path
    return ""


def _prefix(driver_root: Path) -> str:
    # The Operator installs a driver only where the host's does not work, so its own comes first.
    root = str(driver_root).rstrip("/")
    operators = _resolve(root, OPERATOR_ROOT)
    if operators and any(_file_in(operators, _BIN_FOLDERS, name) for name in (SMI, IMEX)):
        return operators
    return root


def root_in_use(driver_root: Path) -> Path:
    """The GPU Operator's root under `driver_root` if that has a driver, else `driver_root`."""
    return Path(_prefix(driver_root) or "/")


def find(name: str, driver_root: Path | None) -> str:
    if driver_root and (path := _file_in(_prefix(driver_root), _BIN_FOLDERS, name)):
        return path
    for folder in os.get_exec_path():
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    package = "driver" if name == SMI else "nvidia-imex package (from 620, nvidia-imex-direct)"
    if driver_root:
        cause = f"{name} is not on PATH or under {root_in_use(driver_root)}"
        fix = "wait for the GPU Operator to do so, or correct IMEXD_DRIVER_ROOT"
    else:
        cause = f"{name} is not on PATH"
        fix = "and in a container mount it (DRA claim, runtime class) or set IMEXD_DRIVER_ROOT"
    raise ImexdError("missing-binary", cause, f"install NVIDIA's {package} on the node, {fix}")


def _libraries(root: str) -> dict[str, str]:
    """Each of NVIDIA's libraries in the root, by name, with the file behind it."""
    # Debian keeps them in a folder of their own, and links only some into the usual one.
    beside_nvml = os.path.dirname(_file_in(root, _LIB_FOLDERS, _NVML)).removeprefix(root)
    found: dict[str, str] = {}
    for folder in filter(None, (*_LIB_FOLDERS, beside_nvml)):
        with contextlib.suppress(OSError):
            for name in filter(_NVIDIA_LIBRARY.match, os.listdir(_resolve(root, folder))):
                if name not in found and (path := _file_in(root, [folder], name)):
                    found[name] = path
    return found


def _link_folder(libraries: dict[str, str], state_dir: Path) -> Path:
    """A folder of links to just these. The root's own also has a libc that the image cannot use.

    It is in the state folder if there is one, since both containers of a pod see that. Its name
    follows its content, so a process that uses one never sees it change.
    """
    name = f"lib-{zlib.crc32(ascii(sorted(libraries.items())).encode()):08x}"
    try:
        folder = (state_dir if os.access(state_dir, os.W_OK) else _temporary_folder()) / name
        folder.mkdir(exist_ok=True)
        for library in libraries.keys() - os.listdir(folder):
            with contextlib.suppress(FileExistsError):  # another command was quicker
                (folder / library).symlink_to(libraries[library])
    except OSError as error:
        cause = f"cannot make a folder of links to NVIDIA's libraries: {error.strerror}"
        fix = f"make {state_dir} or TMPDIR writable, and give it free space"
        raise ImexdError("unwritable", cause, fix) from None
    return folder


@functools.cache
def _temporary_folder() -> Path:
    import atexit
    import shutil
    import tempfile

    folder = tempfile.mkdtemp(prefix="imexd-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@functools.cache
def _inherited() -> dict[str, str]:
    # With this variable, a child could report to systemd in imexd's name.
    return {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}


def command(settings: Settings, name: str, *arguments: str) -> Command:
    program, environ = find(name, settings.driver_root), dict(_inherited())
    if settings.driver_root and (libraries := _libraries(_prefix(settings.driver_root))):
        folders = str(_link_folder(libraries, settings.state_dir)), environ.get("LD_LIBRARY_PATH")
        environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    return Command([program, *arguments], environ)
