"""Run NVIDIA's tools. What their output means is decided beside this file, with no I/O."""

import anyio

from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.common.text import decode
from imexd.nvidia.fabric import smi
from imexd.nvidia.fabric.verdict import OUTPUT_LIMIT, Reading, failed, given
from imexd.nvidia.imex import links, version
from imexd.nvidia.imex.links import LinkReadings
from imexd.nvidia.tools import CTL, IMEX, SMI, SMI_QUERY, command
from imexd.process.children import Children
from imexd.process.spawn import Child, Command

_PARSED_AT_ONCE = 2**18  # a larger matrix would hold up the event loop


async def read_fabric(
    children: Children, settings: Settings, started: Child | None = None
) -> Reading:
    """One reading, from a call that is already `started` if there is one."""
    if settings.clique is not None:
        return given(settings.clique)
    within = settings.smi_timeout
    try:
        status, output = await (
            children.collect(started, within=within, limit=OUTPUT_LIMIT)
            if started
            else children.run(
                command(settings.driver_root, SMI, *SMI_QUERY), within=within, limit=OUTPUT_LIMIT
            )
        )
    except ImexdError as error:
        return failed(error.problem)
    if status is None:
        fix = "look for Xid errors in dmesg, or raise IMEXD_SMI_TIMEOUT"
        return failed(Problem("smi-timeout", f"nvidia-smi did not finish in {within:g} s", fix))
    return smi.interpret(status, output)


async def read_version(children: Children, settings: Settings) -> str:
    return version.stated_in(
        decode(
            (await children.run(command(settings.driver_root, IMEX, "--version"), within=10)).output
        )
    )


async def read_links(
    children: Children, settings: Settings, config: str, own_id: int
) -> LinkReadings:
    matrix = command(settings.driver_root, CTL, "-c", config, "-N", "-j")
    status, output = await children.run(matrix, within=links.TIMEOUT, limit=links.OUTPUT_LIMIT)
    if status is None:
        raise links.unreadable(f"did not finish in {links.TIMEOUT} s")
    if len(output) < _PARSED_AT_ONCE:
        return links.parse(output, own_id)
    return await anyio.to_thread.run_sync(links.parse, output, own_id, abandon_on_cancel=True)


def state_query(settings: Settings, config: str) -> Command:
    return command(settings.driver_root, CTL, "-c", config, "-q")
