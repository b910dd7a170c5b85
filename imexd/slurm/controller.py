"""What the hooks ask of Slurm and tell it, through its own commands."""

import contextlib
import functools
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
from imexd.peers.model import clean_address, is_loopback
from imexd.policy.slurm import Job

# A hook gets no PATH. The last three are AWS's and NVIDIA Base Command Manager's.
_FOLDERS = (
    *("/usr/local/bin", "/usr/bin", "/opt/slurm/bin"),
    *("/cm/local/apps/slurm/current/bin", "/cm/shared/apps/slurm/current/bin"),
)
_COMMAND_TIMEOUT, _RETRY = 30, 1
# Only fields that no user writes, so that none can have a space or a line break.
_FIELDS = "JobID:24,JobArrayID:48,State:24,StartTime:24,BatchFlag:8,Requeue:8,RestartCnt:8"
_JOB = re.compile(r"(\d+) +(\S+) +(\w+) +(\S+) +(\d+) +(\d+) +(\d+)", re.ASCII)


class Allocation(NamedTuple):
    """What slurmd tells a hook."""

    job: str
    leader: str  # of a heterogeneous job, which is stopped only as a whole
    nodes: str  # as gpu[1-4]
    own: str
    has_gpus: bool


def _unreadable(command: str, detail: str) -> ImexdError:
    cause = f"cannot read the output of `{command}`: {one_line(detail, 120)}"
    return ImexdError("slurm-failed", cause, "set PATH in /etc/default/imexd to Slurm's own tools")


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

    @functools.cached_property
    def config(self) -> dict[str, str]:
        text = self._ask("scontrol", "show", "config")
        if "SwitchType" not in (config := dict(re.findall(r"(?m)^(\w+) *= *(.*)", text))):
            raise _unreadable("scontrol show config", "it has no SwitchType")
        return config

    def hosts(self, node_list: str) -> dict[str, str]:
        """Each node's address, or else its NodeAddr, in the order of the list."""
        names = self._ask("scontrol", "show", "hostnames", node_list).split()  # asks nobody
        given = self._addresses(node_list)
        if not given.keys() >= set(names):
            records = self._ask("scontrol", "show", "node", node_list)  # fetches all nodes
            pattern = r"(?ms)^NodeName=(\S+)(?:(?!^NodeName=).)*? NodeAddr=(\S+)"
            given = dict(re.findall(pattern, records))
        if not names or not given.keys() >= set(names):
            raise _unreadable("scontrol show node", f"it lacks a NodeAddr for some of {node_list}")
        return {name: given[name] for name in names}

    def _addresses(self, node_list: str) -> dict[str, str]:
        """From Slurm 23.11, the controller can give the addresses of just these nodes."""
        with contextlib.suppress(ImexdError):
            answer = self._run("scontrol", "getaddrs", node_list)
            rows = re.findall(r"(?m)^(\S+): \[?([\w.:]+)\]?:\d+$", answer)
            return {name: at for name, at in rows if clean_address(at) and not is_loopback(at)}
        return {}

    def jobs_on(self, node_list: str) -> list[Job]:
        """Costly: squeue fetches all of the cluster's nodes and jobs, and filters them itself."""
        return self._jobs(f"--nodelist={node_list}")

    def job(self, number: str) -> Job | None:
        jobs = self._jobs(f"--jobs={number}", "--states=all")
        return next((job for job in jobs if job.number == number), None)

    def order(self, *command: str) -> None:
        """Tried once, and errors are ignored. The caller must check that it took effect."""
        with contextlib.suppress(ImexdError):
            self._run(*command)

    def _jobs(self, *which: str) -> list[Job]:
        table = self._ask("squeue", "--all", "--noheader", f"--Format={_FIELDS}", *which)
        jobs = []
        for line in filter(None, map(str.strip, table.splitlines())):
            if not (row := _JOB.fullmatch(line)):  # it may be a job, so it must not be skipped
                raise _unreadable("squeue", repr(line))
            number, name, state, at, batch, requeue, restarts = row.groups()
            started, requeueable = int(at) if at.isdecimal() else 0, "0" not in (batch, requeue)
            jobs.append(Job(number, name, state, started, requeueable, int(restarts)))
        return jobs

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
