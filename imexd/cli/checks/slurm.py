"""Checks of a Slurm node: other hooks that handle IMEX, and what ours would do there."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from imexd.cli import slurm
from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.cli.checks.rivals import lines_of
from imexd.common.problem import ImexdError
from imexd.common.text import listed, one_line
from imexd.slurm.nodes_file import NodesFile

# Glob patterns. Those under cm/ are Base Command Manager's.
_CONF_FOLDERS = (
    *("etc/slurm", "etc/slurm-llnl", "opt/slurm/etc", "run/slurm/conf"),
    *("cm/shared/apps/slurm/etc/*", "cm/shared/apps/slurm/var/etc/*"),
)
# Vendors put their hooks in folders that one script in slurm.conf runs.
_VENDOR_FOLDERS = "opt/slurm/etc/scripts", "opt/apps/adm/slurm", "slurm/custom_scripts"
_HOOKS = (
    *(f"{folder}/KIND*.d/*" for folder in (*_CONF_FOLDERS, *_VENDOR_FOLDERS)),
    "cm/local/apps/slurm/var/KINDs/*",
)
_NAMED_IN_CONF = re.compile(r'(include\s+|(?:prolog|epilog)\s*=\s*)"?([^\s"]+)', re.IGNORECASE)
_SWITCH_PLUGIN = re.compile(r"SwitchType\s*=.*nvidia_imex", re.IGNORECASE)
_HANDLES_IMEX = re.compile(
    r"(systemctl\b.{0,60}\b(start|stop|restart|kill)|pkill|killall)\b.{0,60}nvidia-imex"
)


def examine(machine: Path, environ: Mapping[str, str], nodes_file: Path | None) -> Iterator[Check]:
    confs = [conf for folder in _CONF_FOLDERS for conf in machine.glob(f"{folder}/slurm.conf")]
    confs += [Path(environ["SLURM_CONF"])] if environ.get("SLURM_CONF") else []
    patterns = [each.replace("KIND", kind) for each in _HOOKS for kind in ("prolog", "epilog")]
    hooks = {str(hook) for pattern in patterns for hook in machine.glob(pattern)}
    for conf in confs:  # which grows by the files that they include
        for named in filter(None, map(_NAMED_IN_CONF.match, lines_of(conf))):
            path = machine / named[2][1:] if named[2][0] == "/" else conf.parent / named[2]
            if "=" in named[1]:
                hooks.update(glob.glob(str(path)))
            elif (included := Path(os.path.normpath(path))) not in confs:
                confs.append(included)
    if found := sorted(one_line(hook) for hook in hooks if _handles_imex(Path(hook))):
        detail = f"IMEX is also started or killed by {listed(found)}"
        fix = "remove those when imexd takes over; `imexd slurm` takes their place"
        yield Check("Slurm hooks", WARN, detail, fix)
    elif hooks:
        yield Check("Slurm hooks", PASS, "none of them starts or kills nvidia-imex")
    try:
        scope = slurm.scope_in(slurm.hook_environment(environ))
        plugin = any(_SWITCH_PLUGIN.match(line) for line in lines_of(*confs))
        by_job = scope == "job" or (scope == "auto" and not plugin)
        if (confs or hooks) and by_job and nodes_file and NodesFile(nodes_file).is_foreign():
            detail = f"imexd's hooks would replace {nodes_file} for each job, and empty it after"
            fix = "to keep it, set IMEX_PROLOG_SCOPE=rack in /etc/default/imexd. Otherwise they "
            fix += f"first copy it to {NodesFile(nodes_file).copy}"
            yield Check("Slurm scope", WARN, detail, fix)
    except ImexdError as error:
        if error.problem.code == "bad-setting":  # other checks report a file that cannot be read
            yield of_problem("Slurm scope", FAIL, error.problem)


def _handles_imex(hook: Path) -> bool:
    """By its name too, since a vendor's hook may only call a program that does."""
    lines = lines_of(hook)
    named_so = "imex" in hook.name.lower() and not any("imexd" in line for line in lines)
    return bool(lines) and (named_so or any(map(_HANDLES_IMEX.search, lines)))
