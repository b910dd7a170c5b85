"""Ask nvidia-smi."""

from imexd.nvidia.fabric.parse import tool_error
from imexd.nvidia.fabric.verdict import OUTPUT_LIMIT, Reading, failed, given, judge
from imexd.nvidia.tools import SMI, SMI_QUERY
from imexd.problem import ImexdError, Problem
from imexd.process.children import Children
from imexd.process.spawn import Child, describe_exit
from imexd.settings import Settings
from imexd.text import decode

_CORRUPT_INFOROM = 14  # comes after a complete, valid report
_EXIT_MEANINGS = {6: "No devices", 9: "driver not loaded", 18: "driver/library mismatch"}


async def read(children: Children, settings: Settings, started: Child | None = None) -> Reading:
    """One reading, from a call that is already `started` if there is one."""
    if settings.clique is not None:
        return given(settings.clique)
    within = settings.smi_timeout
    try:
        status, output = await (
            children.collect(started, within=within, limit=OUTPUT_LIMIT)
            if started
            else children.run(SMI, *SMI_QUERY, within=within, limit=OUTPUT_LIMIT)
        )
    except ImexdError as error:
        return failed(error.problem)
    if status is None:
        fix = "look for Xid errors in dmesg, or raise IMEXD_SMI_TIMEOUT"
        return failed(Problem("smi-timeout", f"nvidia-smi did not finish in {within:g} s", fix))
    if status in (0, _CORRUPT_INFOROM):
        return judge(output)
    said = "" if b"<nvidia_smi_log" in output else decode(output).strip().partition("\n")[0]
    detail = said or _EXIT_MEANINGS.get(status, "no message")
    return failed(tool_error(f"{detail} (it {describe_exit(status)})").problem)
