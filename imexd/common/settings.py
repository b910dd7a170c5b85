"""Every setting, declared once: its type, default and help give the variable and the flag."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from imexd.common.problem import Problem, SettingError
from imexd.holder.wire import DEFAULT_STATE_DIR

USUAL_SLOTS, MAX_SLOTS = 18, 1024
MAX_CHANNELS = 2048  # the driver's default
OVERRIDE_PREFIX = "IMEXD_SET_"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LABEL_VALUE = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) ?(ms|s|m|h|d)?", text.lower(), re.ASCII)
    if not match:
        raise ValueError("seconds, or a number with a unit such as 500ms, 30s or 5m")
    return float(match[1]) * _UNITS[match[2] or "s"]


def positive_duration(text: str) -> float:
    if not (seconds := duration(text)):
        raise ValueError("a duration above zero")
    return seconds


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("true or false")
    return text.lower() in ("true", "1", "yes", "on")


def _node_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,4}", text) or not 1 <= int(text) <= MAX_SLOTS:
        raise ValueError(f"a whole number from 1 to {MAX_SLOTS}")
    return int(text)


def _channels(text: str) -> tuple[int, ...]:
    numbers = [part.strip() for part in text.split(",") if part.strip()]
    if not all(re.fullmatch("[0-9]{1,4}", n) and int(n) < MAX_CHANNELS for n in numbers):
        raise ValueError(f"channel numbers below {MAX_CHANNELS} with commas between, such as 0,1")
    return tuple(sorted(set(map(int, numbers))))


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def _matching(pattern: str, wanted: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(wanted)
        return text

    return parse


def _path(text: str) -> Path:
    if not text.isprintable() or not Path(text).name:
        raise ValueError("the path of a file or folder")
    return Path(text).absolute()


def _address(text: str) -> str:
    import ipaddress

    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise ValueError("one IPv4 or IPv6 address") from None


def _endpoint(text: str) -> tuple[str, int] | None:
    if text.lower() == "off":
        return None
    match = re.fullmatch(r"\[?([\w.:-]*)\]?:(\d{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("host:port, such as 127.0.0.1:9410, [::1]:9410 or :9410; or off")
    return match[1], int(match[2])


_label_value = _matching(f"({_LABEL_VALUE})?", "up to 63 letters, digits, '-', '_' and '.'")
_label_key = _matching(f"([a-z0-9.-]{{1,253}}/)?{_LABEL_VALUE}", "a Kubernetes label key")
_object_name = _matching(r"[A-Za-z0-9][-\w.]{0,252}", "a Kubernetes name")


def _setting(default: Any, parse: Callable[[str], Any], about: str, variable: str = "") -> Any:
    return field(default=default, metadata={"parse": parse, "about": about, "variable": variable})


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    node_name: str = _setting("", _object_name, "this node", "NODE_NAME")
    pod_name: str = _setting("", _object_name, "this pod", "POD_NAME")
    pod_namespace: str = _setting("", _object_name, "its namespace", "POD_NAMESPACE")
    pod_uid: str = _setting("", _object_name, "its UID", "POD_UID")
    pod_ip: str = _setting("", _address, "its address", "POD_IP")
    domain: str = _setting("", _label_value, "the compute domain", "COMPUTE_DOMAIN_UUID")
    domain_name: str = _setting("", _object_name, "its ComputeDomain", "COMPUTE_DOMAIN_NAME")
    domain_namespace: str = _setting(
        "default", _object_name, "that object's namespace", "COMPUTE_DOMAIN_NAMESPACE"
    )
    slots: int = _setting(
        USUAL_SLOTS, _node_count, "slots in a clique", "MAX_NODES_PER_IMEX_DOMAIN"
    )
    clique: str | None = _setting(None, _label_value, "stands in for nvidia-smi", "CLIQUE_ID")

    domain_label: str = _setting(
        "resource.nvidia.com/computeDomain", _label_key, "the pod label that names the domain"
    )
    state_dir: Path = _setting(Path(DEFAULT_STATE_DIR), _path, "where imexd keeps its state")
    holder: Path | None = _setting(None, _path, "the socket of a holder that runs by itself")
    history_file: Path | None = _setting(None, _path, "where incidents and counters are kept")
    config: Path | None = _setting(None, _path, "the IMEX config to start from")
    nodes_file: Path | None = _setting(None, _path, "the nodes file")
    hosts_file: Path = _setting(Path("/etc/hosts"), _path, "where slot names get addresses")
    null_marker: Path = _setting(
        Path("/etc/nvidia-imex-null"), _path, "a file that exists while there is no fabric"
    )
    termination_log: Path = _setting(
        Path("/dev/termination-log"), _path, "gets a fatal message, if it exists"
    )
    peers: str = _setting("file", _one_of("pods", "clique", "file"), "pods, clique or file")
    addressing: str = _setting("auto", _one_of("auto", "names", "ips"), "auto, names or ips")
    slot_names: str = _setting(
        "auto",
        _one_of("auto", "plain", "hashed", "unpadded"),
        "with clique peers: auto, plain, hashed or unpadded",
    )
    expect_nodes: int = _setting(1, _node_count, "members to wait for before the first start")
    expect_fabric: bool = _setting(False, boolean, "treat no fabric as an error")
    ready_when: str = _setting("local", _one_of("local", "peers"), "local or peers")
    restart: str = _setting(
        "at-once",
        _one_of("at-once", "when-idle"),
        "when a changed nodes file is applied: at-once, or when-idle to wait for jobs",
    )
    driver_root: Path | None = _setting(
        None, lambda text: Path(text).absolute(), "where NVIDIA's binaries and libraries are"
    )
    channels: tuple[int, ...] = _setting((), _channels, "IMEX channel nodes to create, such as 0,1")
    label_node: bool = _setting(False, boolean, "label the Node while a job can run on it")
    fabric_interval: float = _setting(60, positive_duration, "time between nvidia-smi calls")
    smi_timeout: float = _setting(60, positive_duration, "how long nvidia-smi may take")
    ctl_timeout: float = _setting(3, positive_duration, "silence after which the node is not ready")
    hang_timeout: float = _setting(30, duration, "silence after which IMEX is replaced; 0: never")
    stop_timeout: float = _setting(5, duration, "time from SIGTERM to SIGKILL")
    recovery_timeout: float = _setting(1200, duration, "wait for lost importers; 0: for ever")
    http: tuple[str, int] | None = _setting(None, _endpoint, "host:port for probes and metrics")
    log_level: str = _setting(
        "info", _one_of("debug", "info", "warning", "error"), "debug, info, warning or error"
    )
    log_format: str = _setting("auto", _one_of("auto", "json", "console"), "json or console")

    overrides: Mapping[str, str] = field(default_factory=dict)
    # What the release and the feature gates of NVIDIA's driver decide, for clique peers.
    rows_in_domain: bool = False  # in the ComputeDomain's status, not in a ComputeDomainClique
    may_patch_pod: bool = True

    @property
    def pod_identity(self) -> str:
        return self.pod_uid or self.pod_name


# Variable name -> the field of Settings that it fills.
VARIABLES = {
    spec.metadata["variable"] or f"IMEXD_{spec.name.upper()}": spec
    for spec in fields(Settings)
    if spec.metadata
}


def is_setting(name: str) -> bool:
    return name in VARIABLES or name == "IMEX_CONFIG_OVERRIDES" or name.startswith(OVERRIDE_PREFIX)


def load(environ: Mapping[str, str]) -> Settings:
    values: dict[str, Any] = {"peers": "pods" if environ.get("KUBERNETES_SERVICE_HOST") else "file"}
    for variable, spec in VARIABLES.items():
        text = environ.get(variable, "").strip()
        # Templates leave variables empty to mean unset. Only an empty clique says something.
        if text or (variable == "CLIQUE_ID" and variable in environ):
            try:
                values[spec.name] = spec.metadata["parse"](text)
            except ValueError as wanted:
                raise SettingError(f"{variable} is {text!r}", f"set it to {wanted}") from None
    settings = Settings(**values, overrides=_overrides(environ))
    if settings.peers != "file" and settings.expect_nodes > settings.slots:
        raise SettingError(
            f"IMEXD_EXPECT_NODES is {settings.expect_nodes}, but there are {settings.slots} slots",
            "lower it, or raise MAX_NODES_PER_IMEX_DOMAIN",
        )
    if settings.peers == "clique" and settings.addressing == "ips":
        raise SettingError(
            "IMEXD_ADDRESSING is ips, but under NVIDIA's driver its feature gates decide that",
            "unset it",
        )
    return settings


def require_pod_identity(settings: Settings) -> None:
    needed = ["POD_NAME", "POD_NAMESPACE"] + ["POD_IP"] * (settings.peers == "clique")
    needed += ["NODE_NAME", "COMPUTE_DOMAIN_NAME"] * settings.rows_in_domain
    if missing := [name for name in needed if not getattr(settings, VARIABLES[name].name)]:
        raise SettingError(
            f"IMEXD_PEERS={settings.peers} needs {' and '.join(missing)}",
            "set them from the downward API, or use IMEXD_PEERS=file",
        )


def misspelt(environ: Mapping[str, str]) -> list[Problem]:
    """Only near misses count: a Service named imexd gives pods IMEXD_ variables of its own."""
    problems = []
    for name in environ:
        if name.startswith("IMEXD_") and not is_setting(name):
            import difflib

            if close := difflib.get_close_matches(name, VARIABLES, 1, 0.85):
                problems.append(Problem("bad-setting", f"{name} is ignored", f"use {close[0]}"))
    return problems


def pairs(variable: str, text: str) -> dict[str, str]:
    """Read the `A=1,B=2,` lists that NVIDIA's driver passes."""
    found = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, equals, value = item.partition("=")
        if not equals:
            raise SettingError(f"{variable} has {item!r}", "write each item as KEY=value")
        found[key.strip()] = value.strip()
    return found


def _overrides(environ: Mapping[str, str]) -> dict[str, str]:
    given = pairs("IMEX_CONFIG_OVERRIDES", environ.get("IMEX_CONFIG_OVERRIDES", ""))
    for variable, value in environ.items():
        if variable.startswith(OVERRIDE_PREFIX):
            given[variable.removeprefix(OVERRIDE_PREFIX)] = value.strip()
    for key, value in given.items():
        if not re.fullmatch(r"\w+", key, re.ASCII) or not value.isprintable():
            raise SettingError(
                f"the override of IMEX config key {key!r} is not a single KEY=value line",
                "use letters, digits and _ in the key, and no line break in the value",
            )
    return {key.upper(): value for key, value in given.items()}
