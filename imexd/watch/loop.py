"""One turn: apply the events, decide, act, ask, report.

A turn touches no file and waits for nothing but the holder's socket, so a virtual clock can run it.
"""

import json
import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import structlog

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import compact, versioned
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.peers import saved
from imexd.policy import describe, memory
from imexd.policy.decide import Action, Decision, decide, has_fresh_readings, questions
from imexd.policy.events.base import Event
from imexd.policy.events.node import Asked, HistoryRead, Judged, Troubled, Woke
from imexd.policy.events.runs import HolderLost, HolderSaid
from imexd.policy.state import LEEWAY, Call, Question, State
from imexd.status.current import STATUS_FILE
from imexd.status.model import Status, Verdicts
from imexd.watch.holder_link import Holder
from imexd.watch.keeper import Disk, Keeper
from imexd.watch.narrator import Narrator
from imexd.watch.reports import Reports

log = structlog.get_logger()

_ENDINGS = Action.EXIT, Action.GIVE_UP, Action.AWAIT_NEW_HOLDER


class World(NamedTuple):
    runtime: Runtime
    holder: Holder
    wake: Callable[[], None]  # asks for a turn, from any thread


def history_path(settings: Settings) -> Path:
    beside = saved.path_for(settings)
    return settings.history_file or beside.with_name(beside.name.replace("saved", "history"))


class Loop(ABC):
    """Whoever runs it answers each call in `state.calls` by posting its reply."""

    observing: bool

    def __init__(self, settings: Settings, world: World, disk: Disk, began_at: float) -> None:
        self.settings, self._world, self._disk = settings, world, disk
        self._name = settings.node_name or os.uname().nodename
        self._events: deque[Event] = deque()
        self.state = State(
            settings, world.runtime.now(), world.runtime.wall(), began_at, self.observing
        )
        if record := world.holder.greeting["record"]:
            memory.adopt(self.state, json.loads(record))
        self.decision: Decision | None = None
        self.api_errors: Mapping[str, int] = {}
        self.reports, self._narrator = Reports(world.holder), Narrator(self.state.run)
        shared = self.state.began_at, disk, world.runtime, self.post
        self._status_keeper = Keeper("writing status.json", 2, *shared)
        self._history_keeper = Keeper("writing the history", 10, *shared)
        self._keepers = [self._status_keeper, self._history_keeper]
        if not self.state.history_read:
            self._history_keeper.run_errand(self._read_history)
        self._has_news = True
        self._outlook: tuple[object, ...] = ()
        self._turn_at = math.inf

    def post(self, event: Event) -> None:
        self._events.append(event)
        self._world.wake()

    def hear(self, message: wire.Message) -> None:
        """Turn a message from the holder into events."""
        if message["is"] != "state":
            return
        trouble = message["folder_trouble"]
        fix = "make the state folder writable and give it free space; `imexd probe` is still right"
        problems = (Problem("unwritable", f"cannot keep {trouble}", fix),) if trouble else ()
        self.post(Troubled("holder", problems))
        self.post(HolderSaid(bool(message["closing"]), int(message["restarts"])))

    def lose_holder(self) -> None:
        self.post(HolderLost())

    def turn(self) -> float | None:
        """Returns when it wants its next turn, if no event comes; or None if its work is done."""
        state, runtime = self.state, self._world.runtime
        now = runtime.now()
        self._apply(Woke(now, runtime.wall(), late=now > self._turn_at + LEEWAY))
        stalls = (keeper.stall(now) for keeper in self._keepers)
        self._apply(Troubled("stalls", tuple(filter(None, stalls))))
        while self._events:
            self._apply(self._events.popleft())
        while (decision := self._decide()).action not in (None, *_ENDINGS):
            self._act(decision)
        for question, at in questions(state, decision.stop).items():
            if at <= now:
                self._ask(question)
        self._report(decision)
        self.reports.send(state, decision)
        times = decision.wake_at, self.reports.beat_at, *questions(state, decision.stop).values()
        self.decision, self._turn_at = decision, min(times)
        return None if decision.action else self._turn_at

    def finish(self) -> None:
        """Call it once: after the last turn, or to make way for another supervisor."""
        for within in (0, 0.5):  # so that all of them write their last files side by side
            for keeper in self._keepers:
                keeper.close(within)

    @property
    def latest(self) -> Verdicts | None:
        """The last report, unless it has expired."""
        return self.reports.latest if self._world.runtime.now() < self.reports.valid_until else None

    def can_answer_wait(self, since: float) -> bool:
        """False while readings that `imexd wait` needs are still to come."""
        return bool(self.latest) and (
            not self.state.serving or has_fresh_readings(self.state, since)
        )

    def _decide(self) -> Decision:
        return decide(self.state)

    def _act(self, decision: Decision) -> None:
        """The one action that only looks. The supervisor adds the others."""
        assert decision.action is Action.LOOK_AT_GIVEN_FILE
        self._ask(Question.GIVEN_FILE)

    @abstractmethod
    def _publish(self, decision: Decision, status: Status) -> None:
        """Give the status to `self.reports`, and to whoever else wants it."""

    def _apply(self, event: Event) -> None:
        if event.is_news(self.state):
            self._has_news = True
            log.debug("event", what=type(event).__name__, fields=vars(event))
        event.apply(self.state)

    def _ask(self, question: Question) -> Call:
        log.debug("asking", question=question.name)
        self._apply(Asked(call := Call(question, self.state.now)))
        return call

    def _report(self, decision: Decision) -> None:
        state = self.state
        warnings, catching_up = describe.warnings(state, decision), describe.is_catching_up(state)
        # What time alone can change. With no news and none of these changed, the status stands.
        timed = state.link_readings is None, describe.is_steadily_usable(state), catching_up
        outlook = decision.phase, decision.reason, decision.check, warnings, *timed
        if not self._has_news and outlook == self._outlook:
            return
        self._has_news, self._outlook = False, outlook
        status = describe.status(state, decision, warnings, self._name, os.getpid())
        faults = None if catching_up else describe.faults(state, decision, warnings)
        Judged(decision.ready, status["usable"], faults).apply(state)
        status["incidents"], status["time_to_ready"] = state.incidents.entries, state.time_to_ready
        status["incident_counts"] = dict(state.incidents.counts)
        if decision.action is not Action.GIVE_UP:  # that is logged last, as an error
            self._narrator.decision(decision)
        self._narrator.warnings(warnings)
        self._publish(decision, status)
        self._want_files()

    def _want_files(self) -> None:
        if text := self.reports.text:
            path = self.settings.state_dir / STATUS_FILE
            self._status_keeper.want(str(path), text, lambda: self._write_status(path, text))
        # If the holder is lost, the file goes on saying that IMEX runs, so the loss gets counted.
        if self.state.history_read and not self.state.holder_lost:
            history = compact(memory.history(self.state))
            self._history_keeper.want_text(
                str(history_path(self.settings)), history, "IMEXD_HISTORY_FILE"
            )

    def _write_status(self, path: Path, text: str) -> bool:
        try:
            return self._disk.replace(str(path), text, "IMEXD_STATE_DIR")
        except ImexdError:
            self._disk.remove(path)  # an outdated file would lie
            raise

    def _read_history(self) -> Event:
        text = self._disk.read(history_path(self.settings))
        return HistoryRead(versioned(text, memory.FORMAT) or {})
