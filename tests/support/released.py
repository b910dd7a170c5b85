"""The released versions, taken from the project's history, to run beside today's."""

import functools
import json
import subprocess
import sys
import tempfile

from imexd.sim.knobs import read
from imexd.sim.node import IMEXD, SimulatedNode
from tests.support.tools import ROOT, UnavailableError

COMMITS = {"0.1": "5cff239", "0.2": "d6c1c42"}
TODAY = "today"


@functools.cache
def _unpacked(commit):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "imexd"], capture_output=True)
    if archive.returncode:
        raise UnavailableError(f"this checkout lacks commit {commit}: {archive.stderr.decode()}")
    folder = tempfile.TemporaryDirectory(prefix="imexd-released-")
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive.stdout, check=True)
    return folder


def command(*arguments, release="0.1"):
    """Not through PYTHONPATH, which would reach the simulated binaries too."""
    if release == TODAY:
        return (*IMEXD, *arguments)
    program = f"import sys; sys.path.insert(0, {_unpacked(COMMITS[release]).name!r}); "
    program += "from imexd.entry import imexd; imexd()"
    return sys.executable, "-P", "-c", program, *arguments


class AnyRelease(SimulatedNode):
    """Runs the version that `release` names. Change that only while it is stopped."""

    release = TODAY

    def start(self, **variables):
        super().start(command("run", release=self.release), **variables)

    def ask(self, release, *arguments):
        """Run a command of that version beside the node's imexd."""
        arguments = command(*arguments, release=release)
        return subprocess.run(arguments, env=self.environment, capture_output=True, text=True)

    @property
    def status(self):
        if self.release != "0.1":  # which has no holder to ask
            return super().status
        return json.loads(read(f"{self.state_dir}/status.json") or "{}")

    @property
    def ready(self):
        return (self.state_dir / "ready").exists() if self.release == "0.1" else super().ready
