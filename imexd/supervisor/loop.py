"""The loop: apply the events, decide, act, report. It never waits, so any clock can run it."""

import json
import math
import os
import signal
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import structlog

from imexd.common.problem import ImexdError
from imexd.common.records import compact, versioned
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.holder.wire import BEAT
from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex.config import Config
from imexd.nvidia.tools import IMEX
from imexd.peers import saved
from imexd.peers.model import Candidate
from imexd.status import published
from imexd.supervisor.connect import connect
from imexd.supervisor.effects.files import FileKeeper, Running, Wanted, history_path
from imexd.supervisor.effects.holder import HolderLink
from imexd.supervisor.effects.machine import Machine
from imexd.supervisor.effects.narrator import Narrator
from imexd.supervisor.effects.reports import Reports
from imexd.supervisor.policy import describe, events, memory
from imexd.supervisor.policy.apply import apply, is_routine
from imexd.supervisor.policy.decide import Action, Decision, decide, questions
from imexd.supervisor.policy.events import Event, Question
from imexd.supervisor.policy.state import State

if TYPE_CHECKING:
    from imexd.kube.api import Api

log = structlog.get_logger()

_LATE = 1  # a turn that comes this much after its time has been frozen or starved
_BEAT_LEEWAY = 0.1  # a beat shares any turn this close to its time: waking is most of an idle cost
_FAREWELL = 3  # how long a stop waits for the API server


class World(NamedTuple):
    """All that a supervisor touches."""

    runtime: Runtime
    holder: HolderLink
    machine: Machine
    ask: Callable[[Question], None]  # has a watcher find out, and post the answer
    wake: Callable[[], None]  # asks for a turn, from any thread
    api: "Api | None" = None


class Supervisor:
    def __init__(
        self, settings: Settings, config: Config | None, world: World, began_at: float
    ) -> None:
        """`config` is None if it is spoilt, which only an adopted IMEX can bear."""
        self._settings, self._world = settings, world
        self._events: deque[Event] = deque()
        self._name, self._pod = (
            settings.node_name or os.uname().nodename,
            saved.pod_identity(settings),
        )
        self._saved = world.machine.load_saved()
        state = self.state = self._recall(began_at)
        given_file = config.given_nodes_file if config else None
        if not config and state.run and state.run.launch.given_nodes_file:
            given_file = Path(state.run.launch.given_nodes_file)
        self._source, self._publisher, self.api_errors = connect(
            settings,
            given_file,
            world.runtime,
            self._saved,
            state.view.roster,
            lambda view: self.post(events.ViewChanged(view)),
            lambda problem: self.post(events.Troubled("outbox", (problem,) if problem else ())),
            world.api,
        )
        self._files = FileKeeper(settings, config, world.machine, world.runtime, self.post)
        self._narrator = Narrator(self._publisher, state.run)
        self.reports = Reports(settings, world.holder, world.machine, str(given_file or ""))
        self.decision: Decision | None = None
        self._has_fabric: bool | None = None
        self._joined: Candidate | None = None
        self._has_news = True
        self._reported: tuple[object, ...] = ()
        self._beat_at, self._turn_at = 0.0, math.inf

    def post(self, event: Event) -> None:
        self._events.append(event)
        self._world.wake()

    def turn(self) -> float | None:
        """Returns when it wants its next turn, if no event comes; or None if its work is done."""
        state, now = self.state, self._world.runtime.now()
        self._apply(events.Woke(self._world.runtime.wall(), now > self._turn_at + _LATE), now)
        if self._beat_at - _BEAT_LEEWAY <= now:
            self._beat(now)
        while self._events:
            self._apply(self._events.popleft(), now)
        decision = decide(state, self._settings, now)
        while decision.action not in (None, Action.EXIT, Action.GIVE_UP):
            self._act(decision, now)
            decision = decide(state, self._settings, now)
        self._follow_fabric()
        wake_at = decision.wake_at
        for question, at in questions(state).items():
            if at <= now:
                self._apply(events.Asked(question), now)
                self._world.ask(question)
                wake_at = min(wake_at, now + self._settings.ctl_timeout)
            else:
                wake_at = min(wake_at, at)
        if wake_at > self._beat_at + _BEAT_LEEWAY:
            wake_at = self._beat_at
        if self._has_news or self._outlook(decision, now) != self._reported:
            self._report(decision, now)
            self._has_news, self._reported = False, self._outlook(decision, now)
        self.decision, self._turn_at = decision, wake_at
        return None if decision.action else wake_at

    def leave(self) -> None:
        """For good: IMEX has ended."""
        self._source.close(max(0.3, min(_FAREWELL, self._settings.stop_timeout)))
        self._publisher.close(1)
        self._files.close(0.5)

    def detach(self) -> None:
        """Another supervisor will follow, and nobody should notice."""
        self._publisher.detach(1)
        self._files.close(0.5)

    def _recall(self, began_at: float) -> State:
        settings, world, now = self._settings, self._world, self._world.runtime.now()
        same_pod = self._saved.pod_uid == self._pod
        seen = self._saved.clique if same_pod and self._saved.clique else None
        state = State(FabricHistory(settings.expect_fabric, seen), began_at, watching_since=now)
        state.has_started = same_pod and self._saved.roster is not None
        if record := world.holder.greeting["record"]:
            memory.adopt(state, json.loads(record), now)
        elif past := versioned(world.machine.read(history_path(settings)), memory.FORMAT):
            memory.recall_history(state, past, self._pod, world.runtime.wall())
        return state

    def _apply(self, event: Event, now: float) -> None:
        if not is_routine(self.state, event):
            self._has_news = True
            log.debug("event", what=event)
        apply(self.state, event, self._settings, now)
        if self.state.run and isinstance(event, events.HolderSaid):
            self._narrator.daemon(self.state.run)  # this turn's next event may be its end

    def _outlook(self, decision: Decision, now: float) -> tuple[object, ...]:
        """All that a report holds and that time alone can change."""
        timed = describe.is_catching_up, describe.is_steadily_usable
        return decision.phase, decision.reason, decision.check, *(f(self.state, now) for f in timed)

    def _beat(self, now: float) -> None:
        self._beat_at = now + BEAT
        self._world.holder.send("beat")
        if self.reports.latest:
            self.reports.keep_status_file()
        problems = self.reports.problems + self._files.stall(now)
        if problems != self.state.troubles.get("disk", ()):
            self._apply(events.Troubled("disk", problems), now)

    def _act(self, decision: Decision, now: float) -> None:
        """Each order goes to the holder with the record of it, so a successor knows of both."""
        state, holder = self.state, self._world.holder
        if decision.action is Action.PREPARE:
            assert state.roster
            self._apply(events.Asked(Question.LAUNCH), now)
            self._files.prepare(
                state.roster, state.view.given_signature, skip_recovery=state.skips_recovery
            )
        elif decision.action is Action.START:
            assert state.prepared
            try:
                command = self._world.machine.command(IMEX, "-c", state.prepared.launch.config_path)
            except ImexdError as error:
                self._apply(events.NotPrepared(error.problem), now)
                return
            self._apply(events.Started(), now)
            holder.start(command, self._settings.stop_timeout, compact(memory.record(state)))
        elif decision.action is Action.SIGNAL:
            self._apply(events.Signalled(), now)
            holder.signal(signal.SIGUSR1, compact(memory.record(state)))
            log.info("asked nvidia-imex to resolve names and read TLS files again")
        elif stop := decision.stop:
            self._apply(events.Stopping(stop.cause, stop.reason), now)
            delay, grace = stop.timing(self._settings)
            holder.stop(delay, grace, record := compact(memory.record(state)))
            if delay:  # it writes its verbose log, which is the only witness of a hang
                holder.signal(signal.SIGHUP, record)

    def _follow_fabric(self) -> None:
        fabric, candidate = self.state.fabric, self.state.candidate
        if fabric.seen or fabric.expected or not fabric.unread:
            has_fabric = fabric.reading.verdict is not Verdict.NO_FABRIC
            if has_fabric != self._has_fabric:
                self._has_fabric = has_fabric
                self._source.prepare(has_fabric=has_fabric)
        if candidate and candidate != self._joined:
            self._joined = candidate
            log.info("joining", clique=candidate.clique, tray=candidate.tray)
            self._source.join(candidate)

    def _report(self, decision: Decision, now: float) -> None:
        state, run = self.state, self.state.run
        warnings, usable = describe.warnings(state, decision), describe.is_usable(state, decision)
        catching_up = describe.is_catching_up(state, now)
        faults = None if catching_up else describe.faults(state, decision, warnings)
        self._apply(events.Reported(decision.ready, usable, faults), now)
        status = describe.status(
            state,
            decision,
            warnings,
            self._name,
            os.getpid(),
            self._settings.http and self._settings.http[1],
        )
        self._files.want(self._wanted_files())
        self._source.keep(run.roster if run and not run.stop_reason else None)
        if run:
            self._narrator.daemon(run)
        if decision.action is not Action.GIVE_UP:  # that is logged last, as an error
            self._narrator.decision(decision)
        self._narrator.warnings(warnings)
        if state.fabric.unread and not run and not decision.action and catching_up:
            return  # the last supervisor's verdict stands until there is a better one
        self.reports.report(state, status, memory.record(state), check=decision.check)
        if not catching_up:
            self._source.set_serving(decision.check)
            self._publisher.publish(published.from_status(status, self._settings.domain_name))
            self._publisher.set_usable(describe.is_steadily_usable(state, now))

    def _wanted_files(self) -> Wanted:
        state, run, running = self.state, self.state.run, None
        if run and not run.stop_reason:
            running = Running(run.launch, run.roster, run.skips_recovery, bool(run.state))
            self._saved = saved.Saved(self._pod, run.roster.clique, run.roster)
        elif (clique := state.fabric.clique) and self._saved.pod_uid in ("", self._pod):
            earlier = self._saved.roster if self._saved.clique == clique else None
            self._saved = saved.Saved(self._pod, clique, earlier)
        # An earlier pod's map must not pass for ours.
        place = self._saved if state.fabric.clique and self._saved.pod_uid == self._pod else None
        return Wanted(running, place, memory.history(state, self._pod))
