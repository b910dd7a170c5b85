"""Find out what the loop asks. Whatever goes wrong, each question ends in its event."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import anyio.abc

from imexd.common.problem import Problem, unexpected
from imexd.common.settings import Settings
from imexd.nvidia import calls
from imexd.nvidia.fabric.verdict import Reading, failed
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.process.children import Children
from imexd.process.spawn import Child
from imexd.supervisor.policy import events
from imexd.supervisor.policy.events import Event, Question
from imexd.supervisor.policy.state import Run
from imexd.supervisor.watchers.holder import HolderWatch
from imexd.supervisor.watchers.query import StateQuery

T = TypeVar("T")


async def _attempt(job: str, work: Awaitable[T]) -> T | Problem:
    try:
        return await work
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        return unexpected(job, error)


class Questions:
    def __init__(
        self,
        settings: Settings,
        children: Children,
        holder: HolderWatch,
        tasks: anyio.abc.TaskGroup,
        post: Callable[[Event], None],
        early_smi: Child | None,
    ) -> None:
        self._settings, self._children, self._holder = settings, children, holder
        self._tasks, self._post, self._early_smi = tasks, post, early_smi
        self._scopes: dict[Question, anyio.CancelScope] = {}
        self._query: StateQuery | None = None

    def ask(self, question: Question, run: Run | None) -> None:
        if earlier := self._scopes.get(question):
            earlier.cancel()  # if it is still there, it is about a daemon that has ended
        scope = self._scopes[question] = anyio.CancelScope()
        self._tasks.start_soon(self._answer, question, run, scope)

    async def _answer(self, question: Question, run: Run | None, scope: anyio.CancelScope) -> None:
        with scope:
            self._post(await self._find_out(question, run))

    async def _find_out(self, question: Question, run: Run | None) -> Event:
        tools = self._children, self._settings
        if question is Question.FABRIC:
            early, self._early_smi = self._early_smi, None
            reading = await _attempt("running nvidia-smi", calls.read_fabric(*tools, early))
            return events.FabricRead(reading if isinstance(reading, Reading) else failed(reading))
        if question is Question.VERSION:
            return events.VersionRead(
                await _attempt("asking IMEX's version", calls.read_version(*tools))
            )
        assert run
        if question is Question.LINKS:
            matrix = calls.read_links(
                *tools, run.launch.config_path, run.roster.node_id(run.roster.me) or 0
            )
            return events.LinksRead(run.number, await _attempt("reading the links", matrix))
        if not self._query or self._query.run is not run:
            self._query = StateQuery(run, self._settings, self._children, self._holder)
        asking = self._query.ask(
            lambda looks: self._post(events.Answered(run.number, looks, final=False))
        )
        if isinstance(answer := await _attempt("running nvidia-imex-ctl", asking), Problem):
            answer = Answer(Outcome.CTL_FAILED, problem=answer)
        return events.Answered(run.number, answer)
