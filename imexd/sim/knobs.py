"""What the simulated binaries share. They start often, so they import next to nothing.

A simulated machine is a folder. Each file in its `knobs` folder sets one behaviour, and can
be changed while the binaries run. They record what happens to them in its `journal`.
"""

import os
import time

KERNEL = "simulated-kernel"  # the folder with the machine's own proc and dev
CAPABILITY = "proc/driver/nvidia/capabilities/fabric-imex-mgmt"
_STOCK_CONFIG = "/etc/nvidia-imex/config.cfg"
_PACKAGE_VERSION = "2.0.0"
LIBRARY = "libnvidia-imex.so.1"

DEFAULTS = {
    "version": "580.95.05",
    "driver": "",  # the driver's version, if it is not IMEX's
    # Any of version, log, matrix: where IMEX shows its package's number, as it may from 620.
    "package-number": "",
    "library": "",  # linked: IMEX and ctl need the root's libnvidia-imex.so.1, as they may from 620
    "clique": "5a1e0000-1111-4222-8333-00000000c0de.32766",
    "tray": "N/A",
    "address": "",  # the one interface address; else POD_IP, else whatever can be bound
    # Or no-fabric (an H200), absent (an A100), all-na (a broken GB200), in-progress, failed, lost,
    # degraded (an unhealthy route), low-bandwidth, misconfigured, unassigned, hang, exit-N.
    "smi": "fabric",
    "job": "",  # on the GPUs: visible, or hidden (a container sees its memory, but no process)
    "recovery": "None",  # the GPUs' recovery action
    "smi-delay": "0",
    "start-delay": "1",
    "state": "",  # answer this in place of READY
    "faults": "",  # any of crash, no-device, ignore-term, children, flood, deadlock, import-errors
    "importers": "",  # IDs of the nodes that have imported this one's memory
    "blocked": "",  # addresses that this node cannot exchange any packet with
    "blocked-command": "",  # addresses whose command port this node cannot reach
    "retry": "",  # seconds between attempts to mend a broken link, if not 0.5 to 3
    "chatter": "60",  # seconds between the log lines of those attempts
    "ctl": "",  # hang, hang-matrix, or error-N for that code from every query
    "ctl-delay": "0",  # seconds before -q answers
    "channels": "",  # the numbers of the channels that the host has made
    "devices": "",  # missing: imexd has to create them; kernel: the machine's own /proc and /dev
}


class Knobs:
    def __init__(self, root: str) -> None:
        self.root = root

    def __getitem__(self, name: str) -> str:
        return read(f"{self.root}/knobs/{name}") or DEFAULTS[name]

    def version_shown(self, where: str) -> str:
        return _PACKAGE_VERSION if where in self["package-number"].split() else self["version"]

    def record(self, event: str, detail: object = "") -> None:
        try:
            with open(f"{self.root}/journal", "a") as journal:
                journal.write(f"{time.monotonic():.4f} {event} {detail}\n")
        except OSError:  # a read-only folder serves as well, without a journal
            return


def read(path: str) -> str:
    try:
        with open(path, newline="") as file:
            return file.read()
    except OSError:
        return ""


def read_config(knobs: Knobs, arguments: list[str]) -> dict[str, str]:
    """Strict on purpose: imexd must hand IMEX a clean file, whatever the user saved."""
    if "-c" in arguments:
        text = read(arguments[arguments.index("-c") + 1])
    else:
        text = read(knobs.root + _STOCK_CONFIG) or read(_STOCK_CONFIG)
        text = text or "IMEX_NODE_CONFIG_FILE=/etc/nvidia-imex/nodes_config.cfg"
    return dict(line.split("=", 1) for line in text.split("\n") if "=" in line and line[0] != "#")


def is_address(entry: str) -> bool:
    return ":" in entry or entry.replace(".", "").isdigit()


def read_hosts(path: str = "") -> dict[str, str]:
    lines = read(path or os.environ.get("IMEXD_HOSTS_FILE") or "/etc/hosts").split("\n")
    entries = [line.partition("#")[0].split() for line in reversed(lines)]
    return {name: entry[0] for entry in entries for name in entry[1:]}


def hang() -> int:
    while True:
        time.sleep(3600)
