"""Every reason there is to end a running IMEX. Each needs proof: it kills the node's jobs."""

from collections.abc import Iterator
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.imex.ctl import WAITING_FOR_RECOVERY
from imexd.peers.model import GIVEN, Rival, Roster
from imexd.status.model import Cause
from imexd.supervisor.policy.state import Run, State, same_place

# A burst of changes to the nodes file gets one restart: after this much quiet, or at the latest.
SETTLE, LONGEST_SETTLE = 2, 20
NODES_CHANGED = Problem("nodes-changed", "the nodes file has changed, so IMEX must restart")
_TIME_TO_WRITE_ITS_LOG, _HANG_GRACE = 0.5, 1


class Stop(NamedTuple):
    at: float  # from when it holds
    cause: Cause
    reason: Problem

    def timing(self, settings: Settings) -> tuple[float, float]:
        """The time until SIGTERM, and from then to SIGKILL."""
        if self.cause is Cause.HANG:
            return _TIME_TO_WRITE_ITS_LOG, min(_HANG_GRACE, settings.stop_timeout)
        return 0, settings.stop_timeout


def _is_taken(own: Roster, rival: Rival | None) -> bool:
    return bool(rival and rival.answered and (rival.since, rival.node) < (own.since, own.me.node))


def reasons_to_stop(state: State, run: Run, settings: Settings, now: float) -> Iterator[Stop]:
    own, roster = run.roster, state.roster
    if state.fabric.clique != own.clique:  # it changes only once a move has been confirmed
        why = f"the GPUs have moved from clique {own.clique} to {state.fabric.clique}"
        yield Stop(now, Cause.CLIQUE, Problem("clique-changed", why))
    # A new address that comes with a new given file is that file's change, and waits for it.
    elif (
        not roster
        or state.view.outvoted
        or _is_taken(own, state.view.rival)
        or (
            not same_place(own, roster)
            and (roster.addressing != GIVEN or roster.nodes == own.nodes)
        )
    ):
        why = f"this node no longer has slot {own.me.slot} at {own.me.address}"
        yield Stop(now, Cause.SLOT, Problem("slot-lost", why))
    elif run.outdated_since is not None and not state.view.stale:
        at = min(state.nodes_changed_at + SETTLE, run.outdated_since + LONGEST_SETTLE)
        if state.view.listed_at is not None:
            at = max(at, state.view.listed_at + (120 if settings.peers == "clique" else 30))
        yield Stop(at, Cause.NODES, NODES_CHANGED)

    # Not a timer: only the end of a query, after a silence that we saw whole, is proof.
    if (
        settings.hang_timeout
        and run.silent_since is not None
        and run.silent_since >= state.watching_since
        and run.silent_until - run.silent_since >= settings.hang_timeout
    ):
        hung = Problem(
            "imex-hung",
            f"nvidia-imex did not answer for {settings.hang_timeout:g} s",
            "read its last lines in the log, and look for Xid errors in dmesg",
        )
        yield Stop(now, Cause.HANG, hung)

    recovering = run.answer and run.answer.state == WAITING_FOR_RECOVERY and not run.skips_recovery
    if settings.recovery_timeout and recovering:
        skipped = Problem(
            "recovery-skipped",
            f"nvidia-imex waited {settings.recovery_timeout:g} s for nodes that had imported its "
            "memory; starting it once without that wait",
            "restart any job on this clique that ran before the crash",
        )
        since = max(run.state_since, state.watching_since)
        yield Stop(since + settings.recovery_timeout, Cause.RECOVERY, skipped)
