"""Checks for what else would run IMEX on this node: a process, or a service."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.common import files
from imexd.common.problem import ImexdError
from imexd.common.text import content_lines, decode, listed
from imexd.nvidia import tools
from imexd.nvidia.imex import ports

_UNIT = "nvidia-imex.service"
# In systemd's order: the first that has the unit counts.
_UNIT_FOLDERS = ("etc", "run", "usr/local/lib", "usr/lib", "lib")


def lines_of(*paths: Path) -> list[str]:
    """Less comments. A file that cannot be read has none."""
    lines = []
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(ImexdError):
            text = decode(files.read_limited(path, files.MIB, "", ""))
            lines += [line for _, line in content_lines(text)]
    return lines


def processes(machine: Path, own_pid: int | None) -> Check:
    rivals = []
    for folder in machine.glob("proc/[0-9]*"):
        if lines_of(folder / "comm") == [tools.IMEX]:
            # `own_pid` is as the holder sees it, perhaps from a PID namespace inside ours.
            groups = [row.split()[-1] for row in lines_of(folder / "status") if "NSpgid:" in row]
            with contextlib.suppress(ProcessLookupError):
                if own_pid != int(groups[0] if groups else os.getpgid(int(folder.name))):
                    rivals.append(folder.name)
    if rivals:
        problem = ports.another_imex(f"nvidia-imex runs as pid {listed(rivals)}")
        return of_problem("other IMEX", FAIL, problem)
    return Check("other IMEX", PASS, "none among the visible processes (the host's need hostPID)")


def service(host: Path) -> Iterator[Check]:
    units = [host / folder / "systemd/system" / _UNIT for folder in _UNIT_FOLDERS]
    unit = next(filter(os.path.lexists, units), None)
    if not unit or not os.path.isdir(host / "run/systemd/system"):
        return
    drop_ins = lines_of(*host.glob(f"etc/systemd/system/{_UNIT}.d/*.conf"))
    enabled = any(host.glob(f"etc/systemd/system/*.wants/{_UNIT}"))
    if unit.is_symlink() and os.readlink(unit) == os.devnull:
        yield Check(_UNIT, PASS, "masked")
    elif "RefuseManualStart=yes" in drop_ins and not enabled:
        yield Check(_UNIT, PASS, "disabled, and refuses to be started")
    else:
        detail = "a package upgrade or a Slurm hook can start it, which would stop imexd's IMEX"
        fix = f"when imexd takes over, run `systemctl mask --now {_UNIT}` on the host; "
        yield Check(_UNIT, WARN, detail, fix + "that ends the jobs that use its IMEX")
