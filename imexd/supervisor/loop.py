"""The loop: gather what is known, decide, act, report."""

import signal
import time
from collections.abc import AsyncIterator

import anyio
import anyio.abc
import structlog

from imexd.nvidia import calls, tools
from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex import version
from imexd.nvidia.imex.config import Config
from imexd.pacing import doubling
from imexd.peers import saved
from imexd.peers.model import Candidate, PeerSource
from imexd.problem import ImexdError, Problem
from imexd.process.children import Children
from imexd.process.spawn import Child
from imexd.report.publisher import Publisher
from imexd.settings import Settings
from imexd.status import published
from imexd.status.folder import BEAT
from imexd.status.reporter import Reporter
from imexd.supervisor.daemon import DaemonWatch
from imexd.supervisor.narrator import Narrator
from imexd.supervisor.policy.decide import Action, Decision, decide, grace
from imexd.supervisor.policy.describe import Describer
from imexd.supervisor.policy.state import Node
from imexd.supervisor.upkeep import Upkeep
from imexd.supervisor.wakeup import Wakeup

log = structlog.get_logger()

# How long a stop waits for the API server, counted from SIGTERM, if IMEX itself is quicker.
_FAREWELL = 3
_LONGEST_FABRIC_RETRY = 10
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        config: Config,
        remembered: saved.Saved,
        source: PeerSource,
        publisher: Publisher,
        children: Children,
        reporter: Reporter,
        wakeup: Wakeup,
    ) -> None:
        self._settings, self._source, self._children = settings, source, children
        self._reporter, self._wakeup = reporter, wakeup
        same_pod = remembered.pod_uid == saved.pod_identity(settings)
        seen = remembered.clique if same_pod and remembered.clique else None
        self._node = Node(FabricHistory(settings.expect_fabric, seen))
        self._node.has_started = same_pod and remembered.roster is not None
        self._narrator, self._publisher = Narrator(publisher), publisher
        self._upkeep = Upkeep(settings, config, remembered, self._narrator)
        self._describer = Describer(settings, reporter.started_at)
        self._watch: DaemonWatch | None = None
        self._fatal: Problem | None = None
        self._leave_by = 0.0

    async def run(self, early_smi: Child | None) -> Problem | None:
        """Supervise until told to stop. Returns the fault, if one made it impossible to go on."""
        if self._node.fabric.seen or self._settings.expect_fabric:
            self._source.prepare(has_fabric=True)
        with anyio.open_signal_receiver(*_STOP_SIGNALS) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow_signals, signals)
                tasks.start_soon(self._follow_fabric, early_smi)
                tasks.start_soon(self._tick)
                await self._supervise(tasks)
                tasks.cancel_scope.cancel()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # a second one must not spoil the exit status
        self._source.close(max(0.3, self._leave_by - time.monotonic()))
        self._publisher.close(0.5)
        return self._fatal

    async def _supervise(self, tasks: anyio.abc.TaskGroup) -> None:
        node = self._node
        while True:
            now = time.monotonic()
            self._take_view(now)
            self._upkeep.follow_peers(node)
            decision = decide(node, self._settings, now)
            if not decision.ready:
                self._reporter.drop_readiness()  # before anything is done to the daemon
            if decision.action in (None, Action.EXIT, Action.GIVE_UP):
                self._report(decision)
                if decision.action:
                    self._fatal = (
                        decision.reason if decision.action is Action.GIVE_UP else self._fatal
                    )
                    return
                await self._wakeup.wait(decision.wake_at - time.monotonic())
            else:
                self._act(decision, tasks, now)

    def _take_view(self, now: float) -> None:
        if (view := self._source.view) is not self._node.view:
            self._node.saw(view, now)
            if self._watch and self._node.run and not self._node.run.links.all_connected:
                self._watch.recheck_links()

    def _act(self, decision: Decision, tasks: anyio.abc.TaskGroup, now: float) -> None:
        node = self._node
        if decision.action is Action.START:
            self._start(tasks, now)
            return
        assert self._watch
        assert node.run
        child = self._watch.child
        if decision.action is Action.SIGNAL:
            child.send(signal.SIGUSR1, group=False)
            node.run.signalled(time.monotonic())
            log.info("asked nvidia-imex to resolve names and read TLS files again")
            self._watch.recheck_links()
        elif decision.action is Action.STOP:
            assert decision.cause
            child.send(signal.SIGTERM)
            child.send(signal.SIGCONT)  # a stopped process cannot act on SIGTERM
            node.stopping(
                decision.cause, decision.reason, now + grace(decision.cause, self._settings)
            )
        else:
            child.send(signal.SIGKILL)
            node.run.killed = True
            log.warning("nvidia-imex did not stop in time and was killed", pid=child.pid)

    def _start(self, tasks: anyio.abc.TaskGroup, now: float) -> None:
        node, roster = self._node, self._node.roster
        assert roster
        try:
            self._upkeep.before_start(roster, skip_recovery=node.skips_recovery)
            child = self._children.spawn(
                tools.command(
                    self._settings.driver_root, tools.IMEX, "-c", str(self._upkeep.config.path)
                )
            )
        except ImexdError as error:
            node.could_not_start(error.problem, now)
            return
        run = node.started(roster, now)
        self._watch = DaemonWatch(
            node, run, child, self._upkeep.config, self._settings, self._children, self._wakeup.set
        )
        tasks.start_soon(self._watch.until_exit)
        log.info("nvidia-imex started", pid=child.pid, version=node.version, slot=roster.me.slot)

    def _report(self, decision: Decision) -> None:
        node, pid = self._node, self._watch.child.pid if self._watch else None
        self._upkeep.remember(node)
        warnings = [*self._upkeep.warnings, *self._reporter.warnings]
        status = self._describer.status(node, decision, pid, warnings)
        self._narrator.decision(decision)
        self._narrator.warnings(status["warnings"])
        self._reporter.report(
            status, check=decision.check, given_signature=node.view.given_signature
        )
        unsettled = node.run.links.unsettled if node.run else ()
        self._source.set_serving(decision.check)
        self._publisher.publish(published.from_status(status, unsettled))

    def _shut_down(self) -> None:
        if not self._node.shutting_down:
            self._node.shutting_down = True
            self._leave_by = time.monotonic() + min(_FAREWELL, self._settings.stop_timeout)
            self._wakeup.set()

    async def _follow_signals(self, signals: AsyncIterator[signal.Signals]) -> None:
        async for _ in signals:
            self._shut_down()

    async def _follow_fabric(self, early: Child | None) -> None:
        node, retries = self._node, 0
        while True:
            clique = node.fabric.clique
            node.fabric = node.fabric.after(
                await calls.read_fabric(self._children, self._settings, early)
            )
            early = None
            self._wakeup.set()
            self._source.prepare(has_fabric=node.fabric.reading.verdict is not Verdict.NO_FABRIC)
            if node.fabric.clique and node.fabric.clique != clique:
                await self._join(node.fabric.clique)
            interval = self._settings.fabric_interval
            if node.fabric.settled:
                retries = 0
            else:
                # A node that is still waiting for its fabric keeps a whole rack waiting.
                longest = interval if node.fabric.clique else min(interval, _LONGEST_FABRIC_RETRY)
                retries = 0 if node.fabric.reading.clique else retries
                interval, retries = doubling(1, longest, retries), retries + 1
            await anyio.sleep(interval)

    async def _join(self, clique: str) -> None:
        node = self._node
        try:
            node.version = (
                await calls.read_version(self._children, self._settings)
                or node.fabric.reading.driver
            )
        except ImexdError as error:
            if not node.has_started:  # mounts do not appear in a running container
                self._fatal = error.problem
                self._shut_down()
                return
        log.info("joining", clique=clique, tray=node.fabric.tray, imex_version=node.version)
        self._source.join(Candidate(clique, node.fabric.tray, version.takes_names(node.version)))

    async def _tick(self) -> None:
        while True:
            self._reporter.beat()
            run = self._node.run
            if (run and self._upkeep.tick(run, self._node.version)) or self._reporter.warnings:
                self._wakeup.set()
            await anyio.sleep(BEAT)
