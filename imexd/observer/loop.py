"""The observer's loop. Where the supervisor would stop IMEX, it records an incident."""

import time
from functools import partial

import anyio

from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.holder import ports, wire
from imexd.nvidia.imex.config import StockConfig
from imexd.observer.finder import Finder
from imexd.peers.file.source import FilePeers
from imexd.policy.answers import Inspection
from imexd.policy.decide import Action, Decision, has_fresh_readings, while_running
from imexd.policy.events.node import FreshReadingsWanted, ViewChanged
from imexd.policy.events.observed import WouldRestart
from imexd.policy.proofs import Proof
from imexd.policy.state import Run
from imexd.status.model import Status
from imexd.watch import realtime
from imexd.watch.holder_link import Holder, HolderLink
from imexd.watch.keeper import Disk
from imexd.watch.loop import Loop, World
from imexd.watch.watchers import inspection_from

_UNSETTLED = "fabric-unread", "joining", "imex-starting"
_TIME_TO_SETTLE = 15  # from nvidia-smi's answer, which has a timeout of its own


class Observer(Loop):
    observing = True

    def __init__(self, settings: Settings, stock: StockConfig, world: World) -> None:
        super().__init__(settings, world, Disk(), world.runtime.now())
        state, post = self.state, self.post
        state.configured_nodes_file = str(stock.nodes_file)
        changed = partial(ViewChanged, given_file=state.given_file)
        self._source = FilePeers(
            settings, stock.nodes_file, world.runtime, state.view.roster, lambda v: post(changed(v))
        )
        self._finder = Finder(settings, stock, state, world.runtime, post)
        self._keepers.append(self._finder)
        self._recorded: Proof | None = None
        self._crashes_recorded = state.failures
        self._cpu_wait = ports.CpuWait()

    async def inspect(self, run: Run) -> Inspection:
        pid, port = run.pid or 0, run.launch.command_port
        return inspection_from(ports.inspect(pid, port) | self._cpu_wait.read(pid, self.state.now))

    def _decide(self) -> Decision:
        decision, state = super()._decide(), self.state
        if state.failures > self._crashes_recorded and state.failure:
            self._apply(WouldRestart(state.failure))
        self._crashes_recorded = state.failures
        if not decision.stop:
            self._recorded = None
        if decision.action is not Action.STOP:
            return decision
        assert decision.stop
        assert state.run
        if decision.stop.proof != self._recorded:
            self._recorded = decision.stop.proof
            self._apply(WouldRestart(decision.stop.proof.reason))
        return while_running(state, state.run, decision.stop)

    def _publish(self, decision: Decision, status: Status) -> None:
        state = self.state
        if state.candidate:
            self._source.join(state.candidate)
        self._source.keep(state.run.roster if state.run else None)
        self._finder.look_as(state.members)
        self.reports.set(state, decision, status, wire.NO_DAEMON, "")


async def observe(settings: Settings, stock: StockConfig, link: HolderLink) -> Observer:
    """As a service, until it is replaced or told to stop."""
    wakeup = realtime.Wakeup()
    observer = Observer(settings, stock, World(Runtime(), link, wakeup.set))
    observer.hear(link.greeting)
    turns = partial(realtime.take_turns, observer, wakeup, observer.inspect, {}, dict)
    await realtime.serve(observer, link, observer.hear, turns)
    return observer


async def observe_once(settings: Settings, stock: StockConfig) -> Observer:
    """Until every reading has been made, and any broken link has had its time to come back."""
    wakeup, began = realtime.Wakeup(), time.monotonic()
    observer = Observer(settings, stock, World(Runtime(), Holder(), wakeup.set))
    observer.post(FreshReadingsWanted(began))

    def end_if_settled() -> None:
        state, run = observer.state, observer.state.run
        if state.fabric.latest:
            scope.deadline = min(scope.deadline, time.monotonic() + _TIME_TO_SETTLE)
        if not observer.decision or observer.decision.reason.code in _UNSETTLED:
            return
        if not (run and state.serving) or (
            has_fresh_readings(state, began) and not run.links.reconnecting
        ):
            scope.cancel()

    with anyio.CancelScope() as scope:
        await realtime.take_turns(observer, wakeup, observer.inspect, {}, dict, end_if_settled)
    return observer
