"""From what is known to what should be: the node's phase, and the next thing to do."""

import math
from enum import Enum, auto
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex import version
from imexd.nvidia.imex.ctl import READY, WAITING_FOR_RECOVERY, Outcome
from imexd.peers.model import GIVEN
from imexd.status.model import Phase
from imexd.supervisor.policy.events import Question
from imexd.supervisor.policy.state import Run, State, same_launch
from imexd.supervisor.policy.stops import NODES_CHANGED, Stop, reasons_to_stop

GIVE_UP_AFTER = 300
# IMEX drops a SIGUSR1 within 5 s of the last. The rest is for the thread that takes them.
SIGNAL_WINDOW = 5.25
UNKILLABLE_AFTER = 0.5


class Action(Enum):
    PREPARE = auto()
    START = auto()
    SIGNAL = auto()
    STOP = auto()
    EXIT = auto()
    GIVE_UP = auto()


class Decision(NamedTuple):
    phase: Phase
    reason: Problem
    action: Action | None = None
    stop: Stop | None = None
    wake_at: float = math.inf  # when to decide again, if nothing happens
    # The answer of `compute-domain-daemon check`, which is a liveness probe too.
    check: bool = False

    @property
    def ready(self) -> bool:
        return self.phase in (Phase.READY, Phase.NO_FABRIC)


_SHUTDOWN = Problem("shutdown", "imexd was told to stop")
_ADOPTING = Problem("imex-starting", "asking the adopted nvidia-imex for its state")
_SILENT = Problem(
    "imex-silent",
    "nvidia-imex does not answer",
    "imexd replaces it after IMEXD_HANG_TIMEOUT, unless that is 0",
)
_UNKILLABLE = Problem(
    "imex-unkillable",
    "nvidia-imex is still there after SIGKILL",
    "look for Xid errors in dmesg; the node probably needs a reboot",
)


def decide(state: State, settings: Settings, now: float) -> Decision:
    run = state.run
    if not run:
        return _without_daemon(state, settings, now)
    if run.stop_reason or state.closing:
        return _while_stopping(state, run, now)
    stop = min(reasons_to_stop(state, run, settings, now), default=None, key=lambda each: each.at)
    if stop and stop.at <= now:
        return Decision(Phase.STOPPING, stop.reason, Action.STOP, stop)
    late_at = state.asked_at.get(Question.STATE, math.inf) + settings.ctl_timeout
    decision = _condition(state, run, settings, late=late_at <= now)
    times = [stop.at if stop else math.inf, late_at if late_at > now else math.inf]
    can_signal = run.answer and run.state and not run.signal_under_way
    if run.signal_wanted and can_signal and version.takes_signal(run.version):
        if run.signalled_at + SIGNAL_WINDOW <= now:
            return decision._replace(action=Action.SIGNAL)
        times.append(run.signalled_at + SIGNAL_WINDOW)
    return decision._replace(wake_at=min(times))


def questions(state: State) -> dict[Question, float]:
    """What to ask next, and when."""
    run = state.run if state.run and not state.run.stop_reason else None
    pointless = set(state.asked_at)
    if not run:
        pointless.add(Question.STATE)
    if not run or not run.serving or not (state.roster or run.roster).peers:
        pointless.add(Question.LINKS)
    return {} if state.closing else {q: at for q, at in state.due.items() if q not in pointless}


def _without_daemon(state: State, settings: Settings, now: float) -> Decision:
    if state.closing:
        return Decision(Phase.STOPPING, _SHUTDOWN, Action.EXIT)
    if state.fatal:
        return Decision(Phase.STOPPING, state.fatal, Action.GIVE_UP)
    reading, roster = state.fabric.reading, state.roster
    if not state.fabric.clique:
        if reading.verdict is Verdict.NO_FABRIC:
            return Decision(Phase.NO_FABRIC, reading.finding, check=True)
        return Decision(Phase.WAITING_FOR_FABRIC, reading.finding)
    if not roster or state.view.stale:
        return Decision(Phase.WAITING_FOR_PEERS, state.view.wait)
    if not state.has_started and len(roster.members) < settings.expect_nodes:
        cause = f"{len(roster.members)} of the {settings.expect_nodes} expected nodes have joined"
        fix = "run `imexd domain` to see the others, or lower IMEXD_EXPECT_NODES"
        return Decision(Phase.WAITING_FOR_PEERS, Problem("too-few-nodes", cause, fix))
    if state.prepared and same_launch(state.prepared.roster, roster):
        return Decision(Phase.STARTING, _starting(state), Action.START)
    if state.failure and state.failing_since is not None:
        return _after_failure(state, state.failure, state.failing_since, now)
    preparing = Question.LAUNCH in state.asked_at
    return Decision(Phase.STARTING, _starting(state), None if preparing else Action.PREPARE)


def _after_failure(state: State, failure: Problem, since: float, now: float) -> Decision:
    give_up_at = max(since, state.watching_since) + GIVE_UP_AFTER
    if Question.LAUNCH in state.asked_at:
        return Decision(Phase.BACKOFF, failure)
    if give_up_at <= now:
        cause = f"IMEX has not stayed up for {GIVE_UP_AFTER:g} s: {failure.cause}"
        return Decision(Phase.BACKOFF, Problem(failure.code, cause, failure.fix), Action.GIVE_UP)
    if now < state.retry_at:
        return Decision(Phase.BACKOFF, failure, wake_at=min(state.retry_at, give_up_at))
    return Decision(Phase.BACKOFF, failure, Action.PREPARE)


def _starting(state: State) -> Problem:
    if (failure := state.failure) and state.failures:
        return Problem(failure.code, f"restarting after: {failure.cause}", failure.fix)
    return Problem("imex-starting", "waiting for nvidia-imex to answer READY")


def _while_stopping(state: State, run: Run, now: float) -> Decision:
    """The holder does the stopping, and starts no second daemon beside one that will not go."""
    stuck_at = math.inf if run.killed_at is None else run.killed_at + UNKILLABLE_AFTER
    if now < stuck_at:
        return Decision(Phase.STOPPING, run.stop_reason or _SHUTDOWN, wake_at=stuck_at)
    return Decision(Phase.STOPPING, _UNKILLABLE, Action.EXIT if state.closing else None)


def _condition(state: State, run: Run, settings: Settings, *, late: bool) -> Decision:
    answer, was_serving = run.answer, run.state == READY
    if answer and answer.problem:
        kept = answer.outcome is Outcome.CTL_FAILED and was_serving
        return Decision(Phase.NOT_READY, answer.problem, check=kept)
    if run.was_ready and (late or (answer and answer.outcome is not Outcome.STATE)):
        return Decision(Phase.NOT_READY, _SILENT, check=was_serving)
    if not answer and run.state:
        return Decision(Phase.STARTING, _ADOPTING, check=was_serving)
    if run.state == WAITING_FOR_RECOVERY:
        cause = f"nvidia-imex is {run.state}: it waits for the nodes that had imported its memory"
        fix = "bring those nodes back, or wait for IMEXD_RECOVERY_TIMEOUT"
        return Decision(Phase.NOT_READY, Problem("imex-recovering", cause, fix))
    if not run.serving:
        if run.state and (run.was_ready or run.state.startswith("WAITING")):
            fix = "read its lines in the log; imexd leaves a daemon that answers alone"
            waiting = Problem("imex-waiting", f"nvidia-imex is {run.state}", fix)
            return Decision(Phase.NOT_READY, waiting)
        return Decision(Phase.STARTING, _starting(state))
    if run.outdated_since is not None and run.roster.addressing == GIVEN:
        return Decision(Phase.NOT_READY, NODES_CHANGED)  # a prolog waits for the new nodes
    if dropped := next((each for each in state.view.warnings if each.code == "pod-dropped"), None):
        return Decision(Phase.NOT_READY, dropped, check=True)
    if settings.ready_when == "peers" and (shortfall := run.links.shortfall):
        return Decision(Phase.NOT_READY, shortfall, check=True)
    place = f"IMEX is READY in slot {run.roster.me.slot} of clique {run.roster.clique}"
    return Decision(Phase.READY, Problem("ready", place), check=True)
