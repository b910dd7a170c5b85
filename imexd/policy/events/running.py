"""Events about an IMEX that runs. Each also sets when to ask again."""

from imexd.common.pacing import doubling, on_tick
from imexd.common.problem import Problem
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.imex.links import LinkReadings
from imexd.peers.model import NOWHERE
from imexd.policy.answers import SilenceCheck
from imexd.policy.events.base import Event, Reply
from imexd.policy.seen import Seen
from imexd.policy.state import LINK_INTERVAL, STATE_INTERVAL, Question, Run, State

STABLE_AFTER = 30  # a run this old no longer counts as part of a crash loop
_QUICKEST_QUERY = 0.02
_LONGEST_LINK_RETRY = 5


class StateRead(Reply):
    answer: Answer

    def take(self, state: State) -> None:
        assert state.run
        was_serving = state.serving
        state.run.answers.take(self.answer, state.now)
        _after_answer(state, state.run, self.call.at, was_serving=was_serving)

    def is_news(self, state: State) -> bool:
        return self.answer.state != state.imex_state or bool(state.failure)


class SilenceChecked(Reply):
    check: SilenceCheck

    def take(self, state: State) -> None:
        assert state.run
        was_serving = state.serving
        state.run.answers.take_check(self.check, self.call.at, state.now)
        state.due[Question.SILENCE] = self.call.at + state.settings.ctl_timeout
        if self.check.retry.outcome is Outcome.STATE:
            state.calls.pop(Question.STATE, None)  # give up on the query that is stuck
            _after_answer(state, state.run, self.call.at, was_serving=was_serving)


def _after_answer(state: State, run: Run, asked_at: float, *, was_serving: bool) -> None:
    age = state.now - run.started_at
    if run.answers.latest:
        _note_signal_arrival(run, asked_at, state.now)
    if age >= STABLE_AFTER and not run.answers.silence:
        state.failure, state.failures, state.failing_since = None, 0, None
    if not state.serving:  # ask often while it starts, and once a second later on
        state.ask_by(Question.STATE, state.now + _QUICKEST_QUERY + min(1, age / 50))
        return
    next_at = on_tick(asked_at + STATE_INTERVAL, state.began_at)
    state.due[Question.STATE] = max(next_at, state.now + _QUICKEST_QUERY)
    if not was_serving:  # an IMEX that has just started needs a moment to connect
        state.ask_by(Question.LINKS, state.now + (0 if run.was_ready else run.link_pause))
    run.was_ready = True


class LinksRead(Reply):
    readings: LinkReadings | Problem

    def take(self, state: State) -> None:
        assert state.run
        run, health = state.run, state.run.links
        health.take(self.readings, self.call.at, state.now)
        health.update(state.members or run.roster, run.roster, run.version, state.now)
        rest: float = LINK_INTERVAL
        if health.failure:
            rest = 1 + doubling(0.5, LINK_INTERVAL - 1, health.repeats)
        else:
            run.answers.restart_silence(state.now)  # this, too, is an answer from IMEX
            _note_signal_arrival(run, self.call.at, state.now)
            if not health.all_connected:
                rest = 1 + doubling(0.5, _LONGEST_LINK_RETRY, health.repeats)
        next_at = self.call.at + rest * run.link_pause
        next_at = on_tick(next_at, state.began_at) if rest == LINK_INTERVAL else next_at
        state.ask_by(Question.LINKS, max(next_at, state.now + 1))

    def is_news(self, state: State) -> bool:
        all_well = state.run and state.run.links.all_connected
        return not all_well or self.readings != state.link_readings


class JobsRead(Reply):
    in_use: bool | None  # None: nvidia-smi failed, or does not say

    def take(self, state: State) -> None:
        assert state.run
        run = state.run
        run.jobs = Seen(self.in_use, self.call.at)
        is_held_back = self.in_use is not False and run.outdated_since is not None
        if is_held_back and run.waiting_for_job_since is None:
            run.waiting_for_job_since = round(state.wall, 1)


class FilesChecked(Event):
    hosts: dict[str, str] | None  # what the hosts file holds; None if it could not be written
    tls: tuple[str, ...]  # the signatures of the TLS files

    def apply(self, state: State) -> None:
        if not (run := state.run):
            return
        # SIGUSR1 also closes healthy links, so only an address that is new to IMEX is worth one.
        if (told := run.told | real_addresses(self.hosts or {})) != run.told:
            run.told, run.signal_wanted = told, True
        if self.tls != run.tls and "absent" not in self.tls:
            run.tls, run.tls_changed, run.signal_wanted = self.tls, True, True


class Signalled(Event):
    """SIGUSR1 has been ordered."""

    def apply(self, state: State) -> None:
        assert state.run
        run = state.run
        run.signal_wanted, run.signal_under_way, run.signalled_at = False, True, state.now
        state.ask_by(Question.LINKS, state.now + run.link_pause)


class ImexLogged(Event):
    """IMEX has printed something. It does so when something happens, which is the time to ask."""

    version: str = ""
    about_links: bool = False
    import_errors: int = 0
    last_import_error: str = ""

    def apply(self, state: State) -> None:
        if self.import_errors:
            state.import_errors += self.import_errors
            fault = Problem("import-failed", f"IMEX logged: {self.last_import_error}")
            state.incidents.note(fault, state.wall, self.import_errors)
        if not (run := state.run):
            return
        if self.version:  # the package may have been upgraded since we asked
            state.version = run.version = self.version
        if not state.serving:
            state.ask_by(Question.STATE, state.now + _QUICKEST_QUERY)
        if self.about_links:
            state.ask_by(Question.LINKS, state.now + run.link_pause)

    def is_news(self, state: State) -> bool:
        return bool(self.version or self.import_errors)


def real_addresses(hosts: dict[str, str]) -> dict[str, str]:
    """Without the unused slots."""
    return {name: address for name, address in hosts.items() if address != NOWHERE}


def _note_signal_arrival(run: Run, asked_at: float, now: float) -> None:
    """An IMEX that answers a query made after the signal has had the CPU to take the signal."""
    if run.signal_under_way and asked_at > run.signalled_at:
        run.signal_under_way, run.signalled_at = False, now
