"""The IMEX config: the user's file, their overrides, and what supervision needs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from imexd import files
from imexd.problem import ImexdError, SettingError
from imexd.settings import Settings
from imexd.text import content_lines, decode, one_line

LIMIT = files.MIB
DEFAULT_PATH = Path("/etc/nvidia-imex/config.cfg")

_BUILT_IN = {
    "LOG_LEVEL": "4",
    "STATS_FILE_NAME": "/var/log/nvidia-imex-stats.log",
    "SERVER_PORT": "50000",
    "IMEX_CMD_PORT": "50005",
    "IMEX_WAIT_FOR_QUORUM": "RECOVERY",
}
# Key -> the value that supervision needs, and why.
_FORCED = {
    "DAEMONIZE": ("0", "a daemon that forks away cannot be watched"),
    "LOG_FILE_NAME": ("", "imexd reads the daemon's errors from its console"),
    "LOG_USE_SYSLOG": ("0", "imexd reads the daemon's errors from its console"),
    "IMEX_CMD_ENABLED": ("1", "readiness comes from the command service"),
}
_DERIVED = {
    "IMEX_NODE_CONFIG_FILE": "imexd writes that file; name it with IMEXD_NODES_FILE",
    "IMEX_CMD_BIND_INTERFACE_IP": "peers read this node's state at the node's own address",
}
_TLS_KEYS = [
    f"IMEX_{side}_{part}" for side in ("SERVER", "CLIENT") for part in ("KEY", "CERT", "CERT_AUTH")
]
# The two fields of the current driver's template. Both stand in keys that are derived anyway.
_TEMPLATE_FIELD = re.compile(
    r"\{\{-? *\.(IMEXCmdBindInterfaceIP|IMEXDaemonNodesConfigPath) *-?\}\}"
)


@dataclass(frozen=True)
class Config:
    values: Mapping[str, str]
    path: Path  # of the effective config
    nodes_file: Path  # what IMEX reads
    given_nodes_file: Path | None  # what the user writes, with IMEXD_PEERS=file
    # In NVIDIA's pod, where its users look for the config and the nodes file. Two pods of a node
    # can share that folder, so IMEX and ctl never read from it.
    shared_copies: tuple[Path, Path] | None = None

    @property
    def server_port(self) -> int:
        return int(self.values["SERVER_PORT"])

    @property
    def command_port(self) -> int:
        return int(self.values["IMEX_CMD_PORT"])

    def endpoints(self, address: str) -> list[tuple[str, int]]:
        """Where a daemon on a node with this address listens."""
        for_peers = self.values.get("BIND_INTERFACE_IP") or address
        return [(for_peers, self.server_port), (address, self.command_port)]

    def tls_files(self) -> list[str]:
        if self.values.get("IMEX_ENABLE_AUTH_ENCRYPTION") != "1":
            return []
        named = [self.values.get(key, "") for key in _TLS_KEYS]
        paths = {"FILE": named, "ENV_PATH": [os.environ.get(name, "") for name in named]}
        return sorted(set(filter(None, paths.get(self.values.get("IMEX_AUTH_SOURCE", ""), []))))

    def render(self, address: str, **changes: str) -> str:
        values = {**self.values, "IMEX_CMD_BIND_INTERFACE_IP": address, **changes}
        lines = [f"{key}={value}\n" for key, value in values.items()]
        return "# Written by imexd before each start. Edits are lost.\n" + "".join(lines)


def parse(data: bytes, path: Path) -> dict[str, str]:
    values = {}
    for number, line in content_lines(_TEMPLATE_FIELD.sub("", decode(data))):
        key, equals, value = (part.strip() for part in line.partition("="))
        plain = value.replace("\t", " ").isprintable() and not re.search("\ufffd|{{", value)
        if not equals or not re.fullmatch(r"\w+", key, re.ASCII) or not plain:
            raise ImexdError(
                "bad-config",
                f"IMEX config {path}: line {number}, {one_line(line, 80)!r}, is not KEY=value",
                "correct that line, or start it with #",
            )
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        values[key.upper()] = value[1:-1] if quoted else value
    return values


def check_overrides(overrides: Mapping[str, str]) -> None:
    for key, value in overrides.items():
        needed, reason = _FORCED.get(key, (value, ""))
        if key in _DERIVED or value != needed:
            cause = f"the override {key}={value} is refused: {_DERIVED.get(key, reason)}"
            raise SettingError(cause, "remove it from IMEXD_SET_* and IMEX_CONFIG_OVERRIDES")
    if cause := _bad_port(overrides):
        raise SettingError(f"the override {cause}", "give a number from 1 to 65535")


def load(settings: Settings) -> Config:
    source = settings.config or DEFAULT_PATH
    given: dict[str, str] = {}
    if settings.config or os.path.lexists(source):
        fix = "mount it readable, or point IMEXD_CONFIG at it"
        given = parse(files.read_limited(source, LIMIT, "IMEX config", fix), source)
    values = _BUILT_IN | given | dict(settings.overrides)
    for key in ("SERVER_PORT", "IMEX_CMD_PORT"):
        values[key] = values[key] or _BUILT_IN[key]
    if cause := _bad_port(values):
        raise ImexdError("bad-config", f"IMEX config {source}: {cause}", "correct the port")
    if values["STATS_FILE_NAME"] and not files.writable(Path(values["STATS_FILE_NAME"])):
        values["STATS_FILE_NAME"] = ""  # a read-only root: they go to the console

    named = given.get("IMEX_NODE_CONFIG_FILE") or DEFAULT_PATH.with_name("nodes_config.cfg")
    nodes_file = settings.nodes_file or Path(named).absolute()
    given_nodes_file = nodes_file if settings.peers == "file" else None
    if given_nodes_file:
        nodes_file = settings.state_dir / "nodes_in_use.cfg"
    values |= {key: value for key, (value, _) in _FORCED.items()}
    values["IMEX_NODE_CONFIG_FILE"] = str(nodes_file)
    # NVIDIA's driver keeps a template, and its users run ctl with the file beside it.
    path = source.with_suffix("") if source.suffix == ".tmpl" else settings.state_dir / "imex.cfg"
    if path == source:
        cause = f"IMEXD_CONFIG is {source}, where imexd writes the effective config"
        raise SettingError(cause, "keep your own config under another name")
    return Config(values, path, nodes_file, given_nodes_file)


def _bad_port(values: Mapping[str, str]) -> str:
    ports = {key: values[key] for key in ("SERVER_PORT", "IMEX_CMD_PORT") if key in values}
    for key, port in ports.items():
        if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
            return f"{key}={port} is not a port"
    if len(set(map(int, ports.values()))) < len(ports):
        return "SERVER_PORT and IMEX_CMD_PORT are the same"
    return ""
