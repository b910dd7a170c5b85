"""Run NVIDIA's tools. The modules beside this one say what their output means."""

import anyio

from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.common.text import decode
from imexd.nvidia.fabric.verdict import OUTPUT_LIMIT, Reading, failed, given, judge_call
from imexd.nvidia.imex import ctl, links, version
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.imex.links import LinkReadings
from imexd.nvidia.tools import CTL, IMEX, SMI, SMI_QUERY, command
from imexd.process.children import Children
from imexd.process.spawn import Child

_PARSED_AT_ONCE = 2**18  # a larger matrix would hold up the event loop


async def read_fabric(
    children: Children, settings: Settings, started: Child | None = None
) -> Reading:
    """From nvidia-smi, unless CLIQUE_ID stands in for it."""
    if settings.clique is not None:
        return given(settings.clique)
    return await run_smi(children, settings, started)


async def run_smi(children: Children, settings: Settings, started: Child | None = None) -> Reading:
    """`started` is a call that is already under way."""
    within = settings.smi_timeout
    try:
        child = started or children.spawn(command(settings, SMI, *SMI_QUERY))
        result = await children.collect(child, within=within, limit=OUTPUT_LIMIT)
    except ImexdError as error:
        return failed(error.problem)
    if result.status is None:
        fix = "look for Xid errors in dmesg, or raise IMEXD_SMI_TIMEOUT"
        return failed(Problem("smi-timeout", f"nvidia-smi did not finish in {within:g} s", fix))
    return judge_call(result.status, result.output)


async def read_version(children: Children, settings: Settings, started: Child | None = None) -> str:
    child = started or children.spawn(command(settings, IMEX, "--version"))
    result = await children.collect(child, within=10)
    return version.stated_in(decode(result.output))


async def read_state(children: Children, settings: Settings, config: str, within: float) -> Answer:
    child = children.spawn(command(settings, CTL, "-c", config, "-q"))
    status, output = await children.collect(child, within=within)
    if status is not None:
        return ctl.interpret(status, output)
    return ctl.failed(ctl.SHORT_OF_CPU) if child.was_starved else Answer(Outcome.TIMED_OUT)


async def read_links(
    children: Children, settings: Settings, config: str, own_id: int
) -> LinkReadings:
    matrix = command(settings, CTL, "-c", config, "-N", "-j")
    status, output = await children.run(matrix, within=links.TIMEOUT, limit=links.OUTPUT_LIMIT)
    if status is None:
        raise links.unreadable(f"did not finish in {links.TIMEOUT} s")
    if len(output) < _PARSED_AT_ONCE:
        return links.parse(output, own_id)
    return await anyio.to_thread.run_sync(links.parse, output, own_id, abandon_on_cancel=True)
