"""What is learnt of a running IMEX, and when to ask again."""

from imexd.common.pacing import doubling
from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.imex.ctl import Outcome
from imexd.supervisor.policy import events
from imexd.supervisor.policy.events import Question
from imexd.supervisor.policy.state import Run, State, real_addresses

STABLE_AFTER = 30
STATE_INTERVAL = 4  # with ctl's timeout, a hang shows within 7 s
LINK_INTERVAL = 15
_QUICKEST_QUERY = 0.02


def answered(state: State, event: events.Answered, _: Settings, now: float) -> None:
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
    if run.state:
        _note_signal_arrival(run, asked_at, now)
    age = now - run.started_at
    if answer.outcome in (Outcome.STATE, Outcome.CTL_FAILED) and age >= STABLE_AFTER:
        state.failure, state.failures, state.failing_since = None, 0, None
    if run.serving:
        state.due[Question.STATE] = now + STATE_INTERVAL
    else:  # often while it starts, and seldom once it has been waiting for long
        state.ask_by(Question.STATE, now + _QUICKEST_QUERY + min(1, age / 50))
    if run.serving and not was_serving:
        state.ask_by(Question.LINKS, now + run.link_pause * (run.started_at > state.adopted_at))


def links_read(state: State, event: events.LinksRead, _: Settings, now: float) -> None:
    run = state.run
    if not run or run.number != event.run:
        return
    links, asked_at = run.links, state.asked_at.pop(Question.LINKS)
    links.take(event.readings, asked_at, now)
    if not links.unknown:
        _note_signal_arrival(run, asked_at, now)
    links.update(state.roster or run.roster, run.roster, run.version, now)
    settled = links.all_connected and not links.unknown
    rest = LINK_INTERVAL if settled else doubling(0.5, LINK_INTERVAL / 3, links.unchanged)
    state.ask_by(Question.LINKS, now + (rest + 1) * run.link_pause)


def links_wanted(state: State, _event: events.LinksWanted, _: Settings, now: float) -> None:
    if state.run:
        state.ask_by(Question.LINKS, max(now, state.run.links.asked_at + state.run.link_pause / 2))


def files_checked(state: State, event: events.FilesChecked, _settings: Settings, _: float) -> None:
    if not (run := state.run):
        return
    # SIGUSR1 bounces healthy links, so only an address that IMEX has not been told is worth one.
    if (told := run.told | real_addresses(event.hosts or {})) != run.told:
        run.told, run.signal_wanted = told, True
    if event.tls != run.tls and "absent" not in event.tls:
        run.tls, run.tls_changed, run.signal_wanted = event.tls, True, True


def signalled(state: State, _event: events.Signalled, _: Settings, now: float) -> None:
    assert state.run
    run = state.run
    run.signal_wanted, run.signal_under_way, run.signalled_at = False, True, now
    state.ask_by(Question.LINKS, now + run.link_pause)


def _note_signal_arrival(run: Run, asked_at: float, now: float) -> None:
    """A daemon that has answered a later question has had the CPU to take its signal."""
    if run.signal_under_way and asked_at > run.signalled_at:
        run.signal_under_way, run.signalled_at = False, now


def daemon_spoke(state: State, event: events.DaemonSpoke, _: Settings, now: float) -> None:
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
        state.ask_by(Question.STATE, now + _QUICKEST_QUERY)
    if event.of_links:
        state.ask_by(Question.LINKS, now + run.link_pause)
