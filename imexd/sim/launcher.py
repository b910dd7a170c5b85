"""What each simulated executable runs."""

import os
import sys
import time

from imexd.sim.knobs import LIBRARY, Knobs, read


def _spawned_at() -> float:
    """When this process began: now, less the time that it has run or waited for a CPU."""
    nanoseconds = read("/proc/self/schedstat").split()[:2]
    return time.monotonic() - sum(map(int, nanoseconds)) / 1e9


def _loader_finds(library: str) -> bool:
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return any(os.path.isfile(f"{folder}/{library}") for folder in folders)


def launch(root: str, name: str, arguments: list[str]) -> None:
    knobs = Knobs(root)
    if name != "nvidia-smi" and knobs["library"] and not _loader_finds(LIBRARY):
        error = f"{LIBRARY}: cannot open shared object file: No such file or directory"
        print(f"{name}: error while loading shared libraries: {error}", file=sys.stderr)
        sys.exit(127)
    if name == "nvidia-smi":
        from imexd.sim.nvidia_smi import main
    elif name == "nvidia-imex-ctl":
        from imexd.sim.nvidia_imex_ctl import main
    elif "--version" in arguments:
        print(f"IMEX version is: {knobs.version_shown('version')}")
        return
    else:
        knobs.record("spawned", f"{_spawned_at():.4f}")
        from imexd.sim.nvidia_imex import main
    status = main(knobs, arguments)
    sys.stdout.flush()
    os._exit(status)
