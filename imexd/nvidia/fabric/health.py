"""What can be wrong with GPUs whose fabric verdict is good."""

import re

from imexd.common.problem import Problem
from imexd.common.text import listed, one_line
from imexd.nvidia.fabric.parse import Gpu, is_absent

# Health field -> its name in `nvidia-smi -q`, and its good values.
_FIELDS = {
    "summary": ("Summary", ("healthy",)),
    "bandwidth": ("Bandwidth", ("full", "false")),
    "routerecoveryinprogress": ("Route Recovery in progress", ("false",)),
    "routeunhealthy": ("Route Unhealthy", ("false",)),
    "accesstimeoutrecovery": ("Access Timeout Recovery", ("false",)),
    "incorrectconfiguration": ("Incorrect Configuration", ("none", "false")),
    "partitionassigned": ("Partition Assigned", ("true", "yes", "assigned")),
}
_BAD_IN_ANY_FIELD = ("unhealthy", "degraded", "limited capacity", "true")
_BUILT_FOR_RACKS = re.compile(r"\b(GB|VR)[2-9]00")


def ailments(gpu: Gpu) -> list[str]:
    found = []
    for key, value in gpu.health.items():
        name, good = _FIELDS.get(key, (key, ()))
        is_bad = value.lower() not in good if good else value.lower() in _BAD_IN_ANY_FIELD
        if is_bad and value and not is_absent(value):
            found.append(one_line(f"{name}: {value}", 80))
    return found


def warning(gpus: list[Gpu]) -> Problem | None:
    """The gravest, if there are several."""
    if asking := [gpu for gpu in gpus if _asks_for_recovery(gpu)]:
        action = one_line(asking[0].recovery, 60)
        fix = (
            "IMEX died while its memory was exported; this clears once a new IMEX runs"
            if "imex" in action.lower()
            else "drain the node, then do what the driver asks; dmesg has the Xid error"
        )
        cause = f"the driver asks for the recovery action {action!r} on GPU {_ids(asking)}"
        return Problem("gpu-recovery", cause, fix)
    racked = [gpu for gpu in gpus if _BUILT_FOR_RACKS.search(gpu.product)]
    if blank := [gpu for gpu in racked if is_absent(gpu.fabric.get("state", "N/A"))]:
        return Problem(
            "fabric-missing",
            f"GPU {_ids(blank)} shows N/A for its fabric, but the {one_line(blank[0].product, 40)} "
            "normally has one",
            "check the NVLink switches and dmesg, then reset the GPUs; "
            "IMEXD_EXPECT_FABRIC=true keeps a node without a fabric from being ready",
        )
    if sick := [gpu for gpu in gpus if ailments(gpu)]:
        return Problem(
            "fabric-degraded",
            f"the fabric health of GPU {_ids(sick)} is degraded ({listed(ailments(sick[0]))})",
            "see Fabric Health in `nvidia-smi -q`, and check the NVLink switches",
        )
    return None


def _asks_for_recovery(gpu: Gpu) -> bool:
    # "Unknown Error" turns up in fields of good output.
    quiet = gpu.recovery.strip("[]").lower() in ("", "none", "unknown error")
    return not quiet and not is_absent(gpu.recovery)


def _ids(gpus: list[Gpu]) -> str:
    return listed([one_line(gpu.id, 40) for gpu in gpus])
