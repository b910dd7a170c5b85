"""How one life of IMEX begins and ends, and when the next may."""

from imexd.common.pacing import doubling
from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.peers.model import View
from imexd.status.model import Cause
from imexd.supervisor.policy import events
from imexd.supervisor.policy.events import Question
from imexd.supervisor.policy.state import Run, State, real_addresses

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 30
PORT_RETRY = 0.25


def prepared(state: State, event: events.Prepared, _settings: Settings, _: float) -> None:
    del state.asked_at[Question.LAUNCH]
    state.prepared = event


def not_prepared(state: State, event: events.NotPrepared, _: Settings, now: float) -> None:
    state.asked_at.pop(Question.LAUNCH, None)
    state.prepared = None
    if event.problem.code == "imex-in-use":  # looking costs nothing, and the wait is a pod's last
        _fail(state, event.problem, now, PORT_RETRY)
    else:
        _fail(state, event.problem, now, doubling(FIRST_BACKOFF, LONGEST_BACKOFF, state.failures))
        state.failures += 1


def given_file_changed(
    state: State, event: events.GivenFileChanged, _s: Settings, _: float
) -> None:
    del state.asked_at[Question.LAUNCH]
    if state.view.given_signature == event.read_as:
        state.view = state.view._replace(stale=True, wait=View().wait)


def started(state: State, _event: events.Started, _: Settings, now: float) -> None:
    prepared, roster, state.prepared = state.prepared, state.roster, None
    assert prepared
    assert roster
    state.last_run += 1
    wall = round(now + state.wall_offset, 3)
    run = state.run = Run(state.last_run, prepared.launch, roster, now, wall, state.version)
    run.given_signature, run.skips_recovery = state.view.given_signature, state.skips_recovery
    run.told, run.tls = real_addresses(prepared.roster.hosts), prepared.tls
    run.links.update(roster, roster, run.version, now)
    state.due[Question.STATE] = now
    if state.ended_by:
        state.restarts[state.ended_by] += 1
    state.has_started, state.ended_by = True, None


def stopping(state: State, event: events.Stopping, _settings: Settings, _: float) -> None:
    assert state.run
    state.run.stop_cause, state.run.stop_reason = event.cause, event.reason


def holder_said(state: State, event: events.HolderSaid, _: Settings, now: float) -> None:
    run = state.run
    state.closing, state.supervisor_restarts = event.closing, event.supervisor_restarts
    state.last_run = max(state.last_run, event.run)
    if run and event.run < run.number:
        state.run = None if event.closing else run  # a closing holder starts nothing
    elif run and event.ended:
        _ended(state, run, event, now)
    elif run:
        run.pid = event.pid
        if event.killed and run.killed_at is None:
            run.killed_at = now


def _ended(state: State, run: Run, event: events.HolderSaid, now: float) -> None:
    state.run = None
    for question in (
        Question.STATE,
        Question.LINKS,
    ):  # their answers will be for a run that is over
        state.asked_at.pop(question, None)
    if state.closing:
        return
    if event.job_is_over and not run.stop_cause:  # a scheduler's epilog has ended it
        cause, state.outage = Cause.NODES, None
    else:
        cause, state.outage = run.stop_cause or Cause.CRASH, run.stop_reason or event.ended
    state.ended_by = cause if event.spawned else None
    if state.outage and cause in (Cause.CRASH, Cause.HANG):
        delay = doubling(FIRST_BACKOFF, LONGEST_BACKOFF, max(state.failures - 1, 0))
        _fail(state, state.outage, now, delay if state.failures else 0)
        state.failures += 1
    else:  # however short its life, it stayed up until we ended it
        state.failure, state.failures, state.failing_since = None, 0, None


def _fail(state: State, problem: Problem, now: float, delay: float) -> None:
    state.failure, state.retry_at = problem, now + delay
    if state.failing_since is None:
        state.failing_since = now
