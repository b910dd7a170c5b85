"""The hooks. Slurm drains a node whose Prolog fails, so only a node's own fault may fail it."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

from imexd.common.problem import ImexdError, Problem
from imexd.common.text import listed, one_line
from imexd.policy import slurm as policy
from imexd.policy.slurm import InUse, Job
from imexd.slurm import addresses
from imexd.slurm.controller import Allocation, Controller
from imexd.slurm.job_scope import JobScope
from imexd.slurm.node import Node
from imexd.slurm.nodes_file import NodesFile
from imexd.status import waiting
from imexd.status.link_check import NOT_A_MEMBER, Verdict

_NOT_OUR_FAULT = (
    # A healthy node is not ready for these reasons while a peer is broken.
    *("imex-recovering", "imex-waiting", "too-few-links", "too-few-nodes"),
    # These take two nodes, and neither can know that it is the broken one.
    *("peer-", "links-unknown", "clique-split", "setting-differs"),
    "nodes-changed",  # a restart is under way
)
# In job scope, these are faults of the job's list of nodes. "unreadable" is from imexd 0.2.
_BAD_LIST = "bad-nodes-file", "no-nodes-file", "unreadable"
_ASK_SLURM_EVERY = 10
_BLIP = 15  # a node that was ready this recently is not drained; imexd may only be reloading
_TIME_TO_STOP_JOB = 30
# slurmd starts the job when the Prolog ends, unless it has heard from slurmctld by then.
_TIME_FOR_SLURMD_TO_HEAR = 2
_USUAL_MAX_REQUEUE = 5


def _say(line: str) -> None:
    print(f"imexd: {line}", file=sys.stderr)


def _left_alone(in_use: InUse) -> str:
    jobs = listed([job.name for job in in_use.jobs])
    return f"IMEX is left alone for {f'job {jobs}' if jobs else 'whatever uses the GPUs'}"


def _strangers(verdict: Verdict) -> set[str]:
    return {name for name, why in verdict.missing.items() if why.code == NOT_A_MEMBER}


def _file_for_jobs(scope: str, node: Node, slurm: Controller) -> NodesFile | None:
    """The nodes file in job scope. None in rack scope, where the hooks only read."""
    if scope == "rack" or not (file := node.nodes_file()):
        return None
    return None if scope == "auto" and "nvidia_imex" in slurm.config["SwitchType"] else file


class Prolog:
    def __init__(self, allocation: Allocation, node: Node, slurm: Controller, scope: str) -> None:
        self._allocation, self._node, self._slurm, self._scope = allocation, node, slurm, scope
        self._look = partial(
            waiting.look, waiting.local(node.settings.state_dir), deadline=slurm.deadline
        )
        self._job_scope: JobScope | None = None

    def run(self) -> None:
        """Raises ImexdError if this node must be drained."""
        if self._scope != "rack" and self._node.only_observes():
            return _say("imexd only observes this node's IMEX; nothing to do")
        if not self._node.has_fabric(self._slurm.deadline):
            return _say("this node has no multi-node NVLink fabric; nothing to do")
        file = _file_for_jobs(self._scope, self._node, self._slurm)
        hosts = self._slurm.hosts(self._allocation.nodes)
        try:
            nodes = addresses.of_nodes(hosts, self._allocation.own, self._slurm.deadline)
        except ImexdError as error:
            return self._stop_job(str(error))
        if file:
            self._job_scope = JobScope(self._allocation, nodes, self._node, file, self._slurm)
            self._job_scope.begin()
            verdict = self._wait(partial(self._job_scope.look, self._look))
        else:
            verdict = self._wait(partial(self._look_in_rack, nodes))
        if problem := self._own_fault(verdict):
            raise ImexdError(problem.code, problem.cause, problem.fix)
        others = self._job_scope and self._job_scope.in_use
        notes = [_left_alone(others)] if others else []
        for line in (*notes, *(f"warning: {note}" for note in verdict.notes())):
            _say(line)
        names = {address: name for name, address in nodes.items()}
        missing = {names.get(address, address): why for address, why in verdict.missing.items()}
        faults = verdict._replace(missing=missing).faults()
        return None if verdict.passed else self._stop_job("; ".join(notes + faults))

    def _look_in_rack(self, nodes: Mapping[str, str], since: float) -> Verdict:
        """A job may span racks. Its nodes that are not in this rack's file are left out."""
        verdict = self._look(list(nodes.values()), since)
        if len(nodes) > 1 and nodes.get(self._allocation.own) in _strangers(verdict):
            # IMEX is on another network than Slurm. Try the names, and then the whole rack.
            verdict = self._look(list(nodes), since)
            if _strangers(verdict) >= nodes.keys() - {self._allocation.own}:
                return self._look([], since)
        elsewhere = _strangers(verdict)
        return verdict._replace(
            missing={name: why for name, why in verdict.missing.items() if name not in elsewhere}
        )

    def _own_fault(self, verdict: Verdict) -> Problem | None:
        problem, scope = verdict.problem, self._job_scope
        if not problem or problem.nodes[1:] or problem.code.startswith(_NOT_OUR_FAULT):
            return None
        if problem.code == "restart-waiting":
            # IMEXD_RESTART=when-idle sees the GPUs in use. If Slurm has no job for that, some
            # stray process would stop every job that is sent here.
            return problem if scope and not scope.in_use else None
        return None if scope and problem.code in _BAD_LIST else problem

    def _wait(self, look: Callable[[float], Verdict]) -> Verdict:
        asked_at, ready_at, while_ready = time.monotonic(), -math.inf, Verdict()
        for verdict in waiting.verdicts(look, asked_at, self._slurm.deadline):
            if verdict.passed or self._own_fault(verdict):
                continue
            if not verdict.problem:
                ready_at, while_ready = time.monotonic(), verdict
            if self._allocation.job and time.monotonic() >= asked_at + _ASK_SLURM_EVERY:
                asked_at = time.monotonic()
                with contextlib.suppress(ImexdError):
                    if not self._allocated_job():  # a cancelled job keeps its nodes until we end
                        break
        is_blip = verdict.problem and time.monotonic() < ready_at + _BLIP
        return while_ready if is_blip else verdict

    def _allocated_job(self) -> Job | None:
        job = self._slurm.job(self._allocation.job)
        return job if job and job.is_allocated else None

    def _stop_job(self, why: str) -> None:
        """Do to the job what Slurm does after a failed Prolog, and leave the node in service."""
        allocation, slurm = self._allocation, self._slurm
        why = one_line(f"on {allocation.own or 'this node'}: {why}", 900)
        _say(f"job {allocation.job} must not start: {why}")
        slurm.deadline = time.monotonic() + _TIME_TO_STOP_JOB
        while allocation.job and time.monotonic() < slurm.deadline:
            if not (job := self._allocated_job()):
                return time.sleep(_TIME_FOR_SLURMD_TO_HEAR)
            name = allocation.leader or job.name
            slurm.order("scontrol", "update", f"JobId={name}", f"AdminComment=imexd {why}")
            slurm.order(*self._way_to_stop(job), name)
            time.sleep(0.5)
        cause = "the job can be stopped only by failing the prolog"
        raise ImexdError("slurm-failed", cause, "let slurmd's user run scontrol and scancel")

    def _way_to_stop(self, job: Job) -> tuple[str, ...]:
        if not job.requeueable:
            return ("scancel",)
        config = self._slurm.config
        retries = "nohold_on_prolog_fail" in config.get("SchedulerParameters", "").lower()
        # Slurm does not count `scontrol requeue` towards its own limit.
        limit = config.get("MaxBatchRequeue", "")
        retries &= job.restarts < (int(limit) if limit.isdecimal() else _USUAL_MAX_REQUEUE)
        return "scontrol", "requeue" if retries else "requeuehold"


def epilog(allocation: Allocation, node: Node, slurm: Controller, scope: str) -> None:
    """In job scope, stop IMEX once the node has no other job."""
    if node.only_observes() or not (file := _file_for_jobs(scope, node, slurm)):
        return
    with node.locked():
        if policy.no_imex(node.imex_pid(), file.text()):
            return
        jobs = slurm.jobs_on(allocation.own or allocation.nodes)
        answer = policy.may_stop_imex(allocation.job, jobs, node.may_have_unlisted_job())
        if isinstance(answer, InUse):
            _say(_left_alone(answer))
        else:
            node.stop_imex(file, answer)
