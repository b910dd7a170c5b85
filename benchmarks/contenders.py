"""The supervisors to compare. Each runs in the same kind of container, with in-cluster access."""

import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import yaml

from imexd.nvidia import tools
from imexd.sim import nvidia_smi
from imexd.sim.knobs import DEFAULTS
from tests.support.container import ContainedNode
from tests.support.driver import CHECK, RUN, DriverRack
from tests.support.rack import PodRack
from tests.support.tools import MANIFESTS, ROOT

# Of liveness and readiness, in the pod template of NVIDIA's driver.
DRIVER_PERIODS = 60, 10


class ContainedPodRack(PodRack):
    def add(self, name=None, **knobs):
        return self.schedule(self.fleet.machine(name, kind=ContainedNode, **knobs))

    def schedule(self, node):
        super().schedule(node)
        del node.variables["KUBECONFIG"]
        node.variables |= {"POD_IP": node.address, "IMEXD_NODES_FILE": "/run/imexd/nodes"}
        node.nodes_file = node.state_dir / "nodes"
        shutil.rmtree(node.state_dir, ignore_errors=True)
        node.state_dir.mkdir()
        node.mount_token(self.cluster, self.namespace, self.token)
        return node


class Image:
    """What a node has installed: the stand-in, and only the packages that the real image has.

    The development tools would count otherwise: structlog imports rich wherever it finds it.
    """

    def __init__(self, folder):
        self.stand_in, chosen = folder / "stand-in", folder / "packages"
        source, installed = Path(__file__).with_name("stand_in.c"), sysconfig.get_path("purelib")
        subprocess.run(["cc", "-O2", "-o", self.stand_in, source], check=True)
        locked, names = (ROOT / "requirements.lock").read_text(), set()
        for package in ["imexd", *re.findall(r"^([\w.-]+)==", locked, re.MULTILINE)]:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # not for Linux
                names |= {file.parts[0] for file in importlib.metadata.files(package)}
        chosen.mkdir()
        for name in names - {".."}:
            (chosen / name).symlink_to(f"/installed/{name}")
        self.mounts = {"/installed": installed, installed: chosen}


def use_stand_in(node, image):
    for name in (tools.SMI, tools.IMEX, tools.CTL):
        (node.machine.bin / name).unlink()
        os.link(image.stand_in, node.machine.bin / name)
    facts = (DEFAULTS[knob] for knob in ("smi", "clique", "version", "tray"))
    node.machine.replay(nvidia_smi.report(tools.SMI_QUERY, *facts, padded=True).encode())


class Contender(NamedTuple):
    name: str
    rack: type
    run: tuple[str, ...]
    probes: list[tuple[tuple[str, ...], int]]  # command and period
    binary: Path | None = None  # if it is not imexd
    supervises: bool = True  # the floor finds no peers and heals nothing

    def add(self, rack, image):
        node = rack.add()
        node.own_pids = False
        node.mounts |= image.mounts
        if self.binary:
            node.mounts[self.run[0]] = self.binary
        use_stand_in(node, image)
        return node


def shipped_probes():
    """Those that go on for the pod's whole life."""
    pod = yaml.safe_load((MANIFESTS / "base/daemonset.yaml").read_text())["spec"]["template"][
        "spec"
    ]
    return [
        (tuple(container[kind]["exec"]["command"]), container[kind]["periodSeconds"])
        for container in pod["containers"] + pod.get("initContainers", [])
        for kind in ("readinessProbe", "livenessProbe")
        if kind in container
    ]


def contenders(peer, *, under_driver):
    yield Contender("imexd", ContainedPodRack, ("imexd", "run"), shipped_probes())
    if under_driver:
        probes = [(CHECK, period) for period in DRIVER_PERIODS]
        yield Contender("imexd under NVIDIA's driver", DriverRack, RUN, probes)
    floor = Path(__file__).with_name("floor.py")
    yield Contender("Python's floor", ContainedPodRack, ("/floor",), [], floor, supervises=False)
    if peer:
        probes = [(("/peer", *CHECK[1:]), period) for period in DRIVER_PERIODS]
        yield Contender("Go daemon", DriverRack, ("/peer", *RUN[1:]), probes, Path(peer).absolute())
