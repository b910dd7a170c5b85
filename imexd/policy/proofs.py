"""Every reason for which the supervisor stops a running IMEX, which kills the node's jobs.

A stop needs a `Proof`. Each is built from something that was seen, by one function in `_RULES`.
A reading that is missing, failed or too old builds none.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, dataclass_transform

from imexd.common.problem import Problem
from imexd.nvidia.imex.ctl import WAITING_FOR_RECOVERY
from imexd.peers.model import GIVEN, Rival
from imexd.policy.seen import fresh
from imexd.policy.state import LEEWAY, Run, State
from imexd.status.model import Cause

# A burst of changes to the nodes file gets one restart: after this much quiet, or at the latest.
SETTLE, LONGEST_SETTLE = 2, 20
# After a broken watch the members are listed again, perhaps from a restored backup of etcd. This
# is how long the other nodes need to put their entries right, by IMEXD_PEERS.
DISTRUST_AFTER_RELIST = {"pods": 30, "clique": 120}
_JOBS_MAX_AGE = 30  # nvidia-smi can take 24 s


@dataclass_transform(frozen_default=True)
class Proof(ABC):
    """Each subclass is a frozen dataclass of the facts that justify the stop."""

    cause: ClassVar[Cause]

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, repr=False)

    @property
    @abstractmethod
    def reason(self) -> Problem: ...


class Stop(NamedTuple):
    proof: Proof
    at: float  # from when it is due


class CliqueMoved(Proof):
    """Every reading for a whole interval has shown the GPUs in another clique."""

    cause = Cause.CLIQUE
    old: str
    new: str

    @property
    def reason(self) -> Problem:
        why = f"the GPUs have moved from clique {self.old} to {self.new}"
        return Problem("clique-changed", why)


def _clique_moved(state: State, run: Run) -> Stop | None:
    move = state.fabric.confirmed_move
    if move and move.clique != run.roster.clique:
        return Stop(CliqueMoved(run.roster.clique, move.clique), state.now)
    return None


class SlotTaken(Proof):
    """Another node runs in our slot, has done so for longer, and has shown that it is alive."""

    cause = Cause.SLOT
    slot: int
    rival: Rival

    @property
    def reason(self) -> Problem:
        return Problem("slot-lost", f"node {self.rival.node} has run slot {self.slot} for longer")


def _slot_taken(state: State, run: Run) -> Stop | None:
    own, rival = run.roster, state.view.rival
    if rival and rival.outranks(own):
        return Stop(SlotTaken(own.me.slot, rival), state.now)
    return None


class Outvoted(Proof):
    """Nodes that start together can set out with different slot counts or addressing."""

    cause = Cause.SLOT
    objection: Problem

    @property
    def reason(self) -> Problem:
        return Problem("slot-lost", self.objection.cause, self.objection.fix)


def _outvoted(state: State, run: Run) -> Stop | None:
    never_served = not run.was_ready and not run.answers.trouble  # with a broken ctl, it may have
    if state.view.outvoted and never_served:
        return Stop(Outvoted(state.view.outvoted), state.now)
    return None


class AddressChanged(Proof):
    """IMEX listens on an address that this node no longer has."""

    cause = Cause.SLOT
    old: str
    new: str

    @property
    def reason(self) -> Problem:
        return Problem("slot-lost", f"this node's address was {self.old}, and is now {self.new}")


def _address_changed(state: State, run: Run) -> Stop | None:
    own, wanted = run.roster, state.roster
    if not wanted or wanted.me.address == own.me.address:
        return None
    if wanted.addressing == GIVEN and wanted.nodes != own.nodes:
        return None  # the operator has written another file, which is the next rule's case
    return Stop(AddressChanged(own.me.address, wanted.me.address), state.now)


class NodesChanged(Proof):
    """IMEX reads its nodes file only at its start, and the clique now needs another."""

    cause = Cause.NODES
    nodes: tuple[str, ...]

    @property
    def reason(self) -> Problem:
        return Problem("nodes-changed", "the nodes file has changed, so IMEX must restart")


def _nodes_changed(state: State, run: Run) -> Stop | None:
    view, wanted = state.view, state.roster
    if not wanted or wanted.nodes == run.roster.nodes or run.outdated_since is None or view.stale:
        return None
    at = min(state.nodes_changed_at + SETTLE, run.outdated_since + LONGEST_SETTLE)
    if view.listed_at is not None:
        at = max(at, view.listed_at + DISTRUST_AFTER_RELIST[state.settings.peers])
    return Stop(NodesChanged(wanted.nodes), at)


class Hung(Proof):
    """IMEX does not answer, although ctl works and IMEX is not short of CPU."""

    cause = Cause.HANG
    silent_for: float

    @property
    def reason(self) -> Problem:
        fix = "read its last lines in the log, and look for Xid errors in dmesg"
        return Problem("imex-hung", f"nvidia-imex did not answer for {self.silent_for:g} s", fix)


def _hung(state: State, run: Run) -> Stop | None:
    """Not a timer: queries must have ended unanswered, and a check must just have blamed IMEX."""
    silence, timeout = run.answers.silence, state.settings.hang_timeout
    if not timeout or not silence or silence.until - silence.since < timeout:
        return None
    if state.now - silence.blamed_at > state.settings.ctl_timeout + LEEWAY:
        return None
    return Stop(Hung(timeout), state.now)


class RecoveryTimedOut(Proof):
    """After a crash, IMEX waits for the nodes that had its memory, and they may never return."""

    cause = Cause.RECOVERY
    waited: float

    @property
    def reason(self) -> Problem:
        return Problem(
            "recovery-skipped",
            f"nvidia-imex waited {self.waited:g} s for nodes that had imported its memory; "
            "starting it once without that wait",
            "restart any job on this clique that ran before the crash",
        )


def _recovery_timed_out(state: State, run: Run) -> Stop | None:
    timeout = state.settings.recovery_timeout
    if timeout and state.imex_state == WAITING_FOR_RECOVERY and not run.skips_recovery:
        return Stop(RecoveryTimedOut(timeout), run.answers.state_since + timeout)
    return None


_RULES = (
    _clique_moved,
    _slot_taken,
    _outvoted,
    _address_changed,
    _hung,
    _recovery_timed_out,
    _nodes_changed,
)


def next_stop(state: State, run: Run) -> Stop | None:
    """The first in `_RULES` that is due, or else the one that will be due soonest."""
    stops = [stop for rule in _RULES if (stop := rule(state, run))]
    return min(stops, key=lambda stop: max(stop.at, state.now), default=None)


def waits_for_job(state: State, run: Run, stop: Stop) -> bool:
    """With IMEXD_RESTART=when-idle, a new nodes file also needs proof that the GPUs are idle.

    In every other case the jobs have lost their links already, and waiting would save none.
    """
    if not isinstance(stop.proof, NodesChanged) or state.settings.restart != "when-idle":
        return False
    # An earlier reading would miss a job that was let in before the node said that it must restart.
    recent = run.jobs if run.jobs and run.jobs.at >= stop.at else None
    return fresh(recent, state.now, _JOBS_MAX_AGE) is not False
