"""A simulated nvidia-smi with four GPUs: `-q`, `-q -x` and the CSV fabric query."""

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
Fabric = tuple[str, str, str, str]


def _fabric(mode: str, clique: str) -> Fabric:
    uuid, _, clique_id = clique.partition(".")
    return {
        "no-fabric": ("Completed", "Success", "0", _ZERO_UUID),
        "absent": ("N/A", "N/A", "N/A", "N/A"),
        "in-progress": ("In Progress", "N/A", "N/A", "N/A"),
        "failed": ("Completed", "Insufficient Resources", "0", _ZERO_UUID),
        "lost": ("GPU is lost", "GPU is lost", "GPU is lost", "GPU is lost"),
    }.get(mode, ("Completed", "Success", clique_id, uuid))


def _xml(driver: str, tray: str, fabric: Fabric, health: str) -> str:
    tags = zip(("state", "status", "cliqueId", "clusterUuid"), fabric, strict=True)
    block = "".join(f"\t\t\t<{tag}>{value}</{tag}>\n" for tag, value in tags)
    gpus = "".join(
        f'\t<gpu id="{bus_id}">\n\t\t<product_name>Simulated GB200</product_name>\n'
        f"\t\t<platformInfo><tray_index>{tray}</tray_index></platformInfo>\n"
        f"\t\t<fabric>\n{block}\t\t\t<health><summary>{health}</summary></health>\n\t\t</fabric>\n"
        "\t\t<processes>\n\t\t</processes>\n\t</gpu>\n"
        for bus_id in _BUS_IDS
    )
    return (
        f'<?xml version="1.0" ?>\n<nvidia_smi_log>\n\t<driver_version>{driver}</driver_version>\n'
        f"\t<attached_gpus>{len(_BUS_IDS)}</attached_gpus>\n{gpus}</nvidia_smi_log>\n"
    )


def _text(driver: str, tray: str, fabric: Fabric, health: str) -> str:
    def line(depth: int, key: str, value: object) -> str:
        return f"{'    ' * depth + key:42}: {value}\n"

    keys = zip(("State", "Status", "CliqueId", "ClusterUUID"), fabric, strict=True)
    section = (
        line(1, "Product Name", "Simulated GB200")
        + f"    Platform Info\n{line(2, 'Tray Index', tray)}"
        + f"    GPU Reset Status\n{line(2, 'State', 'Disabled')}"
        + f"    Fabric\n{''.join(line(2, key, value) for key, value in keys)}"
        + f"        Health\n{line(3, 'Summary', health)}"
        + line(1, "Processes", "None")
    )
    head = line(0, "Driver Version", driver) + "\n" + line(0, "Attached GPUs", len(_BUS_IDS))
    return head + "".join(f"GPU {bus_id}\n{section}\n" for bus_id in _BUS_IDS)


def _csv(fabric: Fabric) -> str:
    row = ", ".join("[N/A]" if value == "N/A" else value for value in fabric)
    header = "fabric.state, fabric.status, fabric.cliqueId, fabric.clusterUuid\n"
    return header + f"{row}\n" * len(_BUS_IDS)


def report(arguments: list[str], mode: str, clique: str, driver: str, tray: str) -> str:
    fabric, health = _fabric(mode, clique), "Unhealthy" if mode == "degraded" else "Healthy"
    if "-q" not in arguments:
        return _csv(fabric)
    return (_xml if "-x" in arguments else _text)(driver, tray, fabric, health)


def main(knobs: Knobs, arguments: list[str]) -> int:
    knobs.record("smi", os.getpid())
    time.sleep(float(knobs["smi-delay"]))
    mode = knobs["smi"]
    if mode == "hang":
        return hang()
    status = int(mode.removeprefix("exit-")) if mode.startswith("exit-") else 0
    if status in _FAILURES:
        print(_FAILURES[status])
    elif os.path.exists(capture := f"{knobs.root}/smi-output"):
        with open(capture, "rb") as file:
            sys.stdout.buffer.write(file.read())
    else:
        driver = knobs["driver"] or knobs["version"]
        print(report(arguments, mode, knobs["clique"], driver, knobs["tray"]), end="")
    if status == 14:
        print(f"WARNING: infoROM is corrupted at gpu {_BUS_IDS[0]}")
    return status
