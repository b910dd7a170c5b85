"""The released version, taken from the project's history, to run beside today's."""

import functools
import json
import subprocess
import sys
import tempfile

from imexd.sim.knobs import read
from imexd.sim.node import SimulatedNode
from tests.support.tools import ROOT, UnavailableError

COMMIT = "5cff239"


@functools.cache
def _unpacked():
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, "imexd"], capture_output=True)
    if archive.returncode:
        raise UnavailableError(f"this checkout lacks commit {COMMIT}: {archive.stderr.decode()}")
    folder = tempfile.TemporaryDirectory(prefix="imexd-released-")
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive.stdout, check=True)
    return folder


def command(*arguments):
    """Not through PYTHONPATH, which would reach the simulated binaries too."""
    program = f"import sys; sys.path.insert(0, {_unpacked().name!r}); "
    return (
        sys.executable,
        "-P",
        "-c",
        f"{program}from imexd.entry import imexd; imexd()",
        *arguments,
    )


class EitherNode(SimulatedNode):
    """Runs the released version while `released` is set. Change that only while it is stopped."""

    released = False

    def start(self, *given, **variables):
        super().start(*([command("run")] if self.released else given), **variables)

    @property
    def status(self):
        if not self.released:
            return super().status
        return json.loads(read(f"{self.state_dir}/status.json") or "{}")

    @property
    def ready(self):
        return (self.state_dir / "ready").exists() if self.released else super().ready
