"""The IMEX config: the user's file, their overrides, and what supervision needs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from imexd.common import files
from imexd.common.problem import ImexdError, Problem, SettingError
from imexd.common.settings import Settings
from imexd.common.text import content_lines, decode, one_line
from imexd.nvidia import tools

LIMIT = files.MIB
DEFAULT_PATH = Path("/etc/nvidia-imex/config.cfg")
_STOCK_NODES, _STOCK_LOG = "/etc/nvidia-imex/nodes_config.cfg", "/var/log/nvidia-imex.log"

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
SOCKET = "IMEX_CMD_UNIX_DOMAIN_PATH"
_TARGET = "IMEX_SECURITY_TARGET_OVERRIDE"
_TLS_KEYS = [
    f"IMEX_{side}_{part}" for side in ("SERVER", "CLIENT") for part in ("KEY", "CERT", "CERT_AUTH")
]
# The DRA driver's config is a Go template. Its two fields fill keys that imexd sets anyway.
_TEMPLATE_FIELD = re.compile(
    r"\{\{-? *\.(IMEXCmdBindInterfaceIP|IMEXDaemonNodesConfigPath) *-?\}\}"
)


@dataclass(frozen=True)
class Config:
    values: Mapping[str, str]
    path: Path  # of the effective config
    nodes_file: Path  # what IMEX reads
    given_nodes_file: Path | None  # what the user writes, with IMEXD_PEERS=file
    # In NVIDIA's daemon pod: copies of the config and the nodes file, where its users look for
    # them. Two pods of a node can share that folder, so IMEX and ctl never read the copies.
    shared_copies: tuple[Path, Path] | None = None
    warnings: tuple[Problem, ...] = ()
    # Bind the command port to all interfaces: on a host, DCGM and others ask it at 127.0.0.1.
    answers_everywhere: bool = False

    @property
    def server_port(self) -> int:
        return int(self.values["SERVER_PORT"])

    @property
    def command_port(self) -> int:
        return int(self.values["IMEX_CMD_PORT"])

    def endpoints(self, address: str) -> list[tuple[str, int]]:
        """Where a daemon on a node with this address listens."""
        for_peers = self.values.get("BIND_INTERFACE_IP") or address
        return [(for_peers, self.server_port), (self._command_address(address), self.command_port)]

    def _command_address(self, address: str) -> str:
        # Nodes on loopback addresses are simulated ones that share a machine, and so its ports.
        if not self.answers_everywhere or address.startswith("127.") or address == "::1":
            return address
        return "::" if ":" in address else "0.0.0.0"  # the stock value, empty, fails without IPv6

    @property
    def command_socket(self) -> str:
        return self.values.get(SOCKET, "")

    def tls_files(self) -> list[str]:
        return sorted({_tls_file(self.values, key) for key in _TLS_KEYS} - {""})

    def render(self, address: str, **changes: str) -> str:
        bind = self._command_address(address)
        values = {**self.values, "IMEX_CMD_BIND_INTERFACE_IP": bind, **changes}
        lines = [f"{key}={value}\n" for key, value in values.items()]
        return "# Written by imexd before each start. Edits are lost.\n" + "".join(lines)

    def render_shared(self, address: str) -> str:
        nodes_file = self.shared_copies[1] if self.shared_copies else self.nodes_file
        return self.render(address, IMEX_NODE_CONFIG_FILE=str(nodes_file))


class StockConfig(NamedTuple):
    """The config of an IMEX that something else runs, with paths as this process sees them."""

    values: Mapping[str, str]
    path: Path
    nodes_file: Path
    log_file: Path | None  # None if IMEX logs to its console
    server_port: int
    command_port: int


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


def check_overrides(overrides: Mapping[str, str], *, under_driver: bool = False) -> None:
    """Refuse overrides that break supervision.

    Under the DRA driver, those that NVIDIA's daemon accepts only get a warning, from `load`.
    """
    if under_driver:
        overrides = {
            k: v for k, v in overrides.items() if k in _DERIVED or (v and k not in _FORCED)
        }
    for key, value in overrides.items():
        needed, reason = _FORCED.get(key, (value, ""))
        if key in _DERIVED or value != needed:
            cause = f"the override {key}={value} is refused: {_DERIVED.get(key, reason)}"
            raise SettingError(cause, "remove it from IMEXD_SET_* and IMEX_CONFIG_OVERRIDES")
    if cause := _bad_port(overrides):
        raise SettingError(f"the override {cause}", "give a number from 1 to 65535")


def load_stock(settings: Settings) -> StockConfig:
    """Read it unchanged. Its paths are the host's, so they are looked for in the driver root."""
    root = settings.driver_root or Path("/")

    def locate(name: str | Path) -> Path:
        inside = root / str(name).lstrip("/")
        return inside if os.path.isdir(inside.parent) else Path(name).absolute()

    path = settings.config or locate(DEFAULT_PATH)
    values = _with_defaults(_read(path), path)
    nodes_file = settings.nodes_file or locate(values.get("IMEX_NODE_CONFIG_FILE") or _STOCK_NODES)
    log_file = locate(name) if (name := values.get("LOG_FILE_NAME", _STOCK_LOG)) else None
    ports = int(values["SERVER_PORT"]), int(values["IMEX_CMD_PORT"])
    return StockConfig(values, path, nodes_file, log_file, *ports)


def load(settings: Settings) -> Config:
    """The config that imexd starts IMEX with."""
    source = settings.config or DEFAULT_PATH
    given = _read(source) if settings.config or os.path.lexists(source) else {}
    values = _with_defaults(given | dict(settings.overrides), source)
    _fit_to_machine(values, settings)
    in_pod = bool(settings.pod_name or os.environ.get("KUBERNETES_SERVICE_HOST"))
    stock_bind = given.get("IMEX_CMD_BIND_INTERFACE_IP", "") in ("", "0.0.0.0", "::")

    named = given.get("IMEX_NODE_CONFIG_FILE") or DEFAULT_PATH.with_name("nodes_config.cfg")
    nodes_file = settings.nodes_file or Path(named).absolute()
    given_nodes_file = nodes_file if settings.peers == "file" else None
    path, private_nodes = settings.state_dir / "imex.cfg", settings.state_dir / "nodes_in_use.cfg"
    nodes_file = private_nodes if given_nodes_file else nodes_file
    shared_copies = None
    if source.suffix == ".tmpl":  # NVIDIA's driver, whose users run ctl with the file beside it
        shared_copies, nodes_file = (source.with_suffix(""), nodes_file), private_nodes
    values |= {key: value for key, (value, _) in _FORCED.items()}
    values["IMEX_NODE_CONFIG_FILE"] = str(nodes_file)
    if path == source:
        cause = f"IMEXD_CONFIG is {source}, where imexd writes the effective config"
        raise SettingError(cause, "keep your own config under another name")
    return Config(
        values,
        path,
        nodes_file,
        given_nodes_file,
        shared_copies,
        warnings=_not_applied(settings.overrides),
        answers_everywhere=settings.peers == "file" and stock_bind and not in_pod,
    )


def _read(path: Path) -> dict[str, str]:
    fix = "make it readable, or point IMEXD_CONFIG at it"
    return parse(files.read_limited(path, LIMIT, "IMEX config", fix), path)


def _with_defaults(given: Mapping[str, str], path: Path) -> dict[str, str]:
    values = _BUILT_IN | dict(given)
    for key in ("SERVER_PORT", "IMEX_CMD_PORT"):
        values[key] = values[key] or _BUILT_IN[key]
    if cause := _bad_port(values):
        raise ImexdError("bad-config", f"IMEX config {path}: {cause}", "correct the port")
    return values


def _fit_to_machine(values: dict[str, str], settings: Settings) -> None:
    stats = values["STATS_FILE_NAME"]
    if stats and (os.path.isdir(stats) or not files.writable(Path(stats))):
        values["STATS_FILE_NAME"] = ""  # a read-only root: they go to the console
    if values.get(SOCKET) and settings.driver_root:
        values[SOCKET] = _in_root_in_use(Path(values[SOCKET]), settings.driver_root)
    if values.get(_TARGET) == "auto":
        from imexd.nvidia.imex import certificate

        own = _tls_file(values, "IMEX_SERVER_CERT")
        values[_TARGET] = certificate.name_in(Path(own)) if own else ""


def _tls_file(values: Mapping[str, str], key: str) -> str:
    if values.get("IMEX_ENABLE_AUTH_ENCRYPTION") != "1":
        return ""
    named, source = values.get(key, ""), values.get("IMEX_AUTH_SOURCE", "")
    return {"FILE": named, "ENV_PATH": os.environ.get(named, "")}.get(source, "")


def _not_applied(overrides: Mapping[str, str]) -> tuple[Problem, ...]:
    return tuple(
        Problem(
            "override-ignored",
            f"the override {key}={overrides[key]} is not applied: {reason}",
            "remove it from the driver's IMEX config overrides",
        )
        for key, (needed, reason) in _FORCED.items()
        if overrides.get(key, needed) != needed
    )


def _in_root_in_use(path: Path, driver_root: Path) -> str:
    """NVIDIA's plugin looks for the socket in the root that has the driver."""
    root = tools.root_in_use(driver_root)
    if driver_root.name and path.is_relative_to(driver_root) and not path.is_relative_to(root):
        return str(root / path.relative_to(driver_root))
    return str(path)


def _bad_port(values: Mapping[str, str]) -> str:
    ports = {key: values[key] for key in ("SERVER_PORT", "IMEX_CMD_PORT") if key in values}
    for key, port in ports.items():
        if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
            return f"{key}={port} is not a port"
    if len(set(map(int, ports.values()))) < len(ports):
        return "SERVER_PORT and IMEX_CMD_PORT are the same"
    return ""
