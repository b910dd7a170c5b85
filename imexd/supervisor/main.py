"""The supervisor in the real world: an event loop, signals, children and the HTTP port."""

import gc
import itertools
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import anyio
import structlog

from imexd.common.pacing import doubling
from imexd.common.problem import Problem, unexpected
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.nvidia.imex.config import Config
from imexd.process.children import open_children
from imexd.process.spawn import Child
from imexd.status.gate import SOCKET_FILE
from imexd.supervisor.effects.holder import HolderLink
from imexd.supervisor.effects.machine import Machine
from imexd.supervisor.gate import Gate
from imexd.supervisor.loop import Supervisor, World
from imexd.supervisor.policy import events
from imexd.supervisor.policy.decide import Action
from imexd.supervisor.wakeup import Wakeup
from imexd.supervisor.watchers.holder import HolderWatch
from imexd.supervisor.watchers.questions import Questions

log = structlog.get_logger()

_START_UP, _COLLECT_EVERY = 15, 30
_DETACH_SIGNALS = signal.SIGTERM, signal.SIGINT


def run(
    settings: Settings,
    config: Config | None,
    link: HolderLink,
    early_smi: Child | None,
    misspelt: list[Problem],
) -> Problem | None:
    """Supervise until replaced or told to stop. Returns the fault, if one made it give up."""
    for problem in misspelt:
        log.warning(problem.cause, code=problem.code, fix=problem.fix)
    if settings.http and not link.greeting["pid"]:
        from imexd.report import http

        http.listen(*settings.http).close()  # with no IMEX at stake, a wrong port is fatal
    supervisor = anyio.run(_supervise, settings, config, link, early_smi)
    for number in _DETACH_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not spoil the exit status
    link.drop_readiness()
    decision = supervisor.decision
    if not decision or not decision.action:
        supervisor.detach()
        return None
    supervisor.leave()
    if decision.action is Action.EXIT:
        return None
    log.error(decision.reason.cause, code=decision.reason.code, fix=decision.reason.fix)
    return decision.reason


async def _supervise(
    settings: Settings, config: Config | None, link: HolderLink, early_smi: Child | None
) -> Supervisor:
    wakeup = Wakeup()

    def ask(question: events.Question) -> None:
        questions.ask(question, supervisor.state.run)

    async def detach_on(signals: AsyncIterator[signal.Signals]) -> None:
        await anext(signals)
        if supervisor.state.closing:
            return  # the whole pod is stopping, so stay to say farewell
        tasks.cancel_scope.cancel()

    async def follow_holder() -> None:
        await holder.follow()
        supervisor.turn()  # its last words may have been that IMEX has stopped
        tasks.cancel_scope.cancel()

    world = World(Runtime(), link, Machine(settings), ask, wakeup.set)
    supervisor = Supervisor(settings, config, world, link.opened_at)
    holder = HolderWatch(link, supervisor.state, supervisor.post)
    gate = Gate(supervisor)
    with anyio.open_signal_receiver(*_DETACH_SIGNALS) as signals:
        async with (
            open_children(*filter(None, [early_smi])) as children,
            anyio.create_task_group() as tasks,
        ):
            questions = Questions(settings, children, holder, tasks, supervisor.post, early_smi)
            tasks.start_soon(detach_on, signals)
            tasks.start_soon(follow_holder)
            tasks.start_soon(_collect_garbage)
            serve = partial(gate.serve_socket, settings.state_dir / SOCKET_FILE)
            tasks.start_soon(_keep_serving, supervisor, "gate", "serving `imexd wait`", serve)
            if settings.http:
                serve = partial(_serve_http, supervisor, gate, *settings.http)
                tasks.start_soon(_keep_serving, supervisor, "http", "serving HTTP", serve)
            while (wake_at := supervisor.turn()) is not None:
                gate.turned()
                await wakeup.wait(wake_at - time.monotonic())
            tasks.cancel_scope.cancel()
    return supervisor


async def _serve_http(supervisor: Supervisor, gate: Gate, host: str, port: int) -> None:
    from imexd.report import http

    server = http.Server(lambda: supervisor.reports.latest, supervisor.api_errors, gate.answer)
    listening = http.listen(host, port)
    supervisor.post(events.Troubled("http", ()))
    await server.serve(listening)


async def _keep_serving(
    supervisor: Supervisor, part: str, job: str, serve: Callable[[], Awaitable[None]]
) -> None:
    for attempt in itertools.count():
        try:
            await serve()
        except Exception as error:
            supervisor.post(events.Troubled(part, (unexpected(job, error),)))
        await anyio.sleep(doubling(0.1, 5, attempt))


async def _collect_garbage() -> None:
    """Collection was made rare for the imports. What they built need never be scanned again."""
    await anyio.sleep(_START_UP)
    gc.collect()
    gc.freeze()
    gc.set_threshold(700)
    # Left to itself, Python would let old cycles pile up for hours before a full collection.
    while True:
        await anyio.sleep(_COLLECT_EVERY)
        gc.collect()
