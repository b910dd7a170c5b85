"""A simulated machine: a folder that serves as IMEXD_DRIVER_ROOT."""

import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from imexd import files
from imexd.nvidia import tools
from imexd.sim.knobs import DEFAULTS, read

_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); from imexd.sim.launcher import launch; "
    "launch(sys.argv[2], sys.argv[3], sys.argv[4:])"
)


class Entry(NamedTuple):
    at: float  # time.monotonic()
    event: str
    detail: str


class Machine:
    def __init__(self, root: Path, **knobs: object) -> None:
        self.root = root.absolute()
        self.bin = self.root / "usr/bin"
        self.install()
        self.set(**knobs)

    def install(self) -> None:
        packages = Path(__file__).parents[2]
        for name in (tools.SMI, tools.IMEX, tools.CTL):
            words = [sys.executable, "-IS", "-c", _PROGRAM, str(packages), str(self.root), name]
            # A SIGUSR1 that comes before the daemon answers is lost.
            script = f'#!/bin/sh\ntrap "" USR1\nexec {shlex.join(words)} "$@"\n'
            files.replace(self.bin / name, script, "the simulator")
            os.chmod(self.bin / name, 0o755)

    def set(self, **knobs: object) -> None:
        """An empty value restores the default."""
        for key, value in knobs.items():
            if (name := key.replace("_", "-")) not in DEFAULTS:
                raise KeyError(f"no knob is called {name}; there are {', '.join(DEFAULTS)}")
            files.replace(self.root / "knobs" / name, str(value), "the simulator")

    def replay(self, capture: bytes) -> None:
        (self.root / "smi-output").write_bytes(capture)

    def journal(self, event: str) -> list[Entry]:
        lines = [line.split(" ", 2) for line in read(f"{self.root}/journal").split("\n")[:-1]]
        return [Entry(float(at), name, detail) for at, name, detail in lines if name == event]
