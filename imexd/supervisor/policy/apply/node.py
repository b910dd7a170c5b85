"""What is learnt of the node and its peers, and what has been told of it."""

from imexd.common.pacing import doubling
from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.imex import version
from imexd.peers.model import Candidate
from imexd.supervisor.policy import events
from imexd.supervisor.policy.events import Question
from imexd.supervisor.policy.state import State, same_launch

_LONGEST_FABRIC_RETRY = 10
_SOONEST_READING, _WHILE_MOVING = 0.02, 5


def woke(state: State, event: events.Woke, _: Settings, now: float) -> None:
    state.wall_offset = event.wall - now
    if event.late:
        state.watching_since = now


def asked(state: State, event: events.Asked, _: Settings, now: float) -> None:
    state.due.pop(event.question, None)
    state.asked_at[event.question] = now


def fabric_read(state: State, event: events.FabricRead, settings: Settings, now: float) -> None:
    del state.asked_at[Question.FABRIC]
    before, rest = state.fabric.clique, settings.fabric_interval
    fabric = state.fabric = state.fabric.after(event.reading, now, rest)
    if fabric.clique != before:
        state.ask_by(Question.VERSION, now)
    if fabric.settled:
        state.fabric_retries = 0
    elif fabric.reading.clique and fabric.moving_since is not None:
        # Two blips, an interval apart, must not pass for one move.
        rest = min(fabric.moving_since + rest - now, _WHILE_MOVING)
    else:
        # A node that is still waiting for its fabric keeps a whole rack waiting.
        longest = rest if fabric.clique else min(rest, _LONGEST_FABRIC_RETRY)
        rest = doubling(1, longest, state.fabric_retries)
        state.fabric_retries += 1
    state.due[Question.FABRIC] = now + max(rest, _SOONEST_READING)


def version_read(state: State, event: events.VersionRead, settings: Settings, _: float) -> None:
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


def view_changed(state: State, event: events.ViewChanged, _: Settings, now: float) -> None:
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
        state.ask_by(Question.LINKS, now + run.link_pause)


def troubled(state: State, event: events.Troubled, _settings: Settings, _: float) -> None:
    state.troubles[event.part] = event.problems


def reported(state: State, event: events.Reported, _: Settings, now: float) -> None:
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
