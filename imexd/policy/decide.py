"""From what is known to what should be: the node's phase, the next action, and what to ask."""

import math
from enum import Enum, auto
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex import version
from imexd.nvidia.imex.ctl import READY, WAITING_FOR_RECOVERY
from imexd.peers.model import GIVEN
from imexd.policy import proofs
from imexd.policy.proofs import NodesChanged, Stop
from imexd.policy.state import ABOUT_THE_NODE, Question, Run, State, same_launch
from imexd.status.model import Phase

GIVE_UP_AFTER = 300
SIGNAL_WINDOW = 5.25  # IMEX drops a SIGUSR1 that comes within 5 s of the last
UNKILLABLE_AFTER = 0.5
JOBS_INTERVAL = 10  # between looks at the GPUs while a restart waits for a job


class Action(Enum):
    LOOK_AT_GIVEN_FILE = auto()
    PREPARE = auto()
    START = auto()
    SIGNAL = auto()
    STOP = auto()
    # These three end the supervisor.
    EXIT = auto()
    GIVE_UP = auto()
    AWAIT_NEW_HOLDER = auto()


class Decision(NamedTuple):
    phase: Phase
    reason: Problem
    action: Action | None = None
    wake_at: float = math.inf  # when time alone will change this decision
    # The answer of `compute-domain-daemon check`: IMEX last said READY, or there is no fabric.
    # It is NVIDIA's liveness probe too, so a broken ctl or missing links do not fail it.
    check: bool = False
    stop: Stop | None = None  # one that is due, or will be
    ready_until: float = math.inf  # when the readings that readiness rests on get too old

    @property
    def ready(self) -> bool:
        return self.phase in (Phase.READY, Phase.NO_FABRIC)


FABRIC_UNREAD = Problem("fabric-unread", "waiting for nvidia-smi", blocks=True)
LINKS_UNREAD = Problem(
    "links-unknown",
    "the links are unknown: no fresh reading has come",
    "see whether `nvidia-imex-ctl -N` answers on this node",
)
_GIVEN_FILE_UNREAD = Problem("nodes-changed", "the nodes file has changed, and is about to be read")
_STARTING = Problem("imex-starting", "waiting for nvidia-imex to answer READY")
_SHUTDOWN = Problem("shutdown", "imexd was told to stop")
_HOLDER_LOST = Problem(
    "imex-lost",
    "the holder has ended, and IMEX with it",
    "if nobody meant that, look for an out-of-memory kill of the container `imex`",
)
_SILENT = Problem(
    "imex-silent",
    "nvidia-imex does not answer",
    "imexd replaces it after IMEXD_HANG_TIMEOUT, unless that is 0",
)
_RECOVERING = Problem(
    "imex-recovering",
    f"nvidia-imex is {WAITING_FOR_RECOVERY}: it waits for the nodes that had imported its memory",
    "bring those nodes back, or wait for IMEXD_RECOVERY_TIMEOUT",
)
_UNKILLABLE = Problem(
    "imex-unkillable",
    "nvidia-imex is still there after SIGKILL",
    "look for Xid errors in dmesg; the node probably needs a reboot",
)


def decide(state: State) -> Decision:
    run = state.run
    if state.holder_lost:
        return Decision(Phase.NOT_READY, _HOLDER_LOST, Action.AWAIT_NEW_HOLDER)
    if state.closing and (not run or state.observing):
        return Decision(Phase.STOPPING, _SHUTDOWN, Action.EXIT)
    if not run:
        return _without_imex(state)
    if run.stop_reason or state.closing:
        return _while_stopping(state, run)
    stop = proofs.next_stop(state, run)
    if stop and stop.at <= state.now and not proofs.waits_for_job(state, run, stop):
        return Decision(Phase.STOPPING, stop.proof.reason, Action.STOP, stop=stop)
    decision, signal_at = while_running(state, run, stop), _signal_at(state, run)
    if signal_at <= state.now:
        return decision._replace(action=Action.SIGNAL)
    times = signal_at, state.overdue_at, decision.ready_until, stop.at if stop else math.inf
    return decision._replace(wake_at=min((at for at in times if at > state.now), default=math.inf))


def questions(state: State, stop: Stop | None) -> dict[Question, float]:
    """What to ask next, and when."""
    if state.closing or state.holder_lost:
        return {}
    due = {question: state.due.get(question, math.inf) for question in ABOUT_THE_NODE}
    if (run := state.run) and not run.stop_reason:
        due[Question.STATE] = state.due.get(Question.STATE, math.inf)
        due[Question.SILENCE] = max(state.overdue_at, state.due.get(Question.SILENCE, 0))
        if state.serving and run.links.links:
            due[Question.LINKS] = state.due.get(Question.LINKS, math.inf)
            if run.links.asked_at < state.asked_for_fresh_at:
                soonest = run.links.asked_at + run.link_pause / 2
                due[Question.LINKS] = min(due[Question.LINKS], soonest)
        seen_at = state.given_file_seen.at if state.given_file_seen else -math.inf
        if state.given_file and seen_at < state.asked_for_fresh_at:
            due[Question.GIVEN_FILE] = state.now
        if stop and proofs.waits_for_job(state, run, stop):
            looked = run.jobs.at if run.jobs else -math.inf
            due[Question.JOBS] = looked + JOBS_INTERVAL if looked >= stop.at else stop.at
    return {question: at for question, at in due.items() if question not in state.calls}


def has_fresh_readings(state: State, since: float) -> bool:
    """Whether the links and the given nodes file were read after `since`, as `imexd wait` needs."""
    run, seen = state.run, state.given_file_seen
    if not run or (state.given_file and not (seen and seen.at >= since)):
        return False
    return not run.links.links or run.links.asked_at >= since


def while_running(state: State, run: Run, stop: Stop | None) -> Decision:
    """The phase of an IMEX that is left running."""
    if not state.serving:
        phase, reason = _why_not_serving(state, run)
        return Decision(phase, reason, check=run.answers.last_state == READY, stop=stop)
    assert run.answers.latest
    until = run.answers.latest.at + state.answer_max_age
    objection = next((each for each in state.view.warnings if each.code == "pod-dropped"), None)
    if run.roster.addressing == GIVEN:  # a prolog writes the file, and waits for readiness
        unread = _GIVEN_FILE_UNREAD if state.given_file_is_unread else None
        objection = pending_restart(state, run, stop) or unread
    if state.settings.ready_when == "peers":
        until = min(until, run.links.enough_until(run.links_max_age))
        if until <= state.now and not objection:
            known = state.link_readings is not None
            objection = run.links.shortage() if known else run.links.failure or LINKS_UNREAD
    if objection:
        return Decision(Phase.NOT_READY, objection, check=True, stop=stop)
    place = f"IMEX is READY in slot {run.roster.me.slot} of clique {run.roster.clique}"
    return Decision(Phase.READY, Problem("ready", place), check=True, stop=stop, ready_until=until)


def pending_restart(state: State, run: Run, stop: Stop | None) -> Problem | None:
    """What to say while a new nodes file is not yet applied."""
    if not stop or not isinstance(stop.proof, NodesChanged) or state.observing:
        return None
    if run.waiting_for_job_since is None or not run.jobs:
        return stop.proof.reason
    why = "a job is on its GPUs" if run.jobs.value else "nvidia-smi does not show its GPUs idle"
    return Problem(
        "restart-waiting",
        f"the nodes file has changed, and IMEX's restart waits for this node's job to end: {why}",
        "let the job end, or undo the change; restarting imexd now would kill the job",
    )


def _why_not_serving(state: State, run: Run) -> tuple[Phase, Problem]:
    answers, imex_state = run.answers, state.imex_state
    if answers.trouble:
        return Phase.NOT_READY, answers.trouble
    if imex_state == WAITING_FOR_RECOVERY:
        return Phase.NOT_READY, _RECOVERING
    if imex_state and (run.was_ready or imex_state.startswith("WAITING")):
        fix = "read its lines in the log; imexd leaves a daemon that answers alone"
        return Phase.NOT_READY, Problem("imex-waiting", f"nvidia-imex is {imex_state}", fix)
    if run.was_ready and (state.overdue_at <= state.now or not answers.last_state):
        return Phase.NOT_READY, _SILENT
    # It is starting, or we are new or were frozen, and have yet to hear from it.
    return Phase.STARTING, _STARTING if run.was_ready else _starting(state)


def _signal_at(state: State, run: Run) -> float:
    can_take = version.takes_signal(run.version) and state.imex_state and not run.signal_under_way
    return run.signalled_at + SIGNAL_WINDOW if run.signal_wanted and can_take else math.inf


def _without_imex(state: State) -> Decision:
    if state.fatal:
        return Decision(Phase.STOPPING, state.fatal, Action.GIVE_UP)
    if state.unexplained_exit:
        return _look_at_given_file(state)
    if waiting := _wait_for_place(state):
        return waiting
    if state.observing:
        return Decision(Phase.NOT_READY, state.why_not_found or _STARTING)
    assert state.roster
    if state.prepared and same_launch(state.prepared.roster, state.roster):
        return Decision(Phase.STARTING, _starting(state), Action.START)
    if Question.LAUNCH not in state.calls:
        return _towards_start(state)
    return _before_start(state, None)


def _wait_for_place(state: State) -> Decision | None:
    """None once the node has a clique, a slot and the expected peers."""
    gpus, roster, expected = state.gpus, state.roster, state.settings.expect_nodes
    if not state.fabric.clique:
        if gpus and state.fabric.latest and gpus.verdict is Verdict.NO_FABRIC:
            until = state.fabric.latest.at + state.fabric_max_age
            return Decision(Phase.NO_FABRIC, gpus.finding, None, until, True, ready_until=until)
        why = state.fabric.doubt or (gpus.finding if gpus else FABRIC_UNREAD)
        return Decision(Phase.WAITING_FOR_FABRIC, why)
    view = state.view
    if not roster or view.stale or view.outvoted or (view.rival and view.rival.outranks(roster)):
        return Decision(Phase.WAITING_FOR_PEERS, view.wait)
    if not state.has_started and len(roster.members) < expected:
        cause = f"{len(roster.members)} of the {expected} expected nodes have joined"
        fix = "run `imexd domain` to see the others, or lower IMEXD_EXPECT_NODES"
        return Decision(Phase.WAITING_FOR_PEERS, Problem("too-few-nodes", cause, fix))
    return None


def _towards_start(state: State) -> Decision:
    if state.failure and state.failing_since is not None:
        give_up_at, failure = state.failing_since + GIVE_UP_AFTER, state.failure
        if give_up_at <= state.now:
            cause = f"IMEX has not stayed up for {GIVE_UP_AFTER:g} s: {failure.cause}"
            reason = Problem(failure.code, cause, failure.fix)
            return Decision(Phase.BACKOFF, reason, Action.GIVE_UP)
        if state.now < state.retry_at:
            return Decision(Phase.BACKOFF, failure, wake_at=min(state.retry_at, give_up_at))
    # A Slurm epilog empties the given file and kills IMEX at once. The peer source notices up to a
    # second later, and IMEX must not start with the old job's nodes meanwhile.
    seen = state.given_file_seen  # an exit or a new view clears it
    if state.given_file and (not seen or seen.at < state.retry_at):
        return _look_at_given_file(state)
    if state.given_file_is_unread:
        return Decision(Phase.WAITING_FOR_PEERS, _GIVEN_FILE_UNREAD)
    return _before_start(state, Action.PREPARE)


def _look_at_given_file(state: State) -> Decision:
    under_way = Question.GIVEN_FILE in state.calls
    return _before_start(state, None if under_way else Action.LOOK_AT_GIVEN_FILE)


def _before_start(state: State, action: Action | None) -> Decision:
    if state.failure and state.failing_since is not None:
        return Decision(Phase.BACKOFF, state.failure, action)
    return Decision(Phase.STARTING, _starting(state), action)


def _starting(state: State) -> Problem:
    if (failure := state.failure) and state.failures:
        return Problem(failure.code, f"restarting after: {failure.cause}", failure.fix)
    return _STARTING


def _while_stopping(state: State, run: Run) -> Decision:
    """The holder does the stopping. It starts no second IMEX beside one that will not end."""
    stuck_at = math.inf if run.killed_at is None else run.killed_at + UNKILLABLE_AFTER
    if state.now < stuck_at:
        return Decision(Phase.STOPPING, run.stop_reason or _SHUTDOWN, wake_at=stuck_at)
    return Decision(Phase.STOPPING, _UNKILLABLE, Action.EXIT if state.closing else None)
