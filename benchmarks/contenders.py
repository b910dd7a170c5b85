"""The supervisors to compare. Each runs in the same kind of container, with in-cluster access."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import yaml

from imexd.nvidia import tools
from imexd.sim import nvidia_smi
from imexd.sim.knobs import DEFAULTS
from tests.support.container import ContainedNode
from tests.support.driver import CHECK, RUN, DriverRack
from tests.support.rack import PodRack
from tests.support.tools import MANIFESTS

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


class Contender(NamedTuple):
    name: str
    rack: type
    run: tuple[str, ...]
    probes: list[tuple[tuple[str, ...], int]]  # command and period
    binary: Path | None = None  # if it is not imexd

    def add(self, rack, stand_in):
        node = rack.add()
        node.own_pids = False
        if self.binary:
            node.mounts[self.run[0]] = self.binary
        for name in (tools.SMI, tools.IMEX, tools.CTL):
            (node.machine.bin / name).unlink()
            os.link(stand_in, node.machine.bin / name)
        facts = (DEFAULTS[knob] for knob in ("smi", "clique", "version", "tray"))
        node.machine.replay(nvidia_smi.report(tools.SMI_QUERY, *facts, padded=True).encode())
        return node


def compile_stand_in(folder):
    source = Path(__file__).with_name("stand_in.c")
    subprocess.run(["cc", "-O2", "-o", binary := folder / "stand-in", source], check=True)
    return binary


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
    if peer:
        probes = [(("/peer", *CHECK[1:]), period) for period in DRIVER_PERIODS]
        yield Contender("Go daemon", DriverRack, ("/peer", *RUN[1:]), probes, Path(peer).absolute())
