"""The supervisor's loop: it carries out the policy's actions, and keeps the cluster informed."""

import contextlib
import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import compact
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex import failures
from imexd.nvidia.imex.config import Config
from imexd.nvidia.imex.log import DaemonLog, last_errors
from imexd.peers import saved
from imexd.peers.model import Candidate, View
from imexd.policy import describe, memory
from imexd.policy.decide import Action, Decision
from imexd.policy.events.base import Event
from imexd.policy.events.node import Troubled, ViewChanged
from imexd.policy.events.running import ImexLogged, Signalled
from imexd.policy.events.runs import RunSeen, Started, Stopping
from imexd.policy.proofs import Hung, Proof
from imexd.policy.state import Question
from imexd.process.spawn import CANNOT_EXECUTE_FIX
from imexd.status import published
from imexd.status.model import Cause, Phase, Status
from imexd.supervisor.connect import connect
from imexd.supervisor.imex_files import ImexFiles, Running
from imexd.supervisor.machine import Machine
from imexd.watch.loop import Loop, World

if TYPE_CHECKING:
    from imexd.kube.api import Api

log = structlog.get_logger()

_TIME_TO_LEAVE = 3  # how long a stop waits for the API server
_TIME_TO_WRITE_ITS_LOG, _HANG_GRACE = 0.5, 1


class Supervisor(Loop):
    observing = False

    def __init__(
        self,
        settings: Settings,
        config: Config | None,
        world: World,
        machine: Machine,
        began_at: float,
        api: "Api | None" = None,
    ) -> None:
        """`config` is None if the file is faulty, which an IMEX that already runs can bear."""
        super().__init__(settings, world, machine, began_at)
        state, self._machine, self._api = self.state, machine, api
        self._pod, self._saved = settings.pod_identity, machine.load_saved()
        if self._saved.pod_uid == self._pod:  # this container has been restarted
            state.fabric.last_clique = state.fabric.last_clique or self._saved.clique or None
            state.has_started |= self._saved.roster is not None
        state.configured_nodes_file = (
            str(config.given_nodes_file or "") if config else state.given_file
        )
        self._files = ImexFiles(settings, config, state.began_at, machine, world.runtime, self.post)
        self._keepers.append(self._files)
        self._imex_log = DaemonLog()
        self._shared: dict[str, str] = {}
        self._connect()
        if last_end := world.holder.greeting["last_end"]:
            log.info(f"the last supervisor {last_end}")
        self.hear(world.holder.greeting)

    def hear(self, message: wire.Message) -> None:
        super().hear(message)
        if message["is"] == "output":
            news = self._imex_log.feed(wire.raw(message["text"]), int(message["missed"]))
            if any(news) or not self.state.serving:
                self.post(ImexLogged(*news))
        elif message["is"] == "state":
            pid, ended = int(message["pid"] or 0) or None, self._how_it_ended(message)
            spawned, killed = not message["error"], bool(message["killed"])
            self.post(RunSeen(int(message["run"]), pid, ended, spawned, killed))

    def finish(self) -> None:
        if self.decision and self.decision.action in (Action.EXIT, Action.GIVE_UP):
            self._source.close(max(0.3, min(_TIME_TO_LEAVE, self.settings.stop_timeout)))
            self._publisher.close(1)
        else:  # another supervisor follows, and keeps our place in the clique
            self._publisher.detach(_TIME_TO_LEAVE if self.state.holder_lost else 1)
        super().finish()

    def _connect(self) -> None:
        given_file = self._source_file = self.state.given_file
        self._source, self._publisher, self.api_errors = connect(
            self.settings,
            Path(given_file) if given_file else None,
            self._world.runtime,
            self._saved,
            self.state.view.roster,
            lambda view: self.post(ViewChanged(view, given_file)),
            lambda problem: self.post(Troubled("outbox", (problem,) if problem else ())),
            self._api,
        )
        self._narrator.announce = self._publisher.announce
        self._joined: Candidate | None = None

    def _how_it_ended(self, message: wire.Message) -> Problem | None:
        if message["error"]:
            return Problem("cannot-execute", message["error"], CANNOT_EXECUTE_FIX)
        if not message["exit"]:
            return None
        self._imex_log.finish()
        state = self.state
        return failures.explain(
            int(message["exit"]),
            last_errors(wire.raw(message["last_output"])),
            served=bool(state.run and state.run.was_ready),
            imex=state.version,
            driver=state.gpus.driver if state.gpus else "",
            device_problems=state.troubles.get("devices", ()),
        )

    def _apply(self, event: Event) -> None:
        super()._apply(event)
        state = self.state
        if state.run and isinstance(event, RunSeen):
            self._narrator.run(state.run)  # the next event of this turn may be its end
        if state.given_file != self._source_file:  # the next IMEX follows another nodes file
            self._source.close(0)
            super()._apply(ViewChanged(View(), state.given_file))
            self._connect()

    def _act(self, decision: Decision) -> None:
        state = self.state
        if decision.action is Action.PREPARE:
            assert state.roster
            skip = state.ended_by is Cause.RECOVERY
            self._files.prepare(self._ask(Question.LAUNCH), state.roster, skip_recovery=skip)
        elif decision.action is Action.START:
            assert state.prepared
            arguments = "\0".join(state.prepared.arguments)
            environment = "\0".join(map("=".join, state.prepared.environment.items()))
            grace = str(self.settings.stop_timeout)
            self._order(
                Started(), "start", arguments=arguments, environment=environment, grace=grace
            )
        elif decision.action is Action.SIGNAL:
            self._order(Signalled(), "signal", number=str(signal.SIGUSR1.value))
            log.info("asked nvidia-imex to resolve names and read TLS files again")
        elif decision.stop:
            self._stop(decision.stop.proof)
        else:
            super()._act(decision)

    def _stop(self, proof: Proof) -> None:
        """The only place that ends IMEX."""
        if isinstance(proof, Hung):  # SIGHUP has it write its verbose log, the only trace of a hang
            grace = str(min(_HANG_GRACE, self.settings.stop_timeout))
            self._order(Stopping(proof), "stop", delay=str(_TIME_TO_WRITE_ITS_LOG), grace=grace)
            self._world.holder.send("signal", number=str(signal.SIGHUP.value))
        else:
            self._order(Stopping(proof), "stop", delay="0", grace=str(self.settings.stop_timeout))

    def _order(self, event: Event, kind: str, **fields: str) -> None:
        """The order and the record of it are one message, so a successor finds both or neither."""
        self._apply(event)
        self._world.holder.send(kind, fields, record=compact(memory.record(self.state)))

    def _publish(self, decision: Decision, status: Status) -> None:
        state, run = self.state, self.state.run
        kept = run if run and not run.stop_reason else None
        self._source.keep(kept.roster if kept else None)
        self._follow_fabric()
        self._files.keep_for(
            Running(kept.launch, kept.roster, kept.skips_recovery) if kept else None
        )
        self._want_side_files(decision)
        if run:
            self._narrator.run(run)
        catching_up = describe.is_catching_up(state)
        if catching_up and not run and not decision.action:
            return  # on a node without a fabric, `check` keeps the last supervisor's answer
        about, query = (str(run.number), self._files.query) if run else (wire.NO_DAEMON, "")
        self.reports.set(state, decision, status, about, query)
        if not catching_up:
            self._source.set_serving(decision.check)
            self._publisher.publish(published.from_status(status, self.settings.domain_name))
            self._publisher.set_usable(describe.is_steadily_usable(state))

    def _follow_fabric(self) -> None:
        fabric, candidate = self.state.fabric, self.state.candidate
        if fabric.latest:
            self._source.prepare(has_fabric=fabric.latest.value.verdict is not Verdict.NO_FABRIC)
        if candidate and candidate != self._joined:
            self._joined = candidate
            log.info("joining", clique=candidate.clique, tray=candidate.tray)
            self._source.join(candidate)

    def _want_side_files(self, decision: Decision) -> None:
        """Files that IMEX can start without. They share the threads of other such files."""
        run, clique, earlier = self.state.run, self.state.fabric.clique, self._saved
        if run and not run.stop_reason:
            self._saved = saved.Saved(self._pod, run.roster.clique, run.roster)
        elif clique and earlier.pod_uid in ("", self._pod):
            roster = earlier.roster if earlier.clique == clique else None
            self._saved = saved.Saved(self._pod, clique, roster)
        if clique and self._saved.pod_uid == self._pod:  # an earlier pod's must not pass for ours
            path = str(saved.path_for(self.settings))
            self._history_keeper.want(
                path, self._saved, partial(self._machine.store_saved, self._saved)
            )
        # Two pods of a node share NVIDIA's folder. It is for the one whose IMEX answers.
        shared = run.launch.shared_files if run and run.answers.last_state else {}
        for path in self._shared.keys() - shared.keys():
            self._history_keeper.release(path)
        for path, text in shared.items():
            self._history_keeper.want_text(path, text, "IMEXD_NODES_FILE")
        self._shared = shared
        no_fabric = decision.phase is Phase.NO_FABRIC
        marker = self.settings.null_marker
        self._status_keeper.want(str(marker), no_fabric, partial(self._mark, marker, no_fabric))

    def _mark(self, marker: Path, no_fabric: bool) -> None:
        if no_fabric:
            with contextlib.suppress(ImexdError):  # only the shell entrypoint's probes read it
                self._machine.replace(str(marker), "", "IMEXD_NULL_MARKER")
        else:
            self._machine.remove(marker)
