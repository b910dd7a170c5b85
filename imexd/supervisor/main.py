"""The supervisor on the real clock."""

from collections.abc import Mapping
from functools import partial

import anyio
import structlog

from imexd.common.problem import Problem
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.nvidia.imex import command_socket
from imexd.nvidia.imex.config import Config
from imexd.policy.answers import Inspection
from imexd.policy.decide import Action, Decision
from imexd.policy.events.node import Troubled
from imexd.policy.state import Run
from imexd.process.spawn import Child
from imexd.supervisor.loop import Supervisor
from imexd.supervisor.machine import Machine
from imexd.watch import realtime
from imexd.watch.holder_link import HolderLink
from imexd.watch.loop import World
from imexd.watch.watchers import inspection_from

log = structlog.get_logger()


def run(
    settings: Settings, config: Config | None, link: HolderLink, early: Mapping[str, Child]
) -> Decision | None:
    """Supervise until replaced or told to stop. Returns the last decision."""
    supervisor = anyio.run(_supervise, settings, config, link, early)
    supervisor.finish()
    if (decision := supervisor.decision) and decision.action is Action.GIVE_UP:
        log.error(decision.reason.cause, code=decision.reason.code, fix=decision.reason.fix)
    return decision


async def _supervise(
    settings: Settings, config: Config | None, link: HolderLink, early: Mapping[str, Child]
) -> Supervisor:
    wakeup, inspector = realtime.Wakeup(), _Inspector(link)
    world = World(Runtime(), link, wakeup.set)
    supervisor = Supervisor(settings, config, world, Machine(settings), link.opened_at)

    def hear(message: wire.Message) -> None:
        (inspector if message["is"] == "inspect" else supervisor).hear(message)

    def report(problems: tuple[Problem, ...]) -> None:
        supervisor.post(Troubled("socket", problems))

    async def keep_socket(run: Run) -> None:
        try:
            await command_socket.keep_reachable(run.launch.files[run.launch.config_path], report)
        finally:
            report(())

    def jobs() -> realtime.Jobs:
        run = supervisor.state.run  # before IMEX is ready, it has yet to make its socket itself
        return {run.number: partial(keep_socket, run)} if run and run.was_ready else {}

    turns = partial(realtime.take_turns, supervisor, wakeup, inspector.inspect, early, jobs)
    await realtime.serve(supervisor, link, hear, turns)
    return supervisor


class _Inspector:
    """Only the holder can look at IMEX's process, which may be in another container."""

    def __init__(self, link: HolderLink) -> None:
        self._link, self._answered = link, anyio.Event()
        self._answer: wire.Message = {}

    def hear(self, message: wire.Message) -> None:
        self._answer = message
        self._answered.set()
        self._answered = anyio.Event()

    async def inspect(self, run: Run) -> Inspection:
        self._link.send("inspect", port=str(run.launch.command_port))
        await self._answered.wait()
        return inspection_from(self._answer)
