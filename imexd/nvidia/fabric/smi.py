"""What a finished call of nvidia-smi comes to."""

from imexd.common.text import decode, describe_exit
from imexd.nvidia.fabric.parse import tool_error
from imexd.nvidia.fabric.verdict import Reading, failed, judge

_CORRUPT_INFOROM = 14  # comes after a complete, valid report
_EXIT_MEANINGS = {6: "No devices", 9: "driver not loaded", 18: "driver/library mismatch"}


def interpret(status: int, output: bytes) -> Reading:
    if status in (0, _CORRUPT_INFOROM):
        return judge(output)
    said = "" if b"<nvidia_smi_log" in output else decode(output).strip().partition("\n")[0]
    detail = said or _EXIT_MEANINGS.get(status, "no message")
    return failed(tool_error(f"{detail} (it {describe_exit(status)})").problem)
