"""Run NVIDIA's tools. What their output means is decided beside this file, with no I/O."""

import contextlib
from pathlib import Path

from imexd import files
from imexd.nvidia.fabric import smi
from imexd.nvidia.fabric.verdict import OUTPUT_LIMIT, Reading, failed, given
from imexd.nvidia.imex import links, ports, version
from imexd.nvidia.imex.config import Config
from imexd.nvidia.imex.ctl import QUERY_TIMEOUT, Answer, Outcome, broken, interpret
from imexd.nvidia.imex.links import LinkReadings
from imexd.nvidia.tools import CTL, IMEX, SMI, SMI_QUERY, command
from imexd.problem import ImexdError, Problem
from imexd.process.children import Children, Result
from imexd.process.spawn import Child
from imexd.settings import Settings
from imexd.text import decode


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
    children: Children, settings: Settings, config: Config, own_id: int
) -> LinkReadings:
    arguments = "-c", str(config.path), "-N", "-j"
    status, output = await children.run(
        command(settings.driver_root, CTL, *arguments),
        within=links.TIMEOUT,
        limit=links.OUTPUT_LIMIT,
    )
    if status is None:
        raise links.unreadable(f"did not finish in {links.TIMEOUT} s")
    return links.parse(output, own_id)


async def query(
    children: Children, settings: Settings, config: Config, address: str, pid: int, scratch: Path
) -> Answer:
    try:
        status, output = await _ask(children, settings, config.path)
        if status is not None:
            return interpret(status, output)
        if _is_stopped(pid) or await _ctl_works(children, settings, config, address, scratch):
            return Answer(Outcome.NO_ANSWER)
    except ImexdError as error:
        return Answer(Outcome.CTL_FAILED, problem=error.problem)
    return broken(f"does not finish in {QUERY_TIMEOUT} s, even with no daemon to wait for")


async def _ask(children: Children, settings: Settings, config_path: Path) -> Result:
    return await children.run(
        command(settings.driver_root, CTL, "-c", str(config_path), "-q"), within=QUERY_TIMEOUT
    )


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False


async def _ctl_works(
    children: Children, settings: Settings, config: Config, address: str, scratch: Path
) -> bool:
    """Point ctl at a closed port. If it reports that at once, it was the daemon that hung."""
    path = scratch / "ctl-check.cfg"
    with contextlib.suppress(OSError), ports.stream_socket(address) as closed:
        closed.bind((address, 0))
        port = str(closed.getsockname()[1])
        text = config.render(address, IMEX_CMD_PORT=port, IMEX_CMD_UNIX_DOMAIN_PATH="")
        files.replace(path, text, "IMEXD_STATE_DIR")
        status, output = await _ask(children, settings, path)
        return status is not None and interpret(status, output).outcome is Outcome.NO_ANSWER
    return False
