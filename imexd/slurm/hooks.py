"""The hooks. A Prolog that fails drains its node, so only a node's own fault may fail it."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from imexd.common import files
from imexd.common.problem import ImexdError, Problem
from imexd.common.text import listed, one_line
from imexd.slurm import addresses
from imexd.slurm.controller import Controller, Job
from imexd.slurm.node import Node
from imexd.status import gate, waiting
from imexd.status.gate import Verdict

# A healthy node is not ready for these reasons while a peer is broken.
_CAUSED_BY_PEERS = "imex-recovering", "imex-waiting", "too-few-links", "too-few-nodes"
# And for these while the job's list of nodes is, or there is none.
_CAUSED_BY_THE_LIST = "bad-nodes-file", "unreadable"
_LOOK_AT_JOB_EVERY = 10
_BLIP = 15  # a node that was ready this recently is not drained; imexd may only be reloading
_TIME_TO_STOP_JOB = 30
# slurmd starts the job when the Prolog ends, unless it has heard from slurmctld by then.
_TIME_FOR_SLURMD_TO_HEAR = 2


class Allocation(NamedTuple):
    """What slurmd tells a hook."""

    job: str
    leader: str  # of a heterogeneous job, which is stopped only as a whole
    nodes: str  # as gpu[1-4]
    own: str
    has_gpus: bool


def _say(line: str) -> None:
    print(f"imexd: {line}", file=sys.stderr)


def _is_rack_wide(scope: str, node: Node, slurm: Controller) -> bool:
    if scope == "auto" and "nvidia_imex" in slurm.setting("SwitchType"):
        return True
    return scope == "rack" or not node.nodes_file()


def older_than(number: str, jobs: list[Job]) -> list[Job]:
    """Of two jobs that start together, one must get IMEX, and the same one on every node."""
    place = {job.number: (job.started, int(job.number)) for job in jobs}
    others = [job for job in jobs if job.is_going and job.number != number]
    return [job for job in others if number not in place or place[job.number] < place[number]]


class Prolog:
    def __init__(self, allocation: Allocation, node: Node, slurm: Controller, scope: str) -> None:
        self._allocation, self._node, self._slurm, self._scope = allocation, node, slurm, scope
        self._ask = waiting.local(node.settings.state_dir)
        self._not_our_fault: tuple[str, ...] = _CAUSED_BY_PEERS

    def run(self) -> None:
        """Raises ImexdError if this node must be drained."""
        if not self._node.has_fabric(self._slurm.deadline):
            return _say("this node has no multi-node NVLink fabric; nothing to do")
        hosts = self._slurm.hosts(self._allocation.nodes)
        rack_wide = _is_rack_wide(self._scope, self._node, self._slurm)
        try:
            nodes = addresses.of_nodes(hosts, self._allocation.own)
        except ImexdError as error:
            return self._stop_job(str(error))
        notes = []
        if rack_wide:
            look = partial(self._look_in_rack, nodes)
        else:
            self._not_our_fault += _CAUSED_BY_THE_LIST
            if not (older := self._take_imex(nodes)):
                look = partial(self._look_at_own_domain, nodes)
            else:
                notes.append(f"IMEX is left alone for job {listed([job.name for job in older])}")
                _say(notes[0])
                if len(nodes) == 1 or not self._allocation.has_gpus:
                    return None
                look = partial(waiting.look, self._ask, list(nodes.values()))
        verdict = self._wait(look)
        if problem := self._own_fault(verdict):
            raise ImexdError(problem.code, problem.cause, problem.fix)
        names = {address: name for name, address in nodes.items()}
        missing = {names.get(address, address): why for address, why in verdict.missing.items()}
        faults = verdict._replace(missing=missing).faults()
        return None if verdict.passed else self._stop_job("; ".join(notes + faults))

    def _take_imex(self, nodes: Mapping[str, str]) -> list[Job]:
        """Give IMEX these nodes, unless there are older jobs on them. Returns those."""
        allocation, path = self._allocation, self._node.nodes_file()
        assert path
        with self._node.locked():
            if older := older_than(allocation.job, self._slurm.jobs_on(allocation.nodes)):
                return older
            if own := nodes.get(allocation.own):
                addresses.require_local(own)
            lines = "".join(f"{address}\n" for address in dict.fromkeys(nodes.values()))
            files.replace(path, lines, "IMEXD_NODES_FILE")
        return []

    def _look_at_own_domain(self, nodes: Mapping[str, str], since: float) -> Verdict:
        """Every member, which fails on a refused file; and the job's nodes must be among them."""
        verdict = waiting.look(self._ask, [], since)
        return waiting.look(self._ask, list(nodes.values()), since) if verdict.passed else verdict

    def _look_in_rack(self, nodes: Mapping[str, str], since: float) -> Verdict:
        """A job may span racks, and has no NVLink between them."""
        verdict = waiting.look(self._ask, list(nodes.values()), since)
        elsewhere = {at for at, why in verdict.missing.items() if why.code == gate.NOT_A_MEMBER}
        if len(nodes) > 1 and nodes.get(self._allocation.own) in elsewhere:
            # IMEX is on another network than Slurm, so try the names. Failing that, all count.
            verdict = waiting.look(self._ask, list(nodes), since)
            elsewhere = {n for n, why in verdict.missing.items() if why.code == gate.NOT_A_MEMBER}
            if elsewhere >= nodes.keys() - {self._allocation.own}:
                return waiting.look(self._ask, [], since)
        missing = {name: why for name, why in verdict.missing.items() if name not in elsewhere}
        return verdict._replace(missing=missing)

    def _own_fault(self, verdict: Verdict) -> Problem | None:
        problem = verdict.problem
        return problem if problem and problem.code not in self._not_our_fault else None

    def _wait(self, look: Callable[[float], Verdict]) -> Verdict:
        asked_at, well_at, while_well = time.monotonic(), -math.inf, Verdict()
        for verdict in waiting.verdicts(look, asked_at, self._slurm.deadline):
            if verdict.passed or self._own_fault(verdict):
                continue
            if not verdict.problem:
                well_at, while_well = time.monotonic(), verdict
            if self._allocation.job and time.monotonic() >= asked_at + _LOOK_AT_JOB_EVERY:
                asked_at = time.monotonic()
                with contextlib.suppress(ImexdError):
                    if not self._going_job():  # its nodes are not free until we have ended
                        break
        is_blip = verdict.problem and time.monotonic() < well_at + _BLIP
        return while_well if is_blip else verdict

    def _going_job(self) -> Job | None:
        job = self._slurm.job(self._allocation.job)
        return job if job and job.is_going else None

    def _stop_job(self, why: str) -> None:
        """Do to the job what Slurm does after a failed Prolog, and leave the node in service."""
        allocation, slurm = self._allocation, self._slurm
        why = one_line(f"on {allocation.own or 'this node'}: {why}", 900)
        _say(f"job {allocation.job} must not start: {why}")
        slurm.deadline = time.monotonic() + _TIME_TO_STOP_JOB
        while allocation.job and time.monotonic() < slurm.deadline:
            if not (job := self._going_job()):
                return time.sleep(_TIME_FOR_SLURMD_TO_HEAR)
            name = allocation.leader or job.name
            slurm.order("scontrol", "update", f"JobId={name}", f"AdminComment=imexd {why}")
            if not job.requeueable:
                slurm.order("scancel", name)
            elif "nohold_on_prolog_fail" in slurm.setting("SchedulerParameters").lower():
                slurm.order("scontrol", "requeue", name)
            else:
                slurm.order("scontrol", "requeuehold", name)
            time.sleep(0.5)
        cause = "the job can be stopped only by failing the prolog"
        raise ImexdError("slurm-failed", cause, "let slurmd's user run scontrol and scancel")


def epilog(allocation: Allocation, node: Node, slurm: Controller, scope: str) -> None:
    """Stop the IMEX of a job's domain, once the node has no other job."""
    if not (path := node.nodes_file()) or _is_rack_wide(scope, node, slurm):
        return
    with node.locked():
        # One that is completing may still be saving its state.
        jobs = slurm.jobs_on(allocation.own or allocation.nodes)
        if others := [job.name for job in jobs if job.number != allocation.job]:
            _say(f"IMEX is left alone for job {listed(others)}")
        else:
            node.stop_imex(path)
