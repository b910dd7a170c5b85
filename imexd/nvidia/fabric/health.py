"""What a report says of the GPUs besides their clique: their health, and whether a job is there."""

import re
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.text import listed, one_line
from imexd.nvidia.fabric.parse import Gpu, is_absent

# Each field of the Health block: its name in `nvidia-smi -q`, and its good values.
_FIELDS = {
    "summary": ("Summary", ("Healthy",)),
    "bandwidth": ("Bandwidth", ("Full", "False")),
    "routerecoveryinprogress": ("Route Recovery in progress", ("False",)),
    "routeunhealthy": ("Route Unhealthy", ("False",)),
    "accesstimeoutrecovery": ("Access Timeout Recovery", ("False",)),
    "incorrectconfiguration": ("Incorrect Configuration", ("None", "False")),
    "partitionassigned": ("Partition Assigned", ("True", "Yes", "Assigned")),
}
_BAD_IN_A_NEW_FIELD = ("unhealthy", "degraded", "limited capacity", "true")
# NVIDIA's driver sums these up as "Unhealthy", and the others as "Limited Capacity".
_FATAL = ("routeunhealthy", "accesstimeoutrecovery", "incorrectconfiguration", "partitionassigned")
_RACK_GPU = re.compile(r"\b(GB|VR)[2-9]00")
_JOB_MIB = 100  # idle GPUs have shown up to 55 MiB in use, and one CUDA context takes 300 or more


class Ailment(NamedTuple):
    blocks: bool
    text: str


def ailments(gpu: Gpu) -> list[Ailment]:
    found = []
    for key, value in gpu.health.items():
        name, good = _FIELDS.get(key, (key, ()))
        word = value.lower()
        is_bad = value.title() not in good if good else word in _BAD_IN_A_NEW_FIELD
        if is_bad and word and not is_absent(word):
            blocks = word in ("unhealthy", "gpu is lost") or (key in _FATAL and _is_known(word))
            wanted = f" instead of {good[0]}" if good else ""
            found.append(Ailment(blocks, one_line(f"{name}: {value}", 80) + wanted))
    return sorted(found, key=lambda ailment: not ailment.blocks)


def gravest_problem(gpus: list[Gpu]) -> Problem | None:
    found = filter(None, (_recovery(gpus), _missing_fabric(gpus), _poor_health(gpus)))
    return max(found, key=lambda problem: problem.blocks, default=None)


def in_use(gpus: list[Gpu]) -> bool | None:
    """Memory counts too, because a container does not see the processes of other containers."""
    used = [re.fullmatch(r"([0-9]{1,9}) MiB", gpu.memory_used) for gpu in gpus]
    if any(gpu.computing for gpu in gpus) or any(mib and int(mib[1]) >= _JOB_MIB for mib in used):
        return True
    return False if all(used) else None


def _is_known(value: str) -> bool:
    # "Unknown Error" also turns up in the reports of good GPUs.
    return not is_absent(value) and value.strip("[]").lower() not in ("", "unknown error")


def _recovery(gpus: list[Gpu]) -> Problem | None:
    asking = [gpu for gpu in gpus if _is_known(gpu.recovery) and gpu.recovery.lower() != "none"]
    if not asking:
        return None
    action = one_line(asking[0].recovery, 60)
    fix = (
        "IMEX died while its memory was exported; this clears once a new IMEX runs"
        if "imex" in action.lower()
        else "drain the node, then do what the driver asks; dmesg has the Xid error"
    )
    cause = f"the driver asks for the recovery action {action!r} on GPU {_ids(asking)}"
    return Problem("gpu-recovery", cause, fix, blocks=True)


def _missing_fabric(gpus: list[Gpu]) -> Problem | None:
    blank = [
        gpu
        for gpu in gpus
        if _RACK_GPU.search(gpu.product) and is_absent(gpu.fabric.get("state", "N/A"))
    ]
    if not blank:
        return None
    return Problem(
        "fabric-missing",
        f"GPU {_ids(blank)} shows N/A for its fabric, but the {one_line(blank[0].product, 40)} "
        "normally has one",
        "check the NVLink switches and dmesg, then reset the GPUs; "
        "IMEXD_EXPECT_FABRIC=true keeps a node without a fabric from being ready",
        blocks=len(blank) < len(gpus),  # if none has a fabric, the node may be in no rack
    )


def _poor_health(gpus: list[Gpu]) -> Problem | None:
    failing = [gpu for gpu in gpus if any(ailment.blocks for ailment in ailments(gpu))]
    if not (sick := failing or [gpu for gpu in gpus if ailments(gpu)]):
        return None
    shown = listed([ailment.text for ailment in ailments(sick[0])])
    effect = "unhealthy, so jobs will fail" if failing else "degraded, so jobs may be slow"
    return Problem(
        "fabric-degraded",
        f"the fabric of GPU {_ids(sick)} is {effect} ({shown})",
        "see Fabric Health in `nvidia-smi -q`, and check the NVLink switches",
        blocks=bool(failing),
    )


def _ids(gpus: list[Gpu]) -> str:
    return listed([one_line(gpu.id, 40) for gpu in gpus])
