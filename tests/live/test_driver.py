"""`compute-domain-daemon` in the pod of NVIDIA's current driver.

Set GO_DAEMON to the path of NVIDIA's binary to run the rollout beside the real one too.
"""

import os
import signal
from pathlib import Path

import pytest

from imexd.peers.driver import rows
from imexd.peers.model import CLIQUE_LABEL
from imexd.sim.knobs import read
from tests.support.driver import CHECK, RUN, DriverRack
from tests.support.nodes import is_linked, start_ready
from tests.support.rack import CLIQUE, DOMAIN_LABEL, agree
from tests.support.waiting import beats, says, until


@pytest.fixture
def rack(cluster, fleet, namespaces):
    return DriverRack(cluster, fleet)


def start(rack, count):
    nodes = [start_ready(rack.add(), RUN) for _ in range(count)]
    until(lambda: agree(nodes) and {row["status"] for row in rack.rows().values()} == {"Ready"})
    return nodes


def indices(rack):
    return {name: row["index"] for name, row in rack.rows().items()}


def foreign_row(rack, name, index):
    address = rack.fleet.new_address()
    return {
        "nodeName": name,
        "ipAddress": address,
        "cliqueID": CLIQUE,
        "index": index,
        "future": "x",
    }


def test_it_keeps_its_row_from_start_to_stop_within_the_drivers_rbac(rack):
    first, second = start(rack, 2)
    clique = rack.clique()

    assert clique["metadata"]["name"] == f"{rack.domain}.{CLIQUE}"
    assert clique["metadata"]["labels"] == {DOMAIN_LABEL: rack.domain, CLIQUE_LABEL: CLIQUE}
    owners = {owner["uid"] for owner in clique["metadata"]["ownerReferences"]}
    assert owners == {node.variables["POD_UID"] for node in (first, second)}
    row = {"nodeName": second.name, "ipAddress": second.address, "cliqueID": CLIQUE, "index": 1}
    assert clique["daemons"][1] == {**row, "status": "Ready"}
    assert {pod["metadata"]["labels"][CLIQUE_LABEL] for pod in rack.items("pods")} == {CLIQUE}
    assert first.nodes_file.read_text() == "".join(
        f"compute-domain-daemon-{n:04d}\n" for n in range(18)
    )
    assert first.execute("nvidia-imex-ctl", "-c", "/imexd/imexd.cfg", "-q").stdout == "READY\n"
    assert first.execute(*CHECK).returncode == 0
    assert first.execute("imexd", "doctor").returncode == 0

    second.machine.set(state="WAITING_FOR_PEERS")
    until(lambda: rack.rows()[second.name]["status"] == "NotReady")
    assert second.execute(*CHECK).returncode == 1
    assert second.stop() == 0
    assert list(rack.rows()) == [first.name]
    refused = {each["objectRef"]["resource"] for each in rack.forbidden()}
    assert refused <= {"events"}


def test_a_rack_that_starts_and_stops_at_once_loses_no_row_and_leaves_none(rack):
    nodes = [rack.add() for _ in range(8)]
    for node in nodes:
        node.start(RUN)
    until(lambda: agree(nodes))
    assert sorted(indices(rack).values()) == list(range(8))

    for node in nodes:
        node.send(signal.SIGTERM)
    assert [node.stop() for node in nodes] == [0] * 8
    assert rack.rows() == {}


def test_a_replaced_pod_gets_its_index_back_rather_than_the_lowest(rack):
    first, second = start(rack, 2)
    rack.remove(first)
    rack.remove(second)
    start_ready(rack.schedule(second), RUN)

    assert indices(rack) == {second.name: 1}


def test_without_a_clique_it_labels_its_pod_and_passes(rack):
    node = start_ready(rack.add(), RUN, CLIQUE_ID="")

    until(lambda: rack.items("pods")[0]["metadata"]["labels"].get(CLIQUE_LABEL) == "")
    assert (node.execute(*CHECK).returncode, node.starts, rack.clique()) == (0, 0, {})


def test_it_notices_two_nodes_swapping_indices(rack):
    (node,) = start(rack, 1)
    one, two = foreign_row(rack, "one", 1), foreign_row(rack, "two", 2)
    rack.edit_clique(lambda clique: clique["daemons"].extend([one, two]))
    until(lambda: node.machine.journal("signal"))

    def swap(clique):
        clique["daemons"][1]["index"], clique["daemons"][2]["index"] = 2, 1

    rack.edit_clique(swap)
    until(lambda: [at for _, at in node.lines[1:3]] == [two["ipAddress"], one["ipAddress"]])
    until(lambda: len(node.machine.journal("signal")) == 2)
    assert node.starts == 1


def test_a_pruned_row_is_restored_and_only_a_lost_index_restarts(rack):
    first, node = start(rack, 2)
    first.stop()
    rack.edit_clique(lambda clique: clique.update(daemons=[]))
    until(lambda: indices(rack) == {node.name: 1})
    rack.call("DELETE", "computedomaincliques", rack.clique()["metadata"]["name"])
    until(lambda: indices(rack) == {node.name: 1} and rack.rows()[node.name]["status"] == "Ready")
    assert node.starts == 1

    rack.edit_clique(lambda clique: clique.update(daemons=[foreign_row(rack, "taker", 1)]))
    until(lambda: node.starts == 2 and node.ready)
    assert indices(rack) == {"taker": 1, node.name: 0}


def test_a_terminating_pod_does_not_fight_its_successor_for_the_row(rack):
    (old,) = start(rack, 1)
    rack.delete_pod(old, grace=300)
    new = start_ready(rack.add(old.name), RUN)

    assert old.stop() == 0
    assert (rack.rows()[old.name]["ipAddress"], old.starts, new.starts) == (new.address, 1, 1)


def test_check_ignores_ready_when_and_keeps_its_answer_while_ctl_cannot_run(rack):
    node = start_ready(rack.add(ctl="hang-matrix"), RUN)
    rack.edit_clique(
        lambda c: c["daemons"].append({**foreign_row(rack, "far", 1), "status": "Ready"})
    )
    node.stop(signal.SIGKILL)
    node.start(RUN, IMEXD_READY_WHEN="peers")
    says(node, "too-few-links")
    assert node.execute(*CHECK).returncode == 0

    (node.machine.bin / "nvidia-imex-ctl").unlink()
    says(node, "missing-binary")
    beats(node, 1)
    assert (node.execute(*CHECK).returncode, rack.rows()[node.name]["status"]) == (0, "Ready")


@pytest.mark.parametrize("form", ["hashed", "compute-domain-daemon-5e7f03ab"])
def test_hashed_names_are_taken_from_the_file_left_behind_and_passed_on(rack, form):
    hashed = "".join(f"{name}\n" for name in rows.slot_names(form, rack.domain, 18))
    guessed = start_ready(rack.add(), RUN)
    swapped = rack.add()
    swapped.nodes_file.write_text(hashed)
    start_ready(swapped, RUN)
    fresh = start_ready(rack.add(), RUN)
    until(lambda: is_linked([guessed, swapped, fresh]))
    assert {node.nodes_file.read_text() for node in (guessed, swapped, fresh)} == {hashed}
    assert (swapped.starts, fresh.starts) == (1, 1)

    told = start_ready(rack.add(), RUN, IMEXD_SLOT_NAMES="plain")
    assert told.lines[0][0] == "compute-domain-daemon-0000"


@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        (
            {"FEATURE_GATES": "Novel=true,ComputeDomainCliques=false,"},
            2,
            "ComputeDomainCliques=false",
        ),
        ({"FEATURE_GATES": "IMEXDaemonsWithDNSNames=false"}, 2, "IMEXDaemonsWithDNSNames=false"),
        ({"COMPUTE_DOMAIN_UUID": ""}, 1, "enable CDI"),
    ],
)
def test_what_it_cannot_honour_is_refused(rack, variables, status, words):
    node = rack.add()
    node.variables |= variables
    done = node.execute(*RUN)

    assert (done.returncode, words in done.stderr, len(done.stderr.splitlines())) == (
        status,
        True,
        1,
    )


class StandInDaemon:
    """Keeps a row by the rules of NVIDIA's daemon, with a field that imexd does not know."""

    def __init__(self, rack):
        self.rack = rack
        name = f"{rack.domain}.{CLIQUE}"
        kind = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomainClique"}
        rack.call(
            "POST", "computedomaincliques", body={**kind, "metadata": {"name": name}, "future": "y"}
        )

    def start(self, node):
        def add(clique):
            taken = {row["index"] for row in clique.setdefault("daemons", [])}
            row = foreign_row(self.rack, node.name, min(set(range(18)) - taken))
            clique["daemons"].append({**row, "ipAddress": node.address})

        node.nodes_file.write_text("".join(f"compute-domain-daemon-{n:04d}\n" for n in range(18)))
        self.rack.edit_clique(add)

    def stop(self, node):
        def drop(clique):
            clique["daemons"] = [row for row in clique["daemons"] if row["nodeName"] != node.name]

        self.rack.edit_clique(drop)
        assert self.rack.clique()["future"] == "y"

    def is_linked_to(self, node, peer):
        return self.rack.rows()[node.name]["future"] == "x"


class GoDaemon:
    def __init__(self, rack):
        if not os.environ.get("GO_DAEMON"):
            pytest.skip("GO_DAEMON does not name NVIDIA's compute-domain-daemon")

    def start(self, node):
        node.mounts["/go-daemon"] = Path(os.environ["GO_DAEMON"])
        starts = node.starts
        node.start(["/go-daemon", *RUN[1:]])
        until(lambda: len(node.machine.journal("ready")) > starts)

    def stop(self, node):
        node.stop()

    def is_linked_to(self, node, peer):
        return f" {peer.address}\n" in read(f"{node.machine.root}/journal")


@pytest.mark.parametrize("theirs", [StandInDaemon, GoDaemon])
def test_a_rack_is_swapped_to_imexd_and_back_one_node_at_a_time(rack, theirs):
    nvidia, nodes = theirs(rack), [rack.add() for _ in range(3)]
    for node in nodes:
        nvidia.start(node)
    before, nodes_file, ours = indices(rack), nodes[0].nodes_file.read_bytes(), set()

    for node in nodes + nodes:
        if node not in ours:
            nvidia.stop(node)
        rack.remove(node)
        node.address = rack.fleet.new_address()
        rack.schedule(node)
        starts = [other.starts for other in nodes if other is not node]
        ours.symmetric_difference_update({node})
        start_ready(node, RUN) if node in ours else nvidia.start(node)

        wanted = [each.address for each in nodes]
        until(lambda w=wanted: all([at for _, at in each.lines[:3]] == w for each in ours))
        for other in set(nodes) - ours - {node}:
            until(lambda o=other, n=node: nvidia.is_linked_to(o, n))
        assert indices(rack) == before
        assert {each.nodes_file.read_bytes() for each in nodes} == {nodes_file}
        assert [other.starts for other in nodes if other is not node] == starts
