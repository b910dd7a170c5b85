"""Ask ctl for IMEX's state, and tell a hung daemon from a slow node or a broken ctl."""

import time
from collections.abc import Callable

import anyio

from imexd.common.settings import Settings
from imexd.holder.ports import ANOTHER, OURS
from imexd.nvidia import calls
from imexd.nvidia.imex import ctl, ports
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.process.children import Children
from imexd.process.spawn import Child
from imexd.supervisor.policy.state import Run
from imexd.supervisor.watchers.holder import HolderWatch

_PORT_POLL, _PATIENCE_WITH_PORT = 0.02, 3
_WITHOUT_HANG_TIMEOUT = 30


class StateQuery:
    """For one life of the daemon."""

    def __init__(
        self, run: Run, settings: Settings, children: Children, holder: HolderWatch
    ) -> None:
        self.run, self._settings, self._children, self._holder = run, settings, children, holder
        self._port, self._patience = run.launch.command_port, settings.ctl_timeout
        self._port_is_ours = run.was_ready
        self._ctl_worked = False  # shown during the long query, and before a short one failed too
        self._when_late: tuple[float, float] | None = None  # the time, and how long IMEX had waited

    async def ask(self, late: Callable[[Answer], None]) -> Answer:
        """`late` is told how things look if the answer is not there in time."""
        if not self.run.answer and not self.run.state:
            await self._wait_for_port()
        answer = await self._long_query(late)
        if answer.outcome is Outcome.STATE and not self._port_is_ours:
            if (await self._holder.inspect(self._port))["listener"] == ANOTHER:
                return Answer(Outcome.OTHER_IMEX, problem=ports.in_use(self._port))
            self._port_is_ours = True
        return answer

    async def _wait_for_port(self) -> None:
        # Knocking is far cheaper than running ctl at a daemon that does not listen yet.
        with anyio.move_on_after(_PATIENCE_WITH_PORT):
            while not ports.is_open(self.run.roster.me.address, self._port):  # noqa: ASYNC110
                await anyio.sleep(_PORT_POLL)

    async def _long_query(self, late: Callable[[Answer], None]) -> Answer:
        """One call gets the whole hang timeout. Whatever settles the matter first ends it."""
        within = max(self._settings.hang_timeout or _WITHOUT_HANG_TIMEOUT, self._patience)
        child = self._children.spawn(calls.state_query(self._settings, self.run.launch.config_path))
        settled: list[Answer] = []
        self._ctl_worked, self._when_late = False, None

        async def look_into_it(scope: anyio.CancelScope) -> None:
            settled.append(await self._while_late(child, late))
            scope.cancel()

        with self._children.follow(child) as call:
            if not await call.finishes(self._patience):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(look_into_it, tasks.cancel_scope)
                    await call.finishes(within - self._patience)
                    tasks.cancel_scope.cancel()
            if settled:
                return settled[0]
            status, output = call.result()
        answer = None if status is None else ctl.interpret(status, output)
        if answer and answer.outcome is not Outcome.NO_ANSWER:
            return answer
        if answer and time.monotonic() - child.started_at < self._patience:
            # Refused at once although it listens: something in between is at fault, if anything.
            seen = await self._holder.inspect(self._port)
            listens = seen["listener"] == OURS and not seen["stopped"]
            return Answer(Outcome.NO_PROOF) if listens else answer
        if (status is None and child.is_starved()) or await self._imex_was_starved():
            return ctl.short_of_cpu(within)
        answer = await self._blame(self._patience)
        if answer.outcome is Outcome.NO_ANSWER and not self._ctl_worked:
            # ctl works now, but may itself have been stuck until a moment ago.
            last_word = await self._short_query(self.run.launch.config_path, self._patience)
            return last_word or answer
        return answer

    async def _while_late(self, child: Child, late: Callable[[Answer], None]) -> Answer:
        starved = child.is_starved()
        self._when_late = time.monotonic(), await self._waited()
        looks = (
            ctl.short_of_cpu(self._patience) if starved else await self._blame(3 * self._patience)
        )
        if looks.outcome is Outcome.CTL_FAILED:
            return looks
        late(looks)
        while True:  # only that one call may be stuck
            await anyio.sleep(self._patience)
            answer = await self._short_query(self.run.launch.config_path, self._patience)
            if answer and answer.outcome is Outcome.STATE:
                return answer
            self._ctl_worked = looks.outcome is Outcome.NO_ANSWER

    async def _waited(self) -> float:
        return float((await self._holder.inspect(self._port))["waited"])

    async def _imex_was_starved(self) -> bool:
        """Whether it has spent most of the time since the query was late waiting for a CPU."""
        if not self._when_late:
            return False
        since, waited = self._when_late
        return 2 * (await self._waited() - waited) > max(time.monotonic() - since, 1)

    async def _blame(self, patience: float) -> Answer:
        """Point ctl at a closed port. If it reports that promptly, it is the daemon that hangs."""
        if (await self._holder.inspect(self._port))["stopped"]:
            return Answer(Outcome.NO_ANSWER)
        answer = await self._short_query(self.run.launch.closed_port_config_path, patience)
        if answer and answer.outcome is not Outcome.STATE:
            return answer
        return ctl.broken(f"does not finish in {patience:g} s, even with no daemon to wait for")

    async def _short_query(self, config: str, within: float) -> Answer | None:
        child = self._children.spawn(calls.state_query(self._settings, config))
        status, output = await self._children.collect(child, within=within)
        if status is None:
            return ctl.short_of_cpu(within) if child.is_starved() else None
        return ctl.interpret(status, output)
