"""`compute-domain-daemon` in the pod of NVIDIA's driver. tests/peers/driver has the finer cases."""

import signal

import pytest

from imexd.peers.driver import names
from imexd.peers.model import CLIQUE_LABEL
from tests.support.driver import CHECK, RUN, DomainRack, DriverRack, OldRack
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
    nodes = [rack.add() for _ in range(6)]
    for node in nodes:
        node.start(RUN)
    until(lambda: agree(nodes))
    assert sorted(rack.indices().values()) == list(range(6))

    for node in nodes:
        node.send(signal.SIGTERM)
    assert [node.stop() for node in nodes] == [0] * 6
    assert rack.rows() == {}


def test_a_replaced_pod_gets_its_index_back_rather_than_the_lowest(rack):
    first, second = start(rack, 2)
    rack.remove(first)
    rack.remove(second)
    start_ready(rack.schedule(second), RUN)

    assert rack.indices() == {second.name: 1}


def test_without_a_clique_it_labels_its_pod_and_passes(rack):
    node = start_ready(rack.add(), RUN, CLIQUE_ID="")

    until(lambda: rack.items("pods")[0]["metadata"]["labels"].get(CLIQUE_LABEL) == "")
    assert (node.execute(*CHECK).returncode, node.starts, rack.clique()) == (0, 0, {})


def test_it_notices_two_nodes_swapping_indices(rack):
    (node,) = start(rack, 1)
    one, two = rack.foreign_row("one", 1), rack.foreign_row("two", 2)
    rack.edit_rows(lambda rows: rows.extend([one, two]))
    until(lambda: node.machine.journal("signal"))

    def swap(rows):
        rows[1]["index"], rows[2]["index"] = 2, 1

    rack.edit_rows(swap)
    until(lambda: [at for _, at in node.lines[1:3]] == [two["ipAddress"], one["ipAddress"]])
    until(lambda: len(node.machine.journal("signal")) == 2)
    assert node.starts == 1


def test_check_ignores_ready_when_and_keeps_its_answer_while_ctl_cannot_run(rack):
    node = start_ready(rack.add(ctl="hang-matrix"), RUN)
    rack.edit_rows(lambda rows: rows.append(rack.foreign_row("far", 1, status="Ready")))
    node.stop(signal.SIGKILL)
    node.start(RUN, IMEXD_READY_WHEN="peers")
    says(node, "links-unknown")
    assert (node.ready, node.execute(*CHECK).returncode) == (False, 0)

    (node.machine.bin / "nvidia-imex-ctl").unlink()
    says(node, "missing-binary")
    beats(node, 1)
    assert (node.execute(*CHECK).returncode, rack.rows()[node.name]["status"]) == (0, "Ready")


def test_of_two_pods_on_one_node_the_older_keeps_its_row_and_its_imex(rack):
    (old,) = start(rack, 1)
    new = rack.add(old.name)
    new.volume("/imexd", old.folder / "imexd")
    new.start(RUN)
    says(new, "pod-overlap")
    beats(old, 1)
    assert (rack.rows()[old.name]["ipAddress"], old.ready) == (old.address, True)

    rack.remove(old)
    until(lambda: new.ready)
    assert (rack.rows()[old.name]["ipAddress"], old.starts, new.starts) == (new.address, 1, 1)


def test_under_v25_8_0_it_takes_the_unpadded_names_and_asks_for_nothing_forbidden(
    cluster, fleet, namespaces
):
    rack = OldRack(cluster, fleet)
    swapped = rack.add()
    swapped.nodes_file.write_text("\n".join(names.slot_names("unpadded", "", 18)))
    nodes = [start_ready(swapped, RUN), start_ready(rack.add(), RUN)]
    plain = start_ready(rack.add(), RUN, CLIQUE_ID="")
    until(lambda: is_linked(nodes))
    until(lambda: [row["status"] for row in rack.rows().values()] == ["Ready"] * 3)

    assert swapped.lines[1] == ("compute-domain-daemon-1", nodes[1].address)
    assert swapped.hosts_file.read_text().count("compute-domain-daemon-1\n") == 1
    assert (swapped.status["warnings"], rack.forbidden()) == ([], [])
    assert swapped.execute("imexd", "doctor").returncode == 0
    assert [node.stop() for node in (*nodes, plain)] == [0] * 3
    assert rack.rows() == {}


def test_with_addresses_imex_starts_once_the_domain_is_complete(cluster, fleet, namespaces):
    rack = DomainRack(cluster, fleet, addresses_for=2)
    first, second = rack.add(), rack.add()
    first.start(RUN)
    says(first, "too-few-nodes")
    second.start(RUN)
    until(lambda: is_linked([first, second]))

    assert first.nodes_file.read_text().split() == [first.address, second.address]
    assert (first.starts, second.starts) == (1, 1)


def test_peers_notice_nothing_when_a_supervisor_is_killed(rack):
    first = rack.add()
    first.own_pids = False
    start_ready(first, RUN)
    second = start_ready(rack.add(), RUN)
    until(lambda: {row["status"] for row in rack.rows().values()} == {"Ready"})
    until(lambda: is_linked([first, second]))
    version, pid = rack.clique()["metadata"]["resourceVersion"], first.status["daemon"]["pid"]
    first.signal_supervisor(signal.SIGKILL)
    until(lambda: first.status.get("supervisor", {}).get("restarts") and is_linked([first, second]))
    beats(first, 1)
    assert rack.clique()["metadata"]["resourceVersion"] == version

    rack.edit_rows(lambda rows: rows.pop(0))
    until(lambda: rack.rows().get(first.name, {}).get("status") == "Ready")
    assert (first.status["daemon"]["pid"], rack.indices()[first.name]) == (pid, 0)


def test_only_check_with_imex_peers_fails_on_a_peer_with_another_nodes_file(rack):
    (node,) = start(rack, 1)
    assert node.execute(*CHECK, "--imex-peers").returncode == 0
    start_ready(rack.add(), RUN, IMEXD_SLOT_NAMES="hashed")

    until(lambda: node.execute(*CHECK, "--imex-peers").returncode == 1)
    assert node.execute(*CHECK, "--imex-peers=true").returncode == 1
    assert node.execute(*CHECK, "--imex-peers=false").returncode == 0
    assert (node.execute(*CHECK).returncode, node.starts) == (0, 1)
