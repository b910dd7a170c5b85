"""imexd beside other daemons in one of NVIDIA's domains.

GO_DAEMON names NVIDIA's current `compute-domain-daemon`, and GO_DAEMON_V25_8 that of v25.8.1.
"""

import json
import re
from pathlib import Path

import pytest

from imexd.peers.driver import names
from imexd.sim.knobs import read
from tests.support import released
from tests.support.driver import RUN, DomainRack, DriverRack, OldRack, start_go_daemon
from tests.support.nodes import is_linked, start_ready
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("namespaces")


class StandInDaemon:
    """Keeps a row by the rules of NVIDIA's daemon, with a field that imexd does not know."""

    def __init__(self, rack):
        self.rack = rack
        kind = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomainClique"}
        metadata = {"name": rack.path().rpartition("/")[2]}
        rack.call(
            "POST", "computedomaincliques", body={**kind, "metadata": metadata, "future": "y"}
        )

    def start(self, node):
        def add(rows):
            index = min(set(range(18)) - {row["index"] for row in rows})
            rows.append(self.rack.foreign_row(node.name, index, ipAddress=node.address))

        node.nodes_file.write_text(
            "".join(f"{line}\n" for line in names.slot_names("plain", "", 18))
        )
        self.rack.edit_rows(add)
        self._own_clique(node)

    def _own_clique(self, node):
        """A clique is collected as garbage once all the pods that own it are gone."""
        pod = {"name": node.variables["POD_NAME"], "uid": node.variables["POD_UID"]}
        owners = self.rack.clique()["metadata"].get("ownerReferences", [])
        metadata = {"ownerReferences": [*owners, {"apiVersion": "v1", "kind": "Pod", **pod}]}
        self.rack.cluster.call("PATCH", self.rack.path(), {"metadata": metadata})

    def stop(self, node):
        self.rack.edit_rows(lambda rows: rows.remove(self.rack.rows()[node.name]))
        assert self.rack.clique()["future"] == "y"

    def is_linked_to(self, node, peer):
        return self.rack.rows()[node.name]["future"] == "x"


class GoDaemon:
    def __init__(self, rack):
        self.variable = "GO_DAEMON_V25_8" if isinstance(rack, OldRack) else "GO_DAEMON"

    def start(self, node):
        starts = node.starts
        start_go_daemon(node, self.variable)
        until(lambda: len(node.machine.journal("ready")) > starts)

    def stop(self, node):
        node.stop()

    def is_linked_to(self, node, peer):
        return f" {peer.address}\n" in read(f"{node.machine.root}/journal")


@pytest.mark.parametrize(
    ("kind", "theirs"),
    [
        (DriverRack, StandInDaemon),
        (DriverRack, GoDaemon),
        (DomainRack, GoDaemon),
        (OldRack, GoDaemon),
    ],
)
def test_a_rack_is_swapped_to_imexd_and_back_one_node_at_a_time(cluster, fleet, kind, theirs):
    rack = kind(cluster, fleet)
    other, nodes = theirs(rack), [rack.add() for _ in range(3)]
    for node in nodes:
        other.start(node)
    before, nodes_file, ours = rack.indices(), nodes[0].nodes_file.read_bytes(), set()

    for node in nodes + nodes:
        if node not in ours:
            other.stop(node)
        rack.remove(node)
        node.address = rack.fleet.new_address()
        rack.schedule(node)
        starts = [each.starts for each in nodes if each is not node]
        ours.symmetric_difference_update({node})
        start_ready(node, RUN) if node in ours else other.start(node)

        wanted = [each.address for each in nodes]
        until(lambda w=wanted: all([at for _, at in each.lines[:3]] == w for each in ours))
        for each in set(nodes) - ours - {node}:
            until(lambda o=each, n=node: other.is_linked_to(o, n))
        assert rack.indices() == before
        assert {each.nodes_file.read_bytes() for each in nodes} == {nodes_file}
        assert [each.starts for each in nodes if each is not node] == starts


@pytest.mark.parametrize("kind", [DomainRack, OldRack])
def test_with_addresses_imexd_and_nvidias_daemon_write_the_same_file(cluster, fleet, kind):
    rack = kind(cluster, fleet, addresses_for=3)
    theirs, *ours = nodes = [rack.add() for _ in range(3)]
    start_go_daemon(theirs, GoDaemon(rack).variable)
    for node in ours:
        node.start(RUN)

    def agree():
        wanted = [row["ipAddress"] for row in rack.rows().values()]
        same = all(read(str(node.nodes_file)).split() == wanted for node in nodes)
        return same and is_linked(ours) and ours[0].links.get(theirs.name) == "connected"

    until(agree)
    rack.replace(ours[1], RUN)
    until(agree)
    assert ours[0].starts == 2


def start_released(node):
    """The released `compute-domain-daemon`. Returns how to read its status."""
    *python, program = released.command()
    folder = re.search(r"insert\(0, '(.*?)'", program)[1]
    node.mounts[folder] = Path(folder)
    entry = program.replace("import imexd; imexd()", "import compute_domain_daemon as run; run()")
    node.start([*python, entry, *RUN[1:]])
    return lambda: json.loads(read(f"{node.state_dir}/status.json") or "{}")


def test_the_released_imexd_shares_a_clique_with_this_one_and_takes_its_node_back(cluster, fleet):
    rack = DriverRack(cluster, fleet)
    old, new = rack.add(), rack.add()
    old_status = start_released(old)
    until(lambda: old_status().get("ready"))
    until(lambda: old_status()["daemon"]["nodes_digest"] in json.dumps(rack.items("pods")[0]))

    # The released one records no form, and would restart to follow one.
    new.nodes_file.write_text("compute-domain-daemon-5e7f03ab-0000\n")
    start_ready(new, RUN)
    until(lambda: new.links == {old.name: "connected"})

    rack.remove(new)
    rolled_back = start_released(rack.schedule(new))
    until(lambda: [peer["link"] for peer in rolled_back().get("peers", [])] == ["connected"])
    assert (rack.indices(), old.starts) == ({old.name: 0, new.name: 1}, 1)
