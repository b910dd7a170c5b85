"""The settings that the systemd unit gets from its EnvironmentFile."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from imexd.common import files
from imexd.common.problem import Problem
from imexd.common.settings import is_setting
from imexd.common.text import listed
from imexd.nvidia.devices import machine_root

# Read as systemd does: no `export`, no comment after a value, and quotes only at a value's start.
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*+\""""
_ASSIGNMENT = re.compile(
    rf"^[ \t]*([^#;=\s][^=\n]*)=[ \t]*((?:(?:{_QUOTED})[ \t]*)*+)((?:\\.|[^\\\n])*+)",
    re.MULTILINE | re.DOTALL,
)


def in_pod(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("KUBERNETES_SERVICE_HOST") or environ.get("POD_NAME"))


def path_of(environ: Mapping[str, str]) -> Path:
    machine = machine_root(Path(root) if (root := environ.get("IMEXD_DRIVER_ROOT")) else None)
    return Path(environ.get("IMEXD_DEFAULTS_FILE") or machine / "etc/default/imexd")


def with_unit_defaults(environ: Mapping[str, str]) -> Mapping[str, str]:
    """The process's own variables win. Raises if the file is there but cannot be read."""
    given = {name: value for name, value in assignments(environ).items() if is_variable(name)}
    return given | {name: value for name, value in environ.items() if value or name not in given}


def unapplied(environ: Mapping[str, str]) -> list[Problem]:
    """What the file has set since systemd started us. Names no values: this reaches HTTP."""
    names = [
        name
        for name, value in assignments(environ).items()
        if is_variable(name) and is_setting(name) and value.strip() != environ.get(name, "").strip()
    ]
    if not names:
        return []
    cause = f"imexd runs with another {listed(names)} than {path_of(environ)} now sets"
    fix = "a reload is not enough; drain the node and run `systemctl restart imexd`, or undo it"
    return [Problem("config-differs", cause, fix)]


def is_variable(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII))


def assignments(environ: Mapping[str, str]) -> dict[str, str]:
    """All that the file has, also under names that systemd skips."""
    if in_pod(environ) or not os.path.lexists(path := path_of(environ)):
        return {}
    data = files.read_limited(path, files.MIB, "the unit's settings", "run this as root")
    text = data.decode(errors="replace").replace("\r", "\n")
    return {
        name.rstrip(): "".join(map(_unquoted, re.findall(_QUOTED, quoted, re.DOTALL)))
        + _unescaped(bare.rstrip(" \t"), ".")
        for name, quoted, bare in _ASSIGNMENT.findall(text)
    }


def _unquoted(part: str) -> str:
    return part[1:-1] if part[0] == "'" else _unescaped(part[1:-1], r'["\\`$]')


def _unescaped(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text)
