"""Checks for what else would run IMEX on this node: a process, a service, or a Slurm hook."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from imexd.cli.checks.result import FAIL, PASS, WARN, Check
from imexd.common import files
from imexd.common.problem import ImexdError
from imexd.common.settings import Settings
from imexd.common.text import content_lines, decode, listed, one_line
from imexd.host.defaults import in_pod
from imexd.nvidia import tools
from imexd.nvidia.devices import machine_root
from imexd.nvidia.imex import ports

_UNIT = "nvidia-imex.service"
# In systemd's order: the first that has the unit counts.
_UNIT_FOLDERS = ("etc", "run", "usr/local/lib", "usr/lib", "lib")
_SLURM_FOLDERS = ("etc/slurm", "etc/slurm-llnl", "opt/slurm/etc", "run/slurm/conf")
# Vendors put their hooks in folders that one script in slurm.conf runs.
_HOOK_FOLDERS = (
    *_SLURM_FOLDERS,
    "opt/slurm/etc/scripts",
    "opt/apps/adm/slurm",
    "slurm/custom_scripts",
)
_NAMED_IN_CONF = re.compile(r'(include\s+|(?:prolog|epilog)\s*=\s*)"?([^\s"]+)', re.IGNORECASE)
_HANDLES_IMEX = re.compile(
    r"(systemctl\b.{0,60}\b(start|stop|restart|kill)|pkill|killall)\b.{0,60}nvidia-imex"
)


def examine(settings: Settings, environ: Mapping[str, str], own_pid: int | None) -> list[Check]:
    machine = machine_root(settings.driver_root)
    checks = [_processes(machine / "proc", own_pid)]
    if not in_pod(environ):
        return [*checks, *_service(machine), *_slurm(machine, environ)]
    return checks + (list(_service(settings.driver_root)) if settings.driver_root else [])


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(ImexdError):
        if os.path.isfile(path):
            text = decode(files.read_limited(path, files.MIB, "", ""))
            return [line for _, line in content_lines(text)]
    return []


def _processes(proc: Path, own_pid: int | None) -> Check:
    rivals = []
    for folder in proc.glob("[0-9]*"):
        if _lines(folder / "comm") == [tools.IMEX]:
            # `own_pid` is as the holder sees it, perhaps from a PID namespace inside ours.
            groups = [row.split()[-1] for row in _lines(folder / "status") if "NSpgid:" in row]
            with contextlib.suppress(ProcessLookupError):
                if own_pid != int(groups[0] if groups else os.getpgid(int(folder.name))):
                    rivals.append(folder.name)
    if rivals:
        detail = f"nvidia-imex runs as pid {listed(rivals)}: {ports.ONLY_ONE_IMEX}"
        return Check("other IMEX", FAIL, detail, ports.ONLY_ONE_IMEX_FIX)
    return Check("other IMEX", PASS, "none among the visible processes (the host's need hostPID)")


def _service(host: Path) -> Iterator[Check]:
    units = [host / folder / "systemd/system" / _UNIT for folder in _UNIT_FOLDERS]
    unit = next(filter(os.path.lexists, units), None)
    if not unit or not os.path.isdir(host / "run/systemd/system"):
        return
    if unit.is_symlink() and os.readlink(unit) == os.devnull:
        yield Check(_UNIT, PASS, "masked")
    else:
        detail = "it is not masked, so a package upgrade or a Slurm hook can start a second IMEX"
        yield Check(_UNIT, WARN, detail, f"run `systemctl mask --now {_UNIT}` on the host")


def _slurm(machine: Path, environ: Mapping[str, str]) -> Iterator[Check]:
    confs = [machine / folder / "slurm.conf" for folder in _SLURM_FOLDERS]
    confs += [Path(environ["SLURM_CONF"])] if environ.get("SLURM_CONF") else []
    hooks = {
        hook
        for folder in _HOOK_FOLDERS
        for kind in ("prolog", "epilog")
        for hook in glob.glob(f"{glob.escape(str(machine / folder))}/{kind}*.d/*")
    }
    for conf in confs:  # which grows by the files that they include
        for named in filter(None, map(_NAMED_IN_CONF.match, _lines(conf))):
            path = machine / named[2][1:] if named[2][0] == "/" else conf.parent / named[2]
            if "=" in named[1]:
                hooks.update(glob.glob(str(path)))
            elif (included := Path(os.path.normpath(path))) not in confs:
                confs.append(included)
    if found := sorted(one_line(hook) for hook in hooks if _handles_imex(Path(hook))):
        detail = f"IMEX is also started or killed by {listed(found)}"
        yield Check("Slurm hooks", WARN, detail, "remove those; `imexd slurm` takes their place")
    elif hooks:
        yield Check("Slurm hooks", PASS, "none of them starts or kills nvidia-imex")


def _handles_imex(hook: Path) -> bool:
    return any(map(_HANDLES_IMEX.search, _lines(hook)))
