"""Job scope: each job's nodes are an IMEX domain of their own, which its prolog sets up."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from imexd.policy import slurm as policy
from imexd.slurm import addresses
from imexd.slurm.controller import Allocation, Controller
from imexd.slurm.node import Node
from imexd.slurm.nodes_file import NodesFile
from imexd.status.link_check import Verdict

_LINKS_ARE_LATE = 10
_HEAD_START = 3  # for the prolog of an older job that Slurm started at the same moment
_ENDING_POLL = 5

# The verdict on this node and those named (none: every member), from links read after a time.
Look = Callable[[Sequence[str], float], Verdict]


class JobScope:
    def __init__(
        self,
        allocation: Allocation,
        nodes: Mapping[str, str],
        node: Node,
        file: NodesFile,
        slurm: Controller,
    ) -> None:
        """`nodes` has the address of each of the job's nodes."""
        self._allocation, self._node, self._file, self._slurm = allocation, node, file, slurm
        self._addresses = list(dict.fromkeys(nodes.values()))
        self._own_address = nodes.get(allocation.own)
        self._last_text: str | None = None
        # If the links do not come, another job may have IMEX on one of our other nodes.
        self._ask_slurm_at = time.monotonic() + _LINKS_ARE_LATE
        self.in_use: policy.InUse | None = None

    def begin(self) -> None:
        with self._node.locked():
            self._claim_imex()
            admitted = self._file.admitted()
        others = {job.number for job in self.in_use.jobs} if self.in_use else set()
        if admitted is not None and others - set(admitted):
            time.sleep(_HEAD_START)  # once we are admitted, that job cannot get its nodes

    def look(self, look: Look, since: float) -> Verdict:
        """The lock keeps other hooks from restarting IMEX between a pass and the record of it."""
        with self._node.locked():
            self._claim_imex()
            if (verdict := self._judge(look, since)).passed:
                self._file.admit(self._allocation.job)
            return verdict

    def _judge(self, look: Look, since: float) -> Verdict:
        if self.in_use:
            # A job that needs no links still waits for this node: a restart may be under way.
            alone = None if self._allocation.has_gpus else self._own_address
            return look([alone] if alone else self._addresses, since)
        # Asking for every member fails on a file that imexd has refused.
        verdict = look([], since)
        return look(self._addresses, since) if verdict.passed else verdict

    def _claim_imex(self) -> None:
        """Give IMEX the job's nodes, unless another job has it. Slurm is asked only if need be."""
        text, wanted = self._file.text(), "".join(f"{each}\n" for each in self._addresses)
        answer: policy.NoImex | policy.NoOtherJob | policy.InUse | None
        if answer := policy.no_imex(self._node.imex_pid(), text):
            self.in_use = None
        elif text not in (wanted, self._last_text) or time.monotonic() >= self._ask_slurm_at:
            jobs = self._slurm.jobs_on(self._allocation.nodes)
            answer = policy.may_replace_nodes(self._allocation.job, jobs, self._file.admitted())
            self.in_use = answer if isinstance(answer, policy.InUse) else None
            ending = self.in_use and not any(job.is_allocated for job in self.in_use.jobs)
            self._ask_slurm_at = time.monotonic() + _ENDING_POLL if ending else math.inf
        if isinstance(answer, policy.NoImex | policy.NoOtherJob) and text != wanted:
            if self._own_address:
                addresses.require_local(self._own_address)
            self._file.replace(text := wanted, answer)
        self._last_text = text
