"""Watch one life of the daemon: its output, its state, its links and its exit."""

import time
from collections.abc import Callable

import anyio

from imexd.nvidia import calls
from imexd.nvidia.imex import failures, ports
from imexd.nvidia.imex.config import Config
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.imex.log import DaemonLog
from imexd.pacing import doubling
from imexd.problem import ImexdError
from imexd.process.children import Children
from imexd.process.spawn import Child
from imexd.settings import USUAL_SLOTS, Settings
from imexd.supervisor.policy.state import Node, Run
from imexd.supervisor.wakeup import Wakeup

# With ctl's timeout, a hang shows within 7 s.
STATE_INTERVAL = 4
LINK_INTERVAL = 15
_PORT_POLL = 0.02
_PATIENCE_WITH_PORT = 3


class DaemonWatch:
    def __init__(
        self,
        node: Node,
        run: Run,
        child: Child,
        config: Config,
        settings: Settings,
        children: Children,
        changed: Callable[[], None],
    ) -> None:
        self.child, self.config = child, config
        self._node, self._run, self._settings = node, run, settings
        self._children, self._changed = children, changed
        self._log = DaemonLog()
        self._ask_state, self._ask_links = Wakeup(), Wakeup()
        self._port_is_ours = False

    async def until_exit(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._follow_state)
            tasks.start_soon(self._follow_links)
            status = await self._children.follow(self.child, self._output)
            tasks.cancel_scope.cancel()
            self._log.finish()
            problem = failures.explain(
                status,
                self._log.errors,
                served=self._run.was_ready,
                imex=self._node.version,
                driver=self._node.fabric.reading.driver,
            )
            self._node.exited(problem, time.monotonic())
            self._changed()

    def recheck_links(self) -> None:
        self._ask_links.set()

    def _output(self, chunk: bytes) -> None:
        self._log.feed(chunk)
        # The package may have been upgraded since we asked.
        self._node.version = self._log.version or self._node.version
        # The daemon logs when something happens to it, which is the time to ask.
        if not self._run.serving:
            self._ask_state.set()
        if b"onnect" in chunk:
            self._ask_links.set()

    async def _follow_state(self) -> None:
        run, port = self._run, self.config.command_port
        # Knocking is far cheaper than running ctl at a daemon that does not listen yet.
        with anyio.move_on_after(_PATIENCE_WITH_PORT):
            while not ports.is_open(run.roster.me.address, port):  # noqa: ASYNC110
                await anyio.sleep(_PORT_POLL)
        while True:
            answer = await self._query()
            if self._node.run is not run:
                return
            before, was_serving, failure = run.answer, run.serving, self._node.failure
            self._node.heard(answer, time.monotonic())
            if answer != before or not run.serving or failure != self._node.failure:
                self._changed()
            if run.serving and not was_serving:
                self._ask_links.set()
            if run.serving:
                await anyio.sleep(STATE_INTERVAL)
            else:
                # Often while it starts, and seldom once it has been waiting for long.
                await anyio.sleep(_PORT_POLL)
                await self._ask_state.wait(min(1, (run.heard_at - run.started_at) / 50))

    async def _query(self) -> Answer:
        address, pid = self._run.roster.me.address, self.child.pid
        answer = await calls.query(
            self._children, self._settings, self.config, address, pid, self._settings.state_dir
        )
        if answer.outcome is Outcome.STATE and not self._port_is_ours:
            if ports.held_by_stranger(self.config.command_port, pid):
                return Answer(Outcome.OTHER_IMEX, problem=ports.in_use(self.config.command_port))
            self._port_is_ours = True
        return answer

    async def _follow_links(self) -> None:
        run = self._run
        # The matrix grows with the square of the clique. Reading it more seldom keeps us linear.
        scale = max(1, len(run.roster.nodes) / USUAL_SLOTS)
        unchanged = 0
        while True:
            settled = run.links.all_connected and not run.links.unknown
            rest = LINK_INTERVAL if settled else doubling(0.5, LINK_INTERVAL / 3, unchanged)
            await self._ask_links.wait(rest * scale)
            await anyio.sleep(scale)  # lets a burst of changes, and IMEX's reconnect, finish
            roster = self._node.roster
            if run.serving and roster and roster.peers:
                before = run.links.links
                await self._read_links()
                unchanged = unchanged + 1 if run.links.links == before else 0

    async def _read_links(self) -> None:
        run, health = self._run, self._run.links
        before = health.readings, health.unknown
        try:
            own_id = run.roster.node_id(run.roster.me) or 0
            health.readings = await calls.read_links(
                self._children, self._settings, self.config, own_id
            )
            health.read_at, health.unknown = time.monotonic(), None
        except ImexdError as error:
            health.unknown = error.problem
        if health.all_connected and before == (health.readings, health.unknown):
            return
        now = time.monotonic()
        health.update(self._node.roster or run.roster, run.roster, self._node.version, now)
        if not health.unknown and health.take_nudge(now):
            run.signal_wanted = True
        self._changed()
