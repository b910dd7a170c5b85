"""What goes into the archive, and where each part comes from."""

import contextlib
import functools
import json
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path

from imexd.cli import driver
from imexd.cli.bundle.gather import Gathering, Part, read_end
from imexd.cli.bundle.secrets import Secrets
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError
from imexd.common.records import field
from imexd.common.settings import Settings
from imexd.common.text import content_lines, one_line
from imexd.holder import probe, wire
from imexd.host import defaults
from imexd.nvidia import tools
from imexd.nvidia.imex import config as imex_config
from imexd.process.spawn import Command
from imexd.status.current import STATUS_FILE
from imexd.supervisor.effects.files import history_path
from imexd.version import VERSION

WITHIN = 22  # of the 30 s that are promised, the rest is for starting and packing
_LOG = "imexd.log"


class Node:
    """Each public method fills one part."""

    def __init__(self, environ: Mapping[str, str], secrets: Secrets) -> None:
        self._environ, self._secrets = environ, secrets
        # These stand in if the settings are at fault.
        self.settings = Settings(
            state_dir=Path(environ.get("IMEXD_STATE_DIR") or probe.DEFAULT_STATE_DIR),
            driver_root=Path(root) if (root := environ.get("IMEXD_DRIVER_ROOT")) else None,
        )
        self._seen: wire.Message = {"absent": "the holder did not answer"}

    def variables(self, part: Part) -> None:
        with contextlib.suppress(ImexdError):  # doctor says so
            self._environ = defaults.with_unit_defaults(self._environ)
        environ = self._environ
        self._secrets.learn_environment(environ)
        for name in sorted(environ.keys() & {*imexd_settings.VARIABLES, "FEATURE_GATES"}):
            part.say(f"{name}={one_line(environ[name], 1000)}\n")
        self.settings = (driver.load if driver.is_driver_pod(environ) else imexd_settings.load)(
            environ
        )
        overrides = "".join(f"{key}={value}\n" for key, value in self.settings.overrides.items())
        part.say(f"\n# Overrides of IMEX's config\n{self._secrets.config(overrides)}")

    def holder(self, part: Part) -> None:
        seen = self._seen = probe.peek(str(self.settings.state_dir), output="1")
        if "absent" in seen:
            raise ValueError(seen["absent"])
        shown = {key: v for key, v in seen.items() if key not in ("output", "public.status")}
        part.say(json.dumps({"verdict": probe.why_absent(seen) or "up", **shown}, indent=2) + "\n")

    def _status(self) -> object:
        path = self.settings.state_dir / STATUS_FILE
        return json.loads(self._seen.get("public.status") or read_end(path))

    def status(self, part: Part) -> None:
        part.say(json.dumps(self._status(), indent=2) + "\n")
        if absence := probe.why_absent(self._seen):
            raise ValueError(f"it may be out of date: {absence.partition('. Fix: ')[0]}")

    def incidents(self, part: Part) -> None:
        history = self._seen.get("public.status") or read_end(history_path(self.settings))
        part.say(json.dumps(field(json.loads(history), "incidents", []), indent=2) + "\n")

    def imex_log(self, part: Part) -> None:
        if "output" not in self._seen:
            raise ValueError("only a running holder has it, and gives it only to its own user")
        part.say(self._seen["output"])

    def own_log(self, part: Part) -> None:
        with contextlib.suppress(FileNotFoundError):
            part.say(read_end(self.settings.state_dir / f"{_LOG}.1"))
        part.say(read_end(self.settings.state_dir / _LOG))

    def versions(self, part: Part) -> None:
        part.say(f"imexd {VERSION}\nPython {platform.python_version()}\n{' '.join(os.uname())}\n")
        with contextlib.suppress(OSError):
            part.say(read_end(Path("/proc/driver/nvidia/version")))
        self.tool(tools.IMEX, ["--version"], part)

    def tool(self, name: str, arguments: list[str], part: Part) -> None:
        part.run(tools.command(self.settings.driver_root, name, *arguments))

    def doctor(self, part: Part) -> None:
        # With less patience than ours, so that it gets to say that nvidia-smi hangs.
        environ = {**self._environ, "IMEXD_SMI_TIMEOUT": str(WITHIN // 3)}
        part.run(Command([sys.executable, "-P", "-m", "imexd", "doctor"], environ))

    def config(self, path: Path, part: Part) -> None:
        part.say(self._secrets.config(read_end(path)))

    def given_config(self, part: Part) -> None:
        if self.settings.config or imex_config.DEFAULT_PATH.exists():
            self.config(self.settings.config or imex_config.DEFAULT_PATH, part)
        else:
            part.say("# There is none, so imexd starts from its own defaults.\n")

    def lines(self, path: Path, part: Part) -> None:
        """Without the comments, where people note anything."""
        part.say("".join(f"{line}\n" for _, line in content_lines(read_end(path))))

    def nodes(self, part: Part) -> None:
        path = self.settings.state_dir / "imex.cfg"
        self.lines(
            Path(imex_config.parse(read_end(path).encode(), path)["IMEX_NODE_CONFIG_FILE"]), part
        )

    def given_nodes(self, part: Part) -> None:
        self.lines(imex_config.load(self.settings).given_nodes_file or Path(), part)

    def kubeconfig(self, _: Part) -> None:
        """It is no part, but an error about it may quote it."""
        for path in filter(None, self._environ.get("KUBECONFIG", "").split(os.pathsep)):
            with contextlib.suppress(OSError):
                self._secrets.learn_text(read_end(Path(path)))


def gather_from(node: Node, gathering: Gathering) -> None:
    add, partial = gathering.add, functools.partial
    for name, needed_by_all in (("settings.txt", node.variables), ("holder.json", node.holder)):
        add(name, needed_by_all)
        gathering.wait(WITHIN / 5)
    settings = node.settings
    effective = settings.state_dir / "imex.cfg"
    add("status.json", node.status)
    add("incidents.json", node.incidents)
    add("doctor.txt", node.doctor)
    add("versions.txt", node.versions)
    add("imex.cfg", partial(node.config, effective))
    add("given-config.cfg", node.given_config)
    add("nodes.cfg", node.nodes)
    if settings.peers == "file":
        add("given-nodes.cfg", node.given_nodes)
    add("hosts", partial(node.lines, settings.hosts_file))
    for name, flags in (("ctl-q.txt", "-q"), ("ctl-N.txt", "-N"), ("ctl-N.json", "-N -j")):
        add(name, partial(node.tool, tools.CTL, ["-c", str(effective), *flags.split()]))
    add("nvidia-smi-q.txt", partial(node.tool, tools.SMI, ["-q"]))
    add("imex.log", node.imex_log)
    add("imexd.log", node.own_log)
    add("", node.kubeconfig)
    gathering.wait()
    del gathering.parts[""]
