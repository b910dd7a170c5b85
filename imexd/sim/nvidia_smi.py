"""A simulated nvidia-smi with four GPUs: `-q`, `-q -x` and the CSV fabric query."""

import fcntl
import os
import sys
import time

from imexd.sim.knobs import Knobs, hang

_ZERO_UUID = "00000000-0000-0000-0000-000000000000"
_FAILURES = {
    6: "No devices were found",
    9: "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.",
    18: "Failed to initialize NVML: Driver/library version mismatch",
}
_BUS_IDS = [f"000000{domain:02X}:01:00.0" for domain in (8, 9, 24, 25)]
_FABRIC_KEYS = ("State", "Status", "CliqueId", "ClusterUUID")
_HEALTHY = {
    "Summary": "Healthy",
    "Bandwidth": "Full",
    "Route Recovery in progress": "False",
    "Route Unhealthy": "False",
    "Access Timeout Recovery": "False",
    "Incorrect Configuration": "None",
    "Partition Assigned": "N/A",
}
# Only the values of "degraded" are from a capture.
_AILMENTS = {
    "low-bandwidth": {"Summary": "Limited Capacity", "Bandwidth": "Degraded"},
    "degraded": {"Summary": "Unhealthy", "Route Unhealthy": "True"},
    "misconfigured": {"Incorrect Configuration": "Incorrect Chassis Serial Number"},
    "unassigned": {"Partition Assigned": "False"},
}
# The others are the name in lower case, with _ for a space.
_TAGS = {"CliqueId": "cliqueId", "ClusterUUID": "clusterUuid", "Platform Info": "platformInfo"}
Tree = dict[str, "str | Tree"]
_JOB_MIB = 22072
# Name in the text, XML tag, value.
_PROCESS = (
    ("GPU instance ID", "gpu_instance_id", "N/A"),
    ("Compute instance ID", "compute_instance_id", "N/A"),
    ("Process ID", "pid", "2180559"),
    ("    Type", "type", "C"),
    ("    Name", "process_name", "/opt/conda/bin/python"),
    ("    Used GPU Memory", "used_memory", f"{_JOB_MIB} MiB"),
)


def _fabric(mode: str, clique: str) -> dict[str, str]:
    uuid, _, clique_id = clique.partition(".")
    values = {
        "no-fabric": ("Completed", "Success", "0", _ZERO_UUID),
        "absent": ("N/A",) * 4,
        "all-na": ("N/A",) * 4,
        "in-progress": ("In Progress", "N/A", "N/A", "N/A"),
        "failed": ("Completed", "Insufficient Resources", "0", _ZERO_UUID),
        "lost": ("GPU is lost",) * 4,
    }.get(mode, ("Completed", "Success", clique_id, uuid))
    return dict(zip(_FABRIC_KEYS, values, strict=True))


def _memory(job: str) -> Tree:
    used = _JOB_MIB + 9 if job else 1  # idle GPUs have shown 0 to 50 MiB
    sizes = {"Total": 189471, "Reserved": 742, "Used": used, "Free": 188729 - used}
    return {name: f"{size} MiB" for name, size in sizes.items()}


def _gpu(mode: str, clique: str, tray: str, recovery: str, job: str, *, padded: bool) -> Tree:
    health = _HEALTHY | _AILMENTS.get(mode, {})
    if mode in ("absent", "all-na", "no-fabric", "in-progress"):
        health = dict.fromkeys(health, "N/A")
    # Stand-ins for the 200 or so lines that say nothing of the fabric.
    padding: Tree = {
        f"Section {section}": {f"Counter Number {n}": f"{section * n} MiB" for n in range(8)}
        for section in range(22 * padded)
    }
    product = {"absent": "A100", "no-fabric": "H200"}.get(mode, "GB200")
    return {
        "Product Name": f"Simulated {product}",
        "Addressing Mode": "Unknown Error",
        "Platform Info": {"Tray Index": tray},
        "GPU Reset Status": {"State": "Disabled"},
        "GPU Recovery Action": recovery,
        "FB Memory Usage": _memory(job),
        "BAR1 Memory Usage": {"Total": "262144 MiB", "Used": "1 MiB", "Free": "262143 MiB"},
        **padding,
        "Fabric": {**_fabric(mode, clique), "Health": {**health}},
    }


def _elements(tree: Tree, depth: int) -> str:
    text, indent = "", "\t" * depth
    for name, value in tree.items():
        tag = _TAGS.get(name, name.lower().replace(" ", "_"))
        inner = value if isinstance(value, str) else f"\n{_elements(value, depth + 1)}{indent}"
        text += f"{indent}<{tag}>{inner}</{tag}>\n"
    return text


def _xml(driver: str, gpu: Tree, clocks: int, job: str) -> str:
    table = "".join(
        f"\t\t\t\t<supported_graphics_clock>{2062 - 7 * n} MHz</supported_graphics_clock>\n"
        for n in range(clocks)
    )
    process: Tree = {tag: value for _, tag, value in _PROCESS}
    processes: Tree = {"processes": {"process_info": process} if job == "visible" else {}}
    body = (
        f"{_elements(gpu, 2)}\t\t<supported_clocks>\n{table}\t\t</supported_clocks>\n"
        f"{_elements(processes, 2)}"
    )
    head = _elements({"Driver Version": driver, "Attached GPUs": str(len(_BUS_IDS))}, 1)
    gpus = "".join(f'\t<gpu id="{bus_id}">\n{body}\t</gpu>\n' for bus_id in _BUS_IDS)
    return f'<?xml version="1.0" ?>\n<nvidia_smi_log>\n{head}{gpus}</nvidia_smi_log>\n'


def _lines(tree: Tree, depth: int) -> str:
    return "".join(
        f"{'    ' * depth + name:42}: {value}\n"
        if isinstance(value, str)
        else f"{'    ' * depth}{name}\n{_lines(value, depth + 1)}"
        for name, value in tree.items()
    )


def _text(driver: str, gpu: Tree, job: str) -> str:
    head = _lines({"Driver Version": driver, "Attached GPUs": str(len(_BUS_IDS))}, 0)
    process: Tree = {name: value for name, _, value in _PROCESS}
    section = _lines({**gpu, "Processes": process if job == "visible" else "None"}, 1)
    return head + "".join(f"GPU {bus_id}\n{section}\n" for bus_id in _BUS_IDS)


def _csv(arguments: list[str], fabric: dict[str, str]) -> str:
    known = {f"fabric.{_TAGS.get(key, key.lower())}": value for key, value in fabric.items()}
    query = [word.partition("=")[2] for word in arguments if word.startswith("--query-gpu=")]
    names = query[0].split(",") if query else list(known)
    row = ", ".join(known.get(name, "N/A").replace("N/A", "[N/A]") for name in names)
    header = "" if any("noheader" in word for word in arguments) else f"{', '.join(names)}\n"
    return header + f"{row}\n" * len(_BUS_IDS)


def report(
    arguments: list[str],
    mode: str,
    clique: str,
    driver: str,
    tray: str,
    recovery: str = "None",
    job: str = "",
    *,
    padded: bool = False,
) -> str:
    """With `padded` it has a GB200's size: about 30 kB a GPU as XML, and 10 kB as text."""
    if "-q" not in arguments:
        return _csv(arguments, _fabric(mode, clique))
    gpu = _gpu(mode, clique, tray, recovery, job, padded=padded)
    return _xml(driver, gpu, 280 * padded, job) if "-x" in arguments else _text(driver, gpu, job)


def _recovery_action(knobs: Knobs) -> str:
    try:
        with open(f"{knobs.root}/persist.dat") as exports:
            fcntl.flock(exports, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return knobs["recovery"]
    return "Recover IMEX Domain"  # IMEX died with live exports. The wording is a guess.


def main(knobs: Knobs, arguments: list[str]) -> int:
    knobs.record("smi", os.getpid())
    time.sleep(float(knobs["smi-delay"]))
    mode, driver = knobs["smi"], knobs["driver"] or knobs["version"]
    if mode == "hang":
        return hang()
    if "FABRIC" in arguments or ("fabric.cl" in " ".join(arguments) and driver < "580"):
        print("Invalid combination of input arguments.")  # a guess
        return 2
    status = int(mode.removeprefix("exit-")) if mode.startswith("exit-") else 0
    if status in _FAILURES:
        print(_FAILURES[status])
    elif os.path.exists(capture := f"{knobs.root}/smi-output"):
        with open(capture, "rb") as file:
            sys.stdout.buffer.write(file.read())
    else:
        facts = mode, knobs["clique"], driver, knobs["tray"], _recovery_action(knobs), knobs["job"]
        print(report(arguments, *facts, padded=True), end="")
    if status == 14:
        print(f"WARNING: infoROM is corrupted at gpu {_BUS_IDS[0]}")
    return status
