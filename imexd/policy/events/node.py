"""Events about time, the GPUs, the peers and the files, and about what has been reported."""

from imexd.common.pacing import doubling
from imexd.common.problem import Problem
from imexd.common.records import Json
from imexd.nvidia.fabric.verdict import Reading
from imexd.nvidia.imex import version
from imexd.peers.model import Candidate, View
from imexd.policy import memory
from imexd.policy.events.base import Event, Reply
from imexd.policy.state import Call, Question, State, same_launch

_LONGEST_FABRIC_RETRY = 10  # a node that still waits for its fabric keeps a whole rack waiting
_INTERVAL_WHILE_MOVING = 5
_VERSION_MAX_AGE = 30


class Woke(Event):
    """A turn of the loop begins."""

    now: float
    wall: float
    late: bool = False  # the supervisor was frozen or had no CPU

    def apply(self, state: State) -> None:
        state.now, state.wall = self.now, self.wall
        if not self.late:
            return
        # Anything may have happened meanwhile, so every count towards a stop starts again.
        state.fabric.streak, state.nodes_changed_at = None, self.now
        if state.failing_since is not None:
            state.failing_since = self.now
        if run := state.run:
            run.answers.restart_silence(self.now)
            run.answers.state_since, run.jobs = self.now, None
            state.calls.pop(Question.JOBS, None)
            if run.outdated_since is not None:
                run.outdated_since = self.now

    def is_news(self, state: State) -> bool:
        return self.late


class Asked(Event):
    call: Call

    def apply(self, state: State) -> None:
        state.due.pop(self.call.question, None)
        state.calls[self.call.question] = self.call
        if self.call.question is Question.STATE and state.run:
            state.run.answers.note_query(state.now)

    def is_news(self, state: State) -> bool:
        return False


class FabricRead(Reply):
    reading: Reading

    def take(self, state: State) -> None:
        fabric, rest = state.fabric, state.settings.fabric_interval
        before = fabric.clique
        fabric.take(self.reading, state.now, interval=rest, expected=state.settings.expect_fabric)
        if fabric.clique != before:
            # The driver and IMEX may have been installed while the node waited for its fabric.
            if state.version and state.now < state.version_read_at + _VERSION_MAX_AGE:
                _apply_for_slot(state)
            elif Question.VERSION not in state.calls:
                state.ask_by(Question.VERSION, state.now)
        if fabric.streak:
            rest = min(rest / 2, _INTERVAL_WHILE_MOVING)
        elif fabric.bad_readings:
            longest = rest if fabric.clique else min(rest, _LONGEST_FABRIC_RETRY)
            rest = doubling(1, longest, fabric.bad_readings - 1)
        state.due[Question.FABRIC] = state.now + rest

    def is_news(self, state: State) -> bool:
        return self.reading != state.gpus or bool(state.fabric.streak)


class VersionRead(Reply):
    version: str | Problem

    def take(self, state: State) -> None:
        found = self.version
        if isinstance(found, Problem):
            # A mount cannot appear in a running container, but a driver can under its root.
            may_appear = state.has_started or state.settings.driver_root
            if found.code == "missing-binary" and state.fabric.clique and not may_appear:
                state.fatal = found
                return
        elif found:
            state.version, state.version_read_at = found, state.now
        _apply_for_slot(state)


def _apply_for_slot(state: State) -> None:
    fabric = state.fabric
    state.version = state.version or (state.gpus.driver if state.gpus else "")
    if fabric.clique and (not state.candidate or state.candidate.clique != fabric.clique):
        state.candidate = Candidate(fabric.clique, fabric.tray, version.takes_names(state.version))


class ViewChanged(Event):
    view: View
    given_file: str = ""  # the file that the source reads, if it reads one

    def apply(self, state: State) -> None:
        if self.given_file != state.given_file:
            return  # from a source that has been replaced
        before, view, state.view = state.view, self.view, self.view
        if view.given_signature != before.given_signature:  # our own look at the file is older
            state.given_file_seen = None
            state.calls.pop(Question.GIVEN_FILE, None)
        run, roster = state.run, view.roster
        if not roster or view.stale:
            # Waiting for others is not our failure, and what they bring is worth a try at once.
            state.failing_since, state.retry_at = None, 0
        if roster and (not before.roster or before.roster.nodes != roster.nodes):
            state.nodes_changed_at = state.now
        if not run or not roster:
            return
        if same_launch(roster, run.roster):
            run.roster, run.outdated_since, run.waiting_for_job_since = roster, None, None
            if not view.stale:
                run.given_signature = view.given_signature
        elif run.outdated_since is None:
            run.outdated_since = state.now
        run.links.update(state.members or roster, run.roster, run.version, state.now)
        if not run.links.all_connected:
            state.ask_by(Question.LINKS, state.now + run.link_pause)


class ConfigRead(Event):
    given_file: str

    def apply(self, state: State) -> None:
        state.configured_nodes_file = self.given_file


class HistoryRead(Event):
    past: Json

    def apply(self, state: State) -> None:
        memory.recall_history(state, self.past)


class Troubled(Event):
    """All that is wrong with one part of the supervisor just now. Each becomes a warning."""

    part: str
    problems: tuple[Problem, ...]

    def apply(self, state: State) -> None:
        state.troubles[self.part] = self.problems

    def is_news(self, state: State) -> bool:
        return self.problems != state.troubles.get(self.part, ())


class FreshReadingsWanted(Event):
    """`imexd wait` has been asking since then."""

    since: float

    def apply(self, state: State) -> None:
        state.asked_for_fresh_at = max(state.asked_for_fresh_at, self.since)

    def is_news(self, state: State) -> bool:
        return False


class Judged(Event):
    """What the supervisor is about to report."""

    ready: bool
    usable: bool
    faults: tuple[Problem, ...] | None  # None: a supervisor that has just taken over cannot tell

    def apply(self, state: State) -> None:
        state.prepared = None  # a start that did not follow at once would be out of date
        if self.ready:
            state.outage = None
            if state.time_to_ready is None:
                state.time_to_ready = round(state.now - state.began_at, 3)
        if self.faults is None:
            return
        if not self.usable:
            state.was_unusable |= state.usable_since is not None
            state.usable_since = None
        elif state.usable_since is None and state.run and not state.run.links.reconnecting:
            state.usable_since = state.now  # links that are still coming up do not count yet
        state.incidents.follow(filter(None, [*self.faults, state.outage]), state.wall)
