"""A node whose process gets a container's view: its own root, mounts, hosts file and token."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from imexd.sim.node import SimulatedNode
from tests.support.tools import ROOT, UnavailableError, tool

_SHARED_WITH_HOST = ("/usr", "/bin", "/sbin", "/lib", "/lib64", sys.prefix, sys.base_prefix, ROOT)
SCRIPTS = Path(sys.executable).parent


def require_namespaces():
    command = [tool("bwrap"), "--unshare-all", "--dev-bind", "/", "/", "true"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise UnavailableError(f"this machine allows no namespaces: {done.stderr}")


class ContainedNode(SimulatedNode):
    """Its environment is exactly `variables`, and its paths are the real ones."""

    def __init__(self, *arguments, **knobs):
        super().__init__(*arguments, **knobs)
        self.mounts = {"/etc/hosts": self.hosts_file, str(self.machine.root): self.machine.root}
        self.read_only = False
        self.own_pids = True
        self.volume("/run/imexd", self.state_dir)

    @property
    def environment(self):
        return {"PATH": f"{SCRIPTS}:{self.machine.bin}:/usr/bin:/bin", **self.variables}

    def volume(self, path, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.mounts[path] = folder

    def mount_token(self, cluster, namespace, token):
        secrets = self.folder / "secrets"
        self.volume("/var/run/secrets/kubernetes.io/serviceaccount", secrets)
        (secrets / "token").write_text(token)
        (secrets / "namespace").write_text(namespace)
        shutil.copy(cluster.ca, secrets / "ca.crt")
        self.variables["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
        self.variables["KUBERNETES_SERVICE_PORT"] = str(cluster.port)

    def _sandbox(self):
        arguments = [tool("bwrap"), "--dev", "/dev", "--proc", "/proc", "--cap-drop", "ALL"]
        for path in _SHARED_WITH_HOST:
            arguments += ["--ro-bind-try", str(path), str(path)]
        for inside, outside in self.mounts.items():
            arguments += ["--bind", str(outside), inside]
        arguments += ["--unshare-pid", "--as-pid-1"] * self.own_pids
        return [*arguments, *["--remount-ro", "/"] * self.read_only, "--die-with-parent"]

    def start(self, command=("imexd", "run"), **variables):
        self.variables |= variables
        with self.log_file.open("ab") as log, (self.folder / "info").open("w") as info:
            self.process = subprocess.Popen(
                [*self._sandbox(), "--info-fd", str(info.fileno()), *command],
                env=self.environment,
                stdout=log,
                stderr=log,
                pass_fds=[info.fileno()],
            )

    def main_pid(self):
        return json.loads((self.folder / "info").read_text())["child-pid"]

    def send(self, number):
        if self.process and self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError, ValueError):
                os.kill(self.main_pid(), number)

    def execute(self, *command):
        arguments = [*self._sandbox(), *command]
        return subprocess.run(arguments, env=self.environment, capture_output=True, text=True)
