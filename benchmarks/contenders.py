"""The supervisors to compare. Each runs in the same kind of container, with in-cluster access."""

import shutil
from pathlib import Path

from imexd.peers.model import NOWHERE
from tests.support.container import ContainedNode
from tests.support.driver import CHECK, RUN, DriverRack
from tests.support.rack import PodRack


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


class Contender:
    def __init__(self, name, rack, run, probe, binary=None):
        self.name, self.rack, self.run, self.probe, self.binary = name, rack, run, probe, binary

    def add(self, rack, **knobs):
        node = rack.add(**{"start_delay": 1, **knobs})
        node.own_pids = False
        if self.binary:
            node.mounts[self.run[0]] = self.binary
        return node


def contenders(peer):
    yield Contender("imexd, pods", ContainedPodRack, ("imexd", "run"), ("imexd", "probe"))
    yield Contender("imexd, clique", DriverRack, RUN, CHECK)
    if peer:
        run, check = ("/peer", *RUN[1:]), ("/peer", *CHECK[1:])
        yield Contender("Go daemon", DriverRack, run, check, Path(peer).absolute())


def files_are_right(nodes):
    wanted = {node.address for node in nodes}
    return all(
        {at for name, at in node.lines if at not in (name, NOWHERE)} == wanted for node in nodes
    )
