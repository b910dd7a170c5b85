"""Answer the loop's calls by running NVIDIA's tools. Watchers report what they saw, and no more."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

import anyio

from imexd.common.problem import Problem, unexpected
from imexd.common.settings import Settings
from imexd.holder import probe, wire
from imexd.nvidia import calls
from imexd.nvidia.fabric.verdict import Reading, failed
from imexd.nvidia.imex import ctl, ports
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.tools import IMEX, SMI
from imexd.policy.answers import Inspection, SilenceCheck
from imexd.policy.events.base import Event
from imexd.policy.events.node import FabricRead, VersionRead
from imexd.policy.events.running import JobsRead, LinksRead, SilenceChecked, StateRead
from imexd.policy.events.runs import GivenFileSeen
from imexd.policy.state import Call, Question, Run, State
from imexd.process.children import Children
from imexd.process.spawn import Child

T = TypeVar("T")
Inspect = Callable[[Run], Awaitable[Inspection]]

_PORT_POLL, _PATIENCE_WITH_PORT = 0.02, 3
_WITHOUT_HANG_TIMEOUT = 30


class Watchers:
    def __init__(
        self, settings: Settings, children: Children, inspect: Inspect, early: Mapping[str, Child]
    ) -> None:
        self._settings, self._children, self._inspect = settings, children, inspect
        self._early = dict(early)  # by tool: calls that were started before the imports
        self._port_awaited_for: Run | None = None

    async def reply(self, call: Call, state: State) -> Event:
        """Whatever goes wrong, there is a reply."""
        tools, question = (self._children, self._settings), call.question
        if question is Question.FABRIC:
            early = self._early.pop(SMI, None)
            return FabricRead(call, await _reading(calls.read_fabric(*tools, early)))
        if question is Question.JOBS:
            return JobsRead(call, (await _reading(calls.run_smi(*tools))).in_use)
        if question is Question.VERSION:
            version = calls.read_version(*tools, self._early.pop(IMEX, None))
            return VersionRead(call, await _attempt("running IMEX", version))
        if question is Question.GIVEN_FILE:  # often on a network file system, which can hang
            look = partial(probe.signature, state.given_file)
            return GivenFileSeen(call, await anyio.to_thread.run_sync(look, abandon_on_cancel=True))
        run = state.run
        assert run
        if question is Question.LINKS:
            own_id = run.roster.node_id(run.roster.me) or 0
            matrix = calls.read_links(*tools, run.launch.config_path, own_id)
            return LinksRead(call, await _attempt("reading the links", matrix))
        if question is Question.SILENCE:
            return SilenceChecked(call, await self._check_silence(run))
        if not run.was_ready and run is not self._port_awaited_for:
            self._port_awaited_for = run
            await _wait_for_port(run)
        # A slow answer is no hang, so this one call gets all of the hang timeout.
        within = self._settings.hang_timeout or _WITHOUT_HANG_TIMEOUT
        return StateRead(call, await self._ask_imex(run, max(within, self._settings.ctl_timeout)))

    async def _check_silence(self, run: Run) -> SilenceCheck:
        patience, closed_port = self._settings.ctl_timeout, run.launch.closed_port_config_path
        return SilenceCheck(
            before=await self._inspect(run),
            closed_port=await self._query(closed_port, 3 * patience),
            retry=await self._ask_imex(run, patience),
            after=await self._inspect(run),
        )

    async def _ask_imex(self, run: Run, within: float) -> Answer:
        answer = await self._query(run.launch.config_path, within)
        # Until ours has been ready, another IMEX may have got the port, and be the one to answer.
        is_doubtful = answer.outcome is Outcome.STATE and not run.was_ready
        if is_doubtful and (await self._inspect(run)).listener == "another":
            return ctl.failed(ports.in_use(run.launch.command_port))
        return answer

    async def _query(self, config: str, within: float) -> Answer:
        query = calls.read_state(self._children, self._settings, config, within)
        answer = await _attempt("running nvidia-imex-ctl", query)
        return ctl.failed(answer) if isinstance(answer, Problem) else answer


def inspection_from(answer: wire.Message) -> Inspection:
    # For a wait that it could not read, a 0.2 holder sends exactly "0".
    unknown = answer.get("waited_unknown") or answer["waited"] == "0"
    cpu_wait = None if unknown else float(answer["waited"])
    return Inspection(answer["listener"], bool(answer["stopped"]), cpu_wait)


async def _wait_for_port(run: Run) -> None:
    """Trying to connect is far cheaper than running ctl at an IMEX that does not listen yet."""
    with anyio.move_on_after(_PATIENCE_WITH_PORT):
        while not ports.is_open(run.roster.me.address, run.launch.command_port):  # noqa: ASYNC110
            await anyio.sleep(_PORT_POLL)


async def _reading(work: Awaitable[Reading]) -> Reading:
    reading = await _attempt("running nvidia-smi", work)
    return failed(reading) if isinstance(reading, Problem) else reading


async def _attempt(job: str, work: Awaitable[T]) -> T | Problem:
    try:
        return await work
    except Exception as error:
        return unexpected(job, error)
