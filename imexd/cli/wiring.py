"""`imexd run`, after the imports: put the parts together."""

import gc
import socket
from collections.abc import Mapping

import anyio
import structlog

from imexd.nvidia.imex.config import Config
from imexd.peers import saved
from imexd.problem import Problem
from imexd.process.children import open_children
from imexd.process.spawn import Child
from imexd.runtime import Runtime
from imexd.settings import Settings, misspelt
from imexd.status.folder import StateFolder
from imexd.status.reporter import Reporter
from imexd.supervisor.connect import connect
from imexd.supervisor.loop import Supervisor
from imexd.supervisor.wakeup import Wakeup

log = structlog.get_logger()

_START_UP, _COLLECT_EVERY = 15, 30


def run(
    settings: Settings,
    config: Config,
    folder: StateFolder,
    early_smi: Child | None,
    environ: Mapping[str, str],
) -> Problem | None:
    for problem in misspelt(environ):
        log.warning(problem.cause, code=problem.code, fix=problem.fix)
    listening = None
    if settings.http:
        from imexd.report import http

        listening = http.listen(*settings.http)
    fatal = anyio.run(_supervise, settings, config, folder, early_smi, listening)
    if fatal:
        log.error(fatal.cause, code=fatal.code, fix=fatal.fix)
    return fatal


async def _supervise(
    settings: Settings,
    config: Config,
    folder: StateFolder,
    early_smi: Child | None,
    listening: socket.socket | None,
) -> Problem | None:
    wakeup = Wakeup()
    remembered = saved.load(saved.path_for(settings))
    source, publisher, api_errors = connect(
        settings,
        config.given_nodes_file,
        Runtime(),
        remembered,
        None,
        lambda _: wakeup.set_from_thread(),
        lambda _: None,
    )
    reporter = Reporter(folder, settings.null_marker, config.given_nodes_file)
    early = [early_smi] if early_smi else []
    async with open_children(*early) as children:
        supervisor = Supervisor(
            settings, config, remembered, source, publisher, children, reporter, wakeup
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_collect_garbage)
            if listening:
                from imexd.report.http import Server

                tasks.start_soon(Server(reporter, api_errors).serve, listening)
            try:
                fatal = await supervisor.run(early_smi)
            finally:
                reporter.drop_readiness()
            tasks.cancel_scope.cancel()
    return fatal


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
