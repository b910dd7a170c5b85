"""What goes into the archive, and where each part comes from."""

import contextlib
import json
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from imexd.cli import driver
from imexd.cli.bundle.secrets import Secrets
from imexd.common import settings as imexd_settings
from imexd.common.files import MIB
from imexd.common.problem import ImexdError
from imexd.common.records import Json, field, versioned
from imexd.common.settings import Settings
from imexd.common.text import content_lines, decode, describe_exit, one_line
from imexd.holder import probe, wire
from imexd.host import defaults
from imexd.nvidia import tools
from imexd.nvidia.imex import config as imex_config
from imexd.peers.model import GIVEN
from imexd.process.spawn import Child, Command
from imexd.status.current import STATUS_FILE
from imexd.status.model import FORMAT
from imexd.version import VERSION
from imexd.watch.loop import history_path

_LONGEST_PART = 4 * MIB
_DOCTORS_SMI_TIMEOUT = 7  # well within the bundle's time, so that doctor can report a hung one

# A part yields its text bit by bit, so that what came before a hang or an error is kept.
Part = Iterator[str]


def output_of(command: Command) -> Part:
    """Whole lines only, since half a secret would not be recognised. The child dies with us."""
    child, size = Child(command), 0
    os.set_blocking(child.output, True)
    with open(child.output, "rb") as output:
        while line := output.readline(_LONGEST_PART + 1):
            if (size := size + len(line)) > _LONGEST_PART:
                raise ValueError(f"it is cut off at {_LONGEST_PART // MIB} MiB")
            yield decode(line)
    child.reaped(os.waitpid(child.pid, 0)[1])
    if child.status:
        yield f"\n[it {describe_exit(child.status)}]\n"


def _tail(path: Path) -> str:
    """A file, or the last whole lines of one that is too long."""
    with path.open("rb") as file:
        if (skipped := os.fstat(file.fileno()).st_size - _LONGEST_PART) > 0:
            file.seek(skipped)
            file.readline(_LONGEST_PART)
        return decode(file.read(_LONGEST_PART))


def _without_comments(path: Path) -> Part:
    """People note anything in comments, passwords too."""
    yield from (f"{line}\n" for _, line in content_lines(_tail(path)))


class Node:
    """Read `variables`, then `holder`, then the `other_parts`: each needs those before it."""

    def __init__(self, environ: Mapping[str, str], secrets: Secrets) -> None:
        self._environ, self._secrets = environ, secrets
        self.settings = Settings(  # used if the real settings cannot be loaded
            state_dir=Path(environ.get("IMEXD_STATE_DIR") or probe.DEFAULT_STATE_DIR),
            driver_root=Path(root) if (root := environ.get("IMEXD_DRIVER_ROOT")) else None,
        )
        self._seen: wire.Message = {"absent": "the holder did not answer"}
        self._last_status: Json | None = None

    def variables(self) -> Part:
        with contextlib.suppress(ImexdError):  # doctor reports it
            self._environ = defaults.with_unit_defaults(self._environ)
        environ = self._environ
        self._secrets.learn_environment(environ)
        for name in sorted(environ.keys() & {*imexd_settings.VARIABLES, "FEATURE_GATES"}):
            yield f"{name}={one_line(environ[name], 1000)}\n"
        load = driver.load if driver.is_driver_pod(environ) else imexd_settings.load
        self.settings = load(environ)
        overrides = "".join(f"{key}={value}\n" for key, value in self.settings.overrides.items())
        yield f"\n# Overrides of IMEX's config\n{self._secrets.config(overrides)}"

    def holder(self) -> Part:
        seen = self._seen = probe.peek(str(self.settings.state_dir), output="1")
        if "absent" in seen:
            raise ValueError(seen["absent"])
        self._last_status = versioned(seen.get("public.status", ""), FORMAT)
        cause, _ = probe.absence(seen) or ("up", "")
        shown = {key: v for key, v in seen.items() if key not in ("output", "public.status")}
        yield json.dumps({"verdict": cause, **shown}, indent=2) + "\n"

    def other_parts(self) -> dict[str, Part]:
        config = self.settings.state_dir / "imex.cfg"
        given_nodes = {"given-nodes.cfg": self._given_nodes()}
        return {
            "status.json": self._status(),
            "incidents.json": self._incidents(),
            "rack.txt": self._rack(),
            "doctor.txt": self._imexd("doctor", "--smi-timeout", str(_DOCTORS_SMI_TIMEOUT)),
            "versions.txt": self._versions(),
            "imex.cfg": self._config(config),
            "given-config.cfg": self._given_config(),
            "nodes.cfg": self._nodes(config),
            **(given_nodes if self.settings.peers == "file" else {}),
            "hosts": _without_comments(self.settings.hosts_file),
            "ctl-q.txt": self._tool(tools.CTL, "-c", str(config), "-q"),
            "ctl-N.txt": self._tool(tools.CTL, "-c", str(config), "-N"),
            "ctl-N.json": self._tool(tools.CTL, "-c", str(config), "-N", "-j"),
            "nvidia-smi-q.txt": self._tool(tools.SMI, "-q"),
            "imex.log": self._imex_log(),
            "imexd.log": self._own_log(),
        }

    def _status(self) -> Part:
        text = self._seen.get("public.status") or _tail(self.settings.state_dir / STATUS_FILE)
        yield json.dumps(json.loads(text), indent=2) + "\n"
        if absence := probe.absence(self._seen):
            raise ValueError(f"it may be out of date: {absence[0]}")

    def _incidents(self) -> Part:
        history = self._seen.get("public.status") or _tail(history_path(self.settings))
        yield json.dumps(field(json.loads(history), "incidents", []), indent=2) + "\n"

    def _rack(self) -> Part:
        # In a cluster, `imexd domain` would otherwise show every rack.
        clique, addressing = (field(self._last_status, key, "") for key in ("clique", "addressing"))
        only = ["--clique", clique] if clique and addressing != GIVEN else []
        yield from self._imexd("domain", "--since", "24h", *only)

    def _observed(self) -> imex_config.StockConfig | None:
        """Under `imexd observe`, IMEX's files are the host's own."""
        observing = field(self._last_status, "observing", False)
        return imex_config.load_stock(self.settings) if observing else None

    def _imex_log(self) -> Part:
        if stock := self._observed():
            yield _tail(stock.log_file) if stock.log_file else "# IMEX logs to its console.\n"
            return
        if "output" not in self._seen:
            raise ValueError("only a running holder has it, and gives it only to its own user")
        yield self._seen["output"]

    def _own_log(self) -> Part:
        with contextlib.suppress(FileNotFoundError):
            yield _tail(self.settings.state_dir / "imexd.log.1")
        yield _tail(self.settings.state_dir / "imexd.log")

    def _versions(self) -> Part:
        yield f"imexd {VERSION}\nPython {platform.python_version()}\n{' '.join(os.uname())}\n"
        with contextlib.suppress(OSError):
            yield _tail(Path("/proc/driver/nvidia/version"))
        yield from self._tool(tools.IMEX, "--version")

    def _tool(self, name: str, *arguments: str) -> Part:
        yield from output_of(tools.command(self.settings, name, *arguments))

    def _imexd(self, *arguments: str) -> Part:
        # Its errors may quote the kubeconfig, so learn the secrets in that first.
        for path in filter(None, self._environ.get("KUBECONFIG", "").split(os.pathsep)):
            with contextlib.suppress(OSError):
                self._secrets.learn_text(_tail(Path(path)))
        command = [sys.executable, "-P", "-m", "imexd", *arguments]
        yield from output_of(Command(command, self._environ))

    def _config(self, path: Path) -> Part:
        yield self._secrets.config(_tail(path))

    def _given_config(self) -> Part:
        if stock := self._observed():
            yield from self._config(stock.path)
        elif self.settings.config or imex_config.DEFAULT_PATH.exists():
            yield from self._config(self.settings.config or imex_config.DEFAULT_PATH)
        else:
            yield "# There is none, so imexd starts from its own defaults.\n"

    def _nodes(self, config: Path) -> Part:
        keys = imex_config.parse(_tail(config).encode(), config)
        yield from _without_comments(Path(keys["IMEX_NODE_CONFIG_FILE"]))

    def _given_nodes(self) -> Part:
        stock = self._observed()
        path = stock.nodes_file if stock else imex_config.load(self.settings).given_nodes_file
        yield from _without_comments(path or Path())
