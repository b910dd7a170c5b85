"""`imexd slurm prolog|epilog`."""

import argparse
import os
import re
import sys
import time
from collections.abc import Mapping

from imexd.common import settings
from imexd.common.problem import ImexdError, SettingError, unexpected
from imexd.common.text import listed, one_line
from imexd.host import defaults
from imexd.slurm import hooks
from imexd.slurm.controller import Allocation, Controller
from imexd.slurm.node import Node

_EPILOG_PATIENCE = 15
_OWN_VARIABLES = "IMEX_PROLOG_SCOPE", "IMEX_PROLOG_TIMEOUT"
_SETTINGS = {
    "prolog": ("STATE_DIR", "DRIVER_ROOT"),
    "epilog": ("STATE_DIR", "DRIVER_ROOT", "STOP_TIMEOUT", "RESTART"),
}


def hook_environment(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Refuses a line that looks meant for the hooks and is not understood: it may be the scope."""
    file = defaults.Defaults(environ)
    if lines := file.stray_lines("IMEX.?.?PROLOG|PROLOG.?(SCOPE|TIMEOUT)", _OWN_VARIABLES):
        cause = f"in {file.path}, {listed(lines)} sets neither {' nor '.join(_OWN_VARIABLES)}"
        raise SettingError(cause, defaults.FIX)
    return file.under(environ)


def _allocation(environ: Mapping[str, str]) -> Allocation:
    # Before 23.02, Slurm sets only the second.
    nodes = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    if not re.fullmatch(r"[\w\[][\w.:,\[\]-]*", nodes):
        cause = f"SLURM_JOB_NODELIST and SLURM_NODELIST give no list of nodes ({one_line(nodes)!r})"
        raise SettingError(cause, "run this as slurmd's Prolog or Epilog")
    return Allocation(
        environ.get("SLURM_JOB_ID", ""),
        environ.get("SLURM_HET_JOB_ID", ""),
        nodes,
        environ.get("SLURMD_NODENAME", ""),
        bool(environ.get("SLURM_JOB_GPUS")),
    )


def _timeout(environ: Mapping[str, str]) -> float:
    text = environ.get("IMEX_PROLOG_TIMEOUT", "").strip() or "120"
    try:
        return settings.duration(text)
    except ValueError as wanted:
        raise SettingError(f"IMEX_PROLOG_TIMEOUT is {text!r}", f"set it to {wanted}") from None


def scope_in(environ: Mapping[str, str]) -> str:
    scope = environ.get("IMEX_PROLOG_SCOPE", "").strip().lower() or "auto"
    if scope not in ("auto", "job", "rack"):
        raise SettingError(f"IMEX_PROLOG_SCOPE is {scope!r}", "set it to auto, job or rack")
    return scope


def _run(hook: str, environ: Mapping[str, str]) -> None:
    # A mistake in a setting that the hooks do not use is no reason to drain a node.
    used = {f"IMEXD_{name}": environ.get(f"IMEXD_{name}", "") for name in _SETTINGS[hook]}
    node = Node(settings.load(used))
    if not node.has_imexd():
        print("imexd: it neither runs nor is enabled on this node; nothing to do", file=sys.stderr)
        return
    allocation, scope = _allocation(environ), scope_in(environ)
    patience = _timeout(environ) if hook == "prolog" else _EPILOG_PATIENCE
    slurm = Controller(environ, time.monotonic() + patience)
    if hook == "epilog":
        hooks.epilog(allocation, node, slurm, scope)
        return
    try:
        hooks.Prolog(allocation, node, slurm, scope).run()
    except ImexdError as error:
        if allocation.own:  # Slurm's own reason would be "Prolog error"
            reason = one_line(f"Reason=imexd: [{error.problem.code}] {error.problem.cause}")
            slurm.order("scontrol", "update", f"NodeName={allocation.own}", "State=DRAIN", reason)
        raise


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hook", choices=("prolog", "epilog"))


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    os.umask(0o022)  # ctl reads the nodes file as any user
    try:
        _run(options.hook, hook_environment(environ))
    except (ImexdError, OSError) as error:
        print(f"imexd: {unexpected(f'the {options.hook}', error)}", file=sys.stderr)
        # A failed Epilog would drain the node. Leave that decision to the next Prolog.
        return 0 if options.hook == "epilog" else getattr(error, "exit_status", 1)
    return 0
