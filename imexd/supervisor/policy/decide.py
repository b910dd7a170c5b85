"""From what is known to what to do. A pure function: every policy of imexd is in this file."""

import math
from enum import Enum, auto
from typing import NamedTuple

from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex import version
from imexd.nvidia.imex.ctl import QUERY_TIMEOUT, READY, WAITING_FOR_RECOVERY, Outcome
from imexd.peers.model import GIVEN, Roster
from imexd.problem import Problem
from imexd.settings import Settings
from imexd.status.model import Cause, Phase
from imexd.supervisor.policy.state import Node, Run

GIVE_UP_AFTER = 300
# IMEX drops a SIGUSR1 that comes within 5 s of the last. The rest covers its delivery.
SIGNAL_WINDOW = 5.05
# A burst of changes to the nodes file gets one restart: after this much quiet, or at the latest.
SETTLE, LONGEST_SETTLE = 2, 20
HANG_GRACE = 1
ABANDON_AFTER = 0.5  # from SIGKILL, when shutting down


class Action(Enum):
    START = auto()
    SIGNAL = auto()
    STOP = auto()
    KILL = auto()
    EXIT = auto()
    GIVE_UP = auto()


class Decision(NamedTuple):
    phase: Phase
    reason: Problem
    action: Action | None = None
    cause: Cause | None = None  # of a STOP
    wake_at: float = math.inf  # when to decide again, if nothing happens
    # The answer of `compute-domain-daemon check`, which is a liveness probe too.
    check: bool = False

    @property
    def ready(self) -> bool:
        return self.phase in (Phase.READY, Phase.NO_FABRIC)


_SHUTDOWN = Problem("shutdown", "imexd was told to stop")


def decide(node: Node, settings: Settings, now: float) -> Decision:
    run = node.run
    if not run:
        return _without_daemon(node, settings, now)
    if run.stop_reason:
        return _while_stopping(node, run, run.stop_reason, now)
    stop_at, cause, why = min(_reasons_to_stop(node, run, settings, now), key=lambda x: x[0])
    if stop_at <= now:
        return Decision(Phase.STOPPING, why, Action.STOP, cause)
    decision = _condition(node, run, settings)._replace(wake_at=stop_at)
    if run.signal_wanted and run.state and version.takes_signal(node.version):
        signal_at = run.signalled_at + SIGNAL_WINDOW
        if signal_at <= now:
            return decision._replace(action=Action.SIGNAL)
        return decision._replace(wake_at=min(stop_at, signal_at))
    return decision


def grace(cause: Cause, settings: Settings) -> float:
    """The time from SIGTERM to SIGKILL."""
    return min(HANG_GRACE, settings.stop_timeout) if cause is Cause.HANG else settings.stop_timeout


def _without_daemon(node: Node, settings: Settings, now: float) -> Decision:
    if node.shutting_down:
        return Decision(Phase.STOPPING, _SHUTDOWN, Action.EXIT)
    reading, roster = node.fabric.reading, node.roster
    if not node.fabric.clique:
        if reading.verdict is Verdict.NO_FABRIC:
            return Decision(Phase.NO_FABRIC, reading.finding, check=True)
        return Decision(Phase.WAITING_FOR_FABRIC, reading.finding)
    if not roster:
        return Decision(Phase.WAITING_FOR_PEERS, node.view.wait)
    if not node.has_started and len(roster.members) < settings.expect_nodes:
        cause = f"{len(roster.members)} of the {settings.expect_nodes} expected nodes have joined"
        fix = "run `imexd domain` to see the others, or lower IMEXD_EXPECT_NODES"
        return Decision(Phase.WAITING_FOR_PEERS, Problem("too-few-nodes", cause, fix))
    if node.failure and node.failing_since is not None:
        give_up_at = node.failing_since + GIVE_UP_AFTER
        if give_up_at <= now:
            cause = f"IMEX has not stayed up for {GIVE_UP_AFTER:g} s: {node.failure.cause}"
            fatal = Problem(node.failure.code, cause, node.failure.fix)
            return Decision(Phase.BACKOFF, fatal, Action.GIVE_UP)
        if now < node.retry_at:
            return Decision(Phase.BACKOFF, node.failure, wake_at=min(node.retry_at, give_up_at))
    return Decision(Phase.STARTING, _starting(node), Action.START)


def _starting(node: Node) -> Problem:
    if node.failure and node.failures:
        return Problem(
            node.failure.code, f"restarting after: {node.failure.cause}", node.failure.fix
        )
    return Problem("imex-starting", "waiting for nvidia-imex to answer READY")


def _while_stopping(node: Node, run: Run, reason: Problem, now: float) -> Decision:
    if not run.killed:
        action = Action.KILL if run.kill_at <= now else None
        return Decision(Phase.STOPPING, reason, action, wake_at=run.kill_at)
    if now < run.kill_at + ABANDON_AFTER:
        return Decision(Phase.STOPPING, reason, wake_at=run.kill_at + ABANDON_AFTER)
    # Never start a second daemon beside it.
    stuck = Problem(
        "imex-unkillable",
        "nvidia-imex is still there after SIGKILL",
        "look for Xid errors in dmesg; the node probably needs a reboot",
    )
    return Decision(Phase.STOPPING, stuck, Action.EXIT if node.shutting_down else None)


def _reasons_to_stop(
    node: Node, run: Run, settings: Settings, now: float
) -> list[tuple[float, Cause, Problem]]:
    """Every reason there is to end a running daemon, each with the time from which it holds."""
    roster = node.roster
    if node.shutting_down:
        return [(now, Cause.SHUTDOWN, _SHUTDOWN)]
    if node.fabric.clique != run.roster.clique:
        why = f"the GPUs have moved from clique {run.roster.clique} to {node.fabric.clique}"
        return [(now, Cause.CLIQUE, Problem("clique-changed", why))]
    if not roster or _place_changed(run.roster, roster):
        why = f"this node no longer has slot {run.roster.me.slot} at {run.roster.me.address}"
        return [(now, Cause.SLOT, Problem("slot-lost", why))]

    reasons = [(math.inf, Cause.SHUTDOWN, _SHUTDOWN)]
    if run.outdated_since is not None:
        at = min(node.nodes_changed_at + SETTLE, run.outdated_since + LONGEST_SETTLE)
        reasons.append((at, Cause.NODES, _NODES_CHANGED))
    # Two silences, the last one recent: a supervisor that was frozen has no evidence yet.
    if settings.hang_timeout and run.silences > 1 and now - run.heard_at <= 3 * QUERY_TIMEOUT:
        hung = Problem(
            "imex-hung",
            f"nvidia-imex did not answer for {settings.hang_timeout:g} s",
            "read its last lines in the log, and look for Xid errors in dmesg",
        )
        reasons.append((run.silent_since + settings.hang_timeout, Cause.HANG, hung))
    recovering = run.answer and run.answer.state == WAITING_FOR_RECOVERY and not run.skips_recovery
    if settings.recovery_timeout and recovering:
        skipped = Problem(
            "recovery-skipped",
            f"nvidia-imex waited {settings.recovery_timeout:g} s for nodes that had imported its "
            "memory; starting it once without that wait",
            "restart any job on this clique that ran before the crash",
        )
        reasons.append((run.state_since + settings.recovery_timeout, Cause.RECOVERY, skipped))
    return reasons


_NODES_CHANGED = Problem("nodes-changed", "the nodes file has changed, so IMEX must restart")


def _place_changed(launched: Roster, roster: Roster) -> bool:
    # In a given file the slot is only a line number, and moves with the rest of the file.
    same_place = (launched.me.slot, launched.me.address) == (roster.me.slot, roster.me.address)
    return not same_place and (roster.addressing != GIVEN or roster.nodes == launched.nodes)


def _condition(node: Node, run: Run, settings: Settings) -> Decision:
    answer = run.answer
    if answer and answer.problem:
        kept = answer.outcome is Outcome.CTL_FAILED and run.state == READY
        return Decision(Phase.NOT_READY, answer.problem, check=kept)
    if answer and answer.outcome is Outcome.NO_ANSWER and run.was_ready:
        fix = "imexd replaces it after IMEXD_HANG_TIMEOUT, unless that is 0"
        return Decision(Phase.NOT_READY, Problem("imex-silent", "nvidia-imex does not answer", fix))
    if run.state == WAITING_FOR_RECOVERY:
        cause = f"nvidia-imex is {run.state}: it waits for the nodes that had imported its memory"
        fix = "bring those nodes back, or wait for IMEXD_RECOVERY_TIMEOUT"
        return Decision(Phase.NOT_READY, Problem("imex-recovering", cause, fix))
    if not run.serving:
        if run.was_ready or run.state.startswith("WAITING"):
            fix = "read its lines in the log; imexd leaves a daemon that answers alone"
            return Decision(
                Phase.NOT_READY, Problem("imex-waiting", f"nvidia-imex is {run.state}", fix)
            )
        return Decision(Phase.STARTING, _starting(node))
    if run.outdated_since is not None and run.roster.addressing == GIVEN:
        return Decision(Phase.NOT_READY, _NODES_CHANGED)  # a prolog waits for the new nodes
    if settings.ready_when == "peers" and (shortfall := run.links.shortfall):
        return Decision(Phase.NOT_READY, shortfall, check=True)
    place = f"IMEX is READY in slot {run.roster.me.slot} of clique {run.roster.clique}"
    return Decision(Phase.READY, Problem("ready", place), check=True)
