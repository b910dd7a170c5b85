"""What the hooks ask of Slurm and tell it, through its own commands."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from imexd.common.problem import ImexdError
from imexd.common.text import decode, one_line

# A hook gets no PATH. The last two are AWS's and NVIDIA Base Command Manager's.
_FOLDERS = "/usr/local/bin", "/usr/bin", "/opt/slurm/bin", "/cm/shared/apps/slurm/current/bin"
_COMMAND_TIMEOUT, _RETRY = 30, 1
# Only fields that no user writes, so that none can have a space or a line break.
_FIELDS = "JobID:24,JobArrayID:48,State:24,StartTime:24,BatchFlag:4,Requeue:4"
_JOB = re.compile(r"^(\d+) +(\S+) +(\w+) +(\S+) +(\d+) +(\d+)", re.MULTILINE)


class Job(NamedTuple):
    number: str
    name: str  # as 7_3. One task of an array has the array's number, which stands for them all
    state: str
    started: int
    requeueable: bool

    @property
    def is_going(self) -> bool:
        return self.state in ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING")


class Controller:
    def __init__(self, environ: Mapping[str, str], deadline: float) -> None:
        """Until `deadline`, a question that fails is asked again."""
        self.deadline = deadline
        folders = environ.get("PATH", "").split(":")
        if conf := environ.get("SLURM_CONF"):  # PREFIX/etc/slurm.conf
            folders.append(str(Path(conf).parent.parent / "bin"))
        self._path = ":".join(filter(os.path.isabs, [*folders, *_FOLDERS]))
        kept = {
            name: v for name, v in environ.items() if not name.startswith(("SQUEUE", "SCANCEL"))
        }
        self._environ = kept | {"SLURM_TIME_FORMAT": "%s"}

    def setting(self, name: str) -> str:
        found = re.search(rf"(?m)^{name} *= *(.*)", self._ask("scontrol", "show", "config"))
        return found[1] if found else ""

    def hosts(self, node_list: str) -> dict[str, str]:
        """Each node's NodeAddr, which may be a name, in the order of the list."""
        names = self._ask("scontrol", "show", "hostnames", node_list).split()
        records = self._ask("scontrol", "show", "node", node_list)
        given = dict(
            re.findall(r"(?ms)^NodeName=(\S+)(?:(?!^NodeName=).)*? NodeAddr=(\S+)", records)
        )
        return {name: given.get(name, name) for name in names}

    def jobs_on(self, node_list: str) -> list[Job]:
        return self._jobs(f"--nodelist={node_list}")

    def job(self, number: str) -> Job | None:
        jobs = self._jobs(f"--jobs={number}", "--states=all")
        return next((job for job in jobs if job.number == number), None)

    def order(self, *command: str) -> None:
        """Tried once. Whoever needs it done looks at the result."""
        with contextlib.suppress(ImexdError):
            self._run(*command)

    def _jobs(self, *which: str) -> list[Job]:
        table = self._ask("squeue", "--all", "--noheader", f"--Format={_FIELDS}", *which)
        return [
            Job(number, name, state, int(at) if at.isdecimal() else 0, "0" not in (batch, requeue))
            for number, name, state, at, batch, requeue in _JOB.findall(table)
        ]

    def _ask(self, *command: str) -> str:
        while True:
            try:
                return self._run(*command)
            except ImexdError as error:
                if error.problem.code != "slurm-failed" or time.monotonic() >= self.deadline:
                    raise
            time.sleep(_RETRY)

    def _run(self, program: str, *arguments: str) -> str:
        if not (path := shutil.which(program, path=self._path)):
            cause = f"{program} is in none of {self._path}"
            raise ImexdError("missing-binary", cause, "set PATH in /etc/default/imexd")
        try:
            done = subprocess.run(
                [path, *arguments],
                env=self._environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMMAND_TIMEOUT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            said = str(error)
        else:
            if done.returncode == 0:
                return decode(done.stdout)
            said = decode(done.stderr + done.stdout)
        cause = f"`{program} {one_line(' '.join(arguments), 120)}` failed: {one_line(said)}"
        raise ImexdError("slurm-failed", cause, "check that this node can reach slurmctld")
