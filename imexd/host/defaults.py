"""/etc/default/imexd: the EnvironmentFile of the systemd units, which the commands read too."""

import os
import re
from collections.abc import Container, Mapping
from pathlib import Path

from imexd.common import files
from imexd.common.problem import Problem
from imexd.common.settings import is_setting
from imexd.common.text import content_lines, decode, listed
from imexd.nvidia.devices import machine_root

FIX = "write one NAME=value a line, with no `export` or comment, and save it as UTF-8 without a BOM"
_EXPORT = re.compile(r"^export\s+")
# systemd's syntax: a name, quoted parts, and then the rest of the line.
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*+\""""
_ASSIGNMENT = re.compile(
    rf"^[ \t]*([^#;=\s][^=\n]*)=[ \t]*((?:(?:{_QUOTED})[ \t]*)*+)((?:\\.|[^\\\n])*+)",
    re.MULTILINE | re.DOTALL,
)


def in_pod(environ: Mapping[str, str]) -> bool:
    return bool(environ.get("KUBERNETES_SERVICE_HOST") or environ.get("POD_NAME"))


class Defaults:
    """Raises ImexdError if the file is there but cannot be read."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        root = environ.get("IMEXD_DRIVER_ROOT")
        usual = machine_root(Path(root) if root else None) / "etc/default/imexd"
        self.path, data = Path(environ.get("IMEXD_DEFAULTS_FILE") or usual), b""
        if not in_pod(environ) and os.path.lexists(self.path):
            data = files.read_limited(self.path, files.MIB, "the unit's settings", "run it as root")
        self._text = decode(data)
        self.values = _parse(self._text, lenient=True)
        self._for_systemd = _parse(data.decode(errors="replace").replace("\r", "\n"), lenient=False)

    def under(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """The process's own variables win."""
        own = {name: value for name, value in environ.items() if value or name not in self.values}
        return self.values | own

    def stray_lines(self, pattern: str, known: Container[str]) -> list[str]:
        """The lines that match `pattern` anywhere but in the name of a known variable they set."""
        found = []
        for number, line in content_lines(self._text.replace("\0", "")):
            name, _, value = _EXPORT.sub("", line).partition("=")
            is_set = name.strip() in self.values and name.strip() in known
            if line[0] != ";" and re.search(pattern, value if is_set else line, re.IGNORECASE):
                found.append(f"line {number}")
        return found

    def misread(self) -> list[Problem]:
        """The settings that the unit does not get as they were meant."""
        wrong = self.stray_lines(r"\bIMEXD_\w+[=:\s]", self.values) + [
            name
            for name, value in self.values.items()
            if is_setting(name) and value.strip() != self._for_systemd.get(name, "").strip()
        ]
        cause = f"systemd misreads {listed(wrong)} in {self.path}"
        return [Problem("config-differs", cause, FIX)] if wrong else []


def with_unit_defaults(environ: Mapping[str, str]) -> Mapping[str, str]:
    return Defaults(environ).under(environ)


def unapplied(environ: Mapping[str, str]) -> list[Problem]:
    """Settings of the file that the running unit lacks. Names no values, since HTTP shows it."""
    file = Defaults(environ)
    names = [
        name
        for name, value in file.values.items()
        if is_setting(name) and value.strip() != environ.get(name, "").strip()
    ]
    cause = f"imexd runs with another {listed(names)} than {file.path} now sets"
    fix = "undo it, or drain the node and run `systemctl restart imexd`, which ends its jobs"
    return file.misread() or ([Problem("config-differs", cause, fix)] if names else [])


def _parse(text: str, *, lenient: bool) -> dict[str, str]:
    """`lenient` also takes what a shell would and systemd does not: `export`, and comments."""
    values = {}
    for name, quoted, rest in _ASSIGNMENT.findall(text):
        if lenient:
            name, rest = _EXPORT.sub("", name), re.split(r"(?:^|\s)#", rest)[0]
        if re.fullmatch(r"[A-Za-z_]\w*", name := name.rstrip(), re.ASCII):
            parts = map(_unquoted, re.findall(_QUOTED, quoted, re.DOTALL))
            values[name] = "".join(parts) + _unescaped(rest.rstrip(" \t"), ".")
    return values


def _unquoted(part: str) -> str:
    return part[1:-1] if part[0] == "'" else _unescaped(part[1:-1], r'["\\`$]')


def _unescaped(text: str, escapable: str) -> str:
    return re.sub(rf"\\(?:\n|({escapable}))", r"\1", text)
