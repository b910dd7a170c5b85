"""A real `imexd run` on a simulated machine, with all its files in one folder."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from imexd.common.records import Json
from imexd.holder import probe
from imexd.sim.knobs import read, read_hosts
from imexd.sim.machine import Machine
from imexd.status.current import read_status

T = TypeVar("T")

IMEXD = (sys.executable, "-P", "-m", "imexd")
_INHERITED = ("PATH", "LANG", "LC_ALL", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")


def wait_for(condition: Callable[[], T], within: float, poll: float = 0.05) -> T:
    """The first true value of `condition`, or its last when the time is up."""
    deadline = time.monotonic() + within
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(poll)
    return value


class SimulatedNode:
    def __init__(self, folder: Path, name: str, address: str, **knobs: object) -> None:
        self.name, self.folder, self.address = name, folder, address
        self.machine = Machine(folder / "machine", **{"channels": 0, **knobs})
        self.state_dir, self.config = folder / "state", folder / "config.cfg"
        self.nodes_file, self.hosts_file = folder / "nodes_config.cfg", folder / "hosts"
        self.log_file = folder / "log"
        self.variables: dict[str, str] = {}
        self.process: subprocess.Popen[bytes] | None = None
        self.config.write_text(f"DAEMONIZE=1\nSTATS_FILE_NAME={folder}/stats.log\n")
        self.hosts_file.write_text("127.0.0.1\tlocalhost\n")

    @property
    def environment(self) -> dict[str, str]:
        # Nothing else is inherited, so no real cluster or setting can leak in.
        return {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "NODE_NAME": self.name,
            "POD_IP": self.address,
            "IMEXD_DRIVER_ROOT": str(self.machine.root),
            "IMEXD_STATE_DIR": str(self.state_dir),
            "IMEXD_CONFIG": str(self.config),
            "IMEXD_NODES_FILE": str(self.nodes_file),
            "IMEXD_HOSTS_FILE": str(self.hosts_file),
            "IMEXD_NULL_MARKER": str(self.folder / "null"),
            "IMEXD_TERMINATION_LOG": str(self.folder / "termination-log"),
            **self.variables,
        }

    def start(self, command: Sequence[str] = (*IMEXD, "run"), **variables: str) -> None:
        self.variables |= variables
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                command, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def send(self, number: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(number)

    def stop(self, number: signal.Signals = signal.SIGTERM) -> int | None:
        self.send(number)
        self.send(signal.SIGCONT)
        if self.process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self.process.wait(20)
            self.process.kill()
            return self.process.wait()
        return None

    def signal_daemon(self, number: signal.Signals) -> None:
        os.kill(self.status["daemon"]["pid"], number)

    def signal_supervisor(self, number: signal.Signals) -> None:
        os.kill(self.status["supervisor"]["pid"], number)

    def command(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        """Run imexd as `kubectl exec` would."""
        environment: Mapping[str, str] = self.environment | variables
        return subprocess.run([*IMEXD, *arguments], env=environment, capture_output=True, text=True)

    @property
    def status(self) -> Json:
        running = self.process and self.process.poll() is None
        return dict(read_status(self.state_dir) or {}) if running else {}

    @property
    def ready(self) -> bool:
        return probe.ask("readiness", str(self.state_dir))[0]

    @property
    def starts(self) -> int:
        return len(self.machine.journal("start"))

    @property
    def links(self) -> dict[str, str]:
        return {peer["node"]: peer["link"] for peer in self.status.get("peers", [])}

    @property
    def lines(self) -> list[tuple[str, str]]:
        """Each line of the nodes file, with the address behind it."""
        hosts = read_hosts(str(self.hosts_file))
        return [(line, hosts.get(line, line)) for line in read(str(self.nodes_file)).split()]
