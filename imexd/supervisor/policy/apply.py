"""How each event changes the state. Nothing else does."""

import math
from collections.abc import Callable
from typing import Any

from imexd.nvidia.imex import version
from imexd.nvidia.imex.ctl import Outcome
from imexd.pacing import doubling
from imexd.peers.model import NOWHERE, Candidate, View
from imexd.problem import Problem
from imexd.settings import USUAL_SLOTS, Settings
from imexd.status.model import Cause
from imexd.supervisor.policy import events
from imexd.supervisor.policy.events import Event, Question
from imexd.supervisor.policy.state import Run, State, same_launch

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 30
STABLE_AFTER = 30
PORT_RETRY = 0.25
STATE_INTERVAL = 4  # with ctl's timeout, a hang shows within 7 s
LINK_INTERVAL = 15
_QUICKEST_QUERY = 0.02
_LONGEST_FABRIC_RETRY = 10


def apply(state: State, event: Event, settings: Settings, now: float) -> None:
    _HANDLERS[type(event)](state, event, settings, now)


def is_routine(state: State, event: Event) -> bool:
    """Whether it leaves all as it was reported, as nearly every event on a healthy node does."""
    if isinstance(event, events.Answered):
        return bool(state.run and state.run.answer == event.answer and not state.failure)
    return isinstance(event, events.Woke | events.Asked | events.Reported)


def _ask_by(state: State, question: Question, at: float) -> None:
    state.due[question] = min(at, state.due.get(question, math.inf))


def _link_pause(run: Run) -> float:
    """Lets a burst of changes finish. The matrix grows with the square of the nodes file, so
    reading it more seldom keeps the cost linear."""
    return max(1, len(run.roster.nodes) / USUAL_SLOTS)


def _woke(state: State, event: events.Woke, _: Settings, now: float) -> None:
    state.wall_offset = event.wall - now
    if event.late:
        state.watching_since = now


def _asked(state: State, event: events.Asked, _: Settings, now: float) -> None:
    state.due.pop(event.question, None)
    state.asked_at[event.question] = now


def _fabric_read(state: State, event: events.FabricRead, settings: Settings, now: float) -> None:
    del state.asked_at[Question.FABRIC]
    before, rest = state.fabric.clique, settings.fabric_interval
    fabric = state.fabric = state.fabric.after(event.reading, now, rest)
    if fabric.clique != before:
        _ask_by(state, Question.VERSION, now)
    if fabric.settled:
        state.fabric_retries = 0
    elif fabric.reading.clique and fabric.moving_since is not None:
        rest += fabric.moving_since - now
    else:
        # A node that is still waiting for its fabric keeps a whole rack waiting.
        longest = rest if fabric.clique else min(rest, _LONGEST_FABRIC_RETRY)
        rest = doubling(1, longest, state.fabric_retries)
        state.fabric_retries += 1
    state.due[Question.FABRIC] = now + max(rest, _QUICKEST_QUERY)


def _version_read(state: State, event: events.VersionRead, settings: Settings, _: float) -> None:
    del state.asked_at[Question.VERSION]
    fabric, found = state.fabric, event.version
    if isinstance(found, Problem):
        # Mounts do not appear in a running container, but a driver may under its root.
        if found.code == "missing-binary" and not state.has_started and not settings.driver_root:
            state.fatal = found
            return
        found = ""
    state.version = found or state.version or fabric.reading.driver
    if fabric.clique and (not state.candidate or state.candidate.clique != fabric.clique):
        state.candidate = Candidate(fabric.clique, fabric.tray, version.takes_names(state.version))


def _view_changed(state: State, event: events.ViewChanged, _: Settings, now: float) -> None:
    before, state.view = state.view.roster, event.view
    run, roster = state.run, event.view.roster
    if not roster or event.view.stale:
        state.failing_since = None  # time spent waiting for others is not our failure
    if roster and (not before or before.nodes != roster.nodes):
        state.nodes_changed_at = now
    if not run or not roster:
        return
    if same_launch(roster, run.roster):
        run.roster, run.outdated_since = roster, None
        if not event.view.stale:
            run.given_signature = event.view.given_signature
    elif run.outdated_since is None:
        run.outdated_since = now
    run.links.update(roster, run.roster, run.version, now)
    if not run.links.all_connected:
        _ask_by(state, Question.LINKS, now + _link_pause(run))


def _answered(state: State, event: events.Answered, _: Settings, now: float) -> None:
    run, answer = state.run, event.answer
    if not run or run.number != event.run:
        return
    was_serving, run.answer = run.serving, answer
    if answer.outcome in (Outcome.NO_ANSWER, Outcome.NO_PROOF):
        run.state = ""
    if not event.final:
        return
    asked_at = state.asked_at.pop(Question.STATE)
    if answer.outcome is Outcome.NO_ANSWER and asked_at >= state.watching_since:
        unbroken = run.silent_since is not None and run.silent_since >= state.watching_since
        run.silent_since, run.silent_until = run.silent_since if unbroken else asked_at, now
    else:
        run.silent_since = None
    if answer.outcome is Outcome.STATE and answer.state != run.state:
        run.state, run.state_since = answer.state, now
        run.was_ready |= run.serving
    age = now - run.started_at
    if answer.outcome in (Outcome.STATE, Outcome.CTL_FAILED) and age >= STABLE_AFTER:
        state.failure, state.failures, state.failing_since = None, 0, None
    if run.serving:
        state.due[Question.STATE] = now + STATE_INTERVAL
    else:  # often while it starts, and seldom once it has been waiting for long
        _ask_by(state, Question.STATE, now + _QUICKEST_QUERY + min(1, age / 50))
    if run.serving and not was_serving:
        _ask_by(state, Question.LINKS, now + _link_pause(run) * (run.started_at > state.adopted_at))


def _links_read(state: State, event: events.LinksRead, _: Settings, now: float) -> None:
    run = state.run
    if not run or run.number != event.run:
        return
    links = run.links
    links.take(event.readings, state.asked_at.pop(Question.LINKS), now)
    links.update(state.roster or run.roster, run.roster, run.version, now)
    settled = links.all_connected and not links.unknown
    rest = LINK_INTERVAL if settled else doubling(0.5, LINK_INTERVAL / 3, links.unchanged)
    _ask_by(state, Question.LINKS, now + (rest + 1) * _link_pause(run))


def _links_wanted(state: State, _event: events.LinksWanted, _: Settings, now: float) -> None:
    if state.run:
        _ask_by(
            state, Question.LINKS, max(now, state.run.links.asked_at + _link_pause(state.run) / 2)
        )


def _prepared(state: State, event: events.Prepared, _settings: Settings, _: float) -> None:
    del state.asked_at[Question.LAUNCH]
    state.prepared = event


def _not_prepared(state: State, event: events.NotPrepared, _: Settings, now: float) -> None:
    state.asked_at.pop(Question.LAUNCH, None)
    state.prepared = None
    if event.problem.code == "imex-in-use":  # looking costs nothing, and the wait is a pod's last
        _fail(state, event.problem, now, PORT_RETRY)
    else:
        _fail(state, event.problem, now, doubling(FIRST_BACKOFF, LONGEST_BACKOFF, state.failures))
        state.failures += 1


def _given_file_changed(
    state: State, event: events.GivenFileChanged, _s: Settings, _: float
) -> None:
    del state.asked_at[Question.LAUNCH]
    if state.view.given_signature == event.read_as:
        state.view = state.view._replace(stale=True, wait=View().wait)


def _fail(state: State, problem: Problem, now: float, delay: float) -> None:
    state.failure, state.retry_at = problem, now + delay
    if state.failing_since is None:
        state.failing_since = now


def _real(hosts: dict[str, str]) -> dict[str, str]:
    return {name: address for name, address in hosts.items() if address != NOWHERE}


def _files_checked(state: State, event: events.FilesChecked, _settings: Settings, _: float) -> None:
    if not (run := state.run):
        return
    # SIGUSR1 bounces healthy links, so only an address that IMEX has not been told is worth one.
    if (told := run.told | _real(event.hosts or {})) != run.told:
        run.told, run.signal_wanted = told, True
    if event.tls != run.tls and "absent" not in event.tls:
        run.tls, run.tls_changed, run.signal_wanted = event.tls, True, True


def _troubled(state: State, event: events.Troubled, _settings: Settings, _: float) -> None:
    state.troubles[event.part] = event.problems


def _started(state: State, _event: events.Started, _: Settings, now: float) -> None:
    prepared, roster, state.prepared = state.prepared, state.roster, None
    assert prepared
    assert roster
    state.last_run += 1
    wall = round(now + state.wall_offset, 3)
    run = state.run = Run(state.last_run, prepared.launch, roster, now, wall, state.version)
    run.given_signature, run.skips_recovery = state.view.given_signature, state.skips_recovery
    run.told, run.tls = _real(prepared.roster.hosts), prepared.tls
    run.links.update(roster, roster, run.version, now)
    state.due[Question.STATE] = now
    if state.ended_by:
        state.restarts[state.ended_by] += 1
    state.has_started, state.ended_by = True, None


def _signalled(state: State, _event: events.Signalled, _: Settings, now: float) -> None:
    assert state.run
    state.run.signal_wanted, state.run.signalled_at = False, now
    _ask_by(state, Question.LINKS, now + _link_pause(state.run))


def _stopping(state: State, event: events.Stopping, _settings: Settings, _: float) -> None:
    assert state.run
    state.run.stop_cause, state.run.stop_reason = event.cause, event.reason


def _holder_said(state: State, event: events.HolderSaid, _: Settings, now: float) -> None:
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


def _daemon_spoke(state: State, event: events.DaemonSpoke, _: Settings, now: float) -> None:
    if event.import_errors:
        state.import_errors += event.import_errors
        fault = Problem("import-failed", f"IMEX logged: {event.last_import_error}")
        state.incidents.note(fault, now + state.wall_offset, event.import_errors)
    if not (run := state.run):
        return
    if event.version:  # the package may have been upgraded since we asked
        state.version = run.version = event.version
    # The daemon logs when something happens to it, which is the time to ask.
    if not run.serving:
        _ask_by(state, Question.STATE, now + _QUICKEST_QUERY)
    if event.of_links:
        _ask_by(state, Question.LINKS, now + _link_pause(run))


def _reported(state: State, event: events.Reported, _: Settings, now: float) -> None:
    state.prepared = None  # one that was not used at once is out of date
    if event.ready:
        state.outage = None
        if state.time_to_ready is None:
            state.time_to_ready = round(now - state.began_at, 3)
    if event.faults is None:
        return
    if not event.usable:
        state.was_unusable |= state.usable_since is not None
        state.usable_since = None
    elif state.usable_since is None:
        state.usable_since = now
    faults = [*event.faults, state.outage] if state.outage else event.faults
    state.incidents.follow(faults, now + state.wall_offset)


_HANDLERS: dict[type[Event], Callable[[State, Any, Settings, float], None]] = {
    events.Woke: _woke,
    events.Asked: _asked,
    events.FabricRead: _fabric_read,
    events.VersionRead: _version_read,
    events.ViewChanged: _view_changed,
    events.Answered: _answered,
    events.LinksRead: _links_read,
    events.LinksWanted: _links_wanted,
    events.Prepared: _prepared,
    events.NotPrepared: _not_prepared,
    events.GivenFileChanged: _given_file_changed,
    events.FilesChecked: _files_checked,
    events.Troubled: _troubled,
    events.Started: _started,
    events.Signalled: _signalled,
    events.Stopping: _stopping,
    events.HolderSaid: _holder_said,
    events.DaemonSpoke: _daemon_spoke,
    events.Reported: _reported,
}
