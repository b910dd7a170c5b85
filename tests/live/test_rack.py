"""Forming a rack from pods, against a real API server."""

import json
import signal
import subprocess
import time

import pytest

from imexd.peers.model import CLIQUE_LABEL, NOWHERE
from tests.support.cluster import Cluster
from tests.support.nodes import is_linked, start_ready
from tests.support.rack import CLIQUE, DOMAIN_LABEL, OTHER_CLIQUE, PodRack, agree, slots_of
from tests.support.waiting import beats, log_of, reason, says, until


def test_18_nodes_agree_and_survive_the_replacement_of_one_pod_and_then_of_all(rack):
    rack.stand_in("other-rack", 0, labels={CLIQUE_LABEL: OTHER_CLIQUE})
    rack.stand_in("other-domain", 1, labels={DOMAIN_LABEL: "domain-b"})
    nodes = rack.form(18)

    assert len({node.nodes_file.read_bytes() for node in nodes}) == 1
    assert [node.command("probe").returncode for node in nodes] == [0] * 18
    slots = slots_of(nodes)
    assert sorted(slots.values()) == list(range(18))

    moved, replaced_at = nodes[7], time.monotonic()
    rack.replace(moved)
    until(lambda: agree(nodes))
    for node in set(nodes) - {moved}:
        wanted = f"{slots[moved.name]} {moved.address}"
        until(lambda n=node, w=wanted: w in [e.detail for e in n.machine.journal("connected")])
        until(lambda n=node: any(e.at > replaced_at for e in n.machine.journal("signal")))
        assert node.starts == 1
    assert slots_of(nodes) == slots
    assert not any(node.machine.journal("dns-query") for node in nodes)

    for node in nodes:
        node.send(signal.SIGTERM)
    for node in nodes:
        rack.remove(node)
    for node in nodes[::-2] + nodes[::2]:
        node.address = rack.fleet.new_address()
        rack.schedule(node).start()
    until(lambda: agree(nodes))
    assert slots_of(nodes) == slots
    assert not rack.forbidden()


def test_a_node_takes_its_tray_and_keeps_the_other_lines_of_the_hosts_file(rack):
    node = rack.add(tray=11)
    node.hosts_file.write_text("127.0.0.1 localhost\n# theirs\n127.9.9.9 storage")
    start_ready(node)

    assert node.status["slot"] == 11
    assert node.hosts_file.read_text().startswith(
        "127.0.0.1 localhost\n# theirs\n127.9.9.9 storage\n"
    )
    assert [at for _, at in node.lines] == [NOWHERE] * 11 + [node.address] + [NOWHERE] * 6
    assert [e["nodes"] for e in log_of(node) if "nodes" in e] == [[name for name, _ in node.lines]]
    assert rack.items("pods")[0]["metadata"]["labels"][CLIQUE_LABEL] == CLIQUE


def test_with_names_a_peer_that_leaves_costs_neither_restart_nor_signal(rack):
    peer = rack.stand_in("peer", 3)
    node = start_ready(rack.add())
    rack.call("DELETE", "pods", peer["metadata"]["name"], {"gracePeriodSeconds": 0})

    until(lambda: agree([node]))
    beats(node, 2)
    assert (node.starts, node.machine.journal("signal")) == (1, [])


def test_the_last_of_several_changes_within_the_signal_window_reaches_the_daemon(rack):
    node = start_ready(rack.add(retry=600, tray=0))
    name = rack.stand_in("peer", 1)["metadata"]["name"]
    until(lambda: node.machine.journal("signal"))
    for _ in range(3):
        rack.set_address(name, rack.fleet.new_address())
    rack.call("DELETE", "pods", name, {"gracePeriodSeconds": 0})
    last = start_ready(rack.add("peer", tray=1))

    until(lambda: f"1 {last.address}" in [e.detail for e in node.machine.journal("connected")])
    assert node.starts == 1


def test_an_imex_before_580_gets_names_but_never_a_signal(rack):
    nodes = rack.form(2, knobs={"version": "570.158.01"})
    rack.replace(nodes[1])

    until(lambda: agree(nodes) and is_linked(nodes))
    assert (nodes[0].status["addressing"], nodes[0].starts) == ("names", 1)


def test_with_addresses_only_a_new_one_restarts_and_a_burst_restarts_once(rack):
    first, second = rack.form(2, knobs={"version": "570.124.06"})
    assert first.status["addressing"] == "ips"
    by_slot = sorted((first, second), key=lambda node: node.status["slot"])
    assert first.nodes_file.read_text() == "".join(f"{node.address}\n" for node in by_slot)
    starts = first.starts

    rack.remove(second)
    until(lambda: not first.status["peers"])
    beats(first, 2)
    rack.schedule(second).start()
    until(lambda: agree([first, second]))
    assert first.starts == starts

    free = sorted(set(range(18)) - set(slots_of([first, second]).values()))
    for slot in free[:5]:
        rack.stand_in(f"new-{slot}", slot, addressing="ips")
    until(lambda: len(first.lines) == 7 and first.ready)
    assert first.starts == starts + 1
    assert first.status["daemon"]["restarts"]["crash"] == 0


@pytest.mark.isolated
@pytest.mark.parametrize("addressing", ["names", "ips"])
def test_a_rack_forms_over_ipv6(fleet, tmp_path, addressing):
    addresses = ["fd00:1::a", "fd00:1::b"]
    for address in addresses:
        subprocess.run(["ip", "address", "add", address, "dev", "lo", "nodad"], check=True)
    with Cluster(tmp_path) as cluster:
        rack = PodRack(cluster, fleet)
        nodes = [rack.add(address=address) for address in addresses]
        for node in nodes:
            node.start(IMEXD_ADDRESSING=addressing)

        until(lambda: agree(nodes) and is_linked(nodes))
        assert nodes[0].status["addressing"] == addressing


def test_the_first_start_waits_for_the_expected_nodes_and_for_its_own_address(rack):
    node = rack.add()
    rack.set_status(node.variables["POD_NAME"], podIP=None, podIPs=None)
    node.start(IMEXD_EXPECT_NODES="2")
    says(node, "no-address")
    rack.set_address(node.variables["POD_NAME"], node.address)

    assert "1 of the 2 expected" in says(node, "too-few-nodes")
    assert "1 of the 2 expected" in node.command("probe").stdout
    assert any("1 of the 2 expected" in entry["event"] for entry in log_of(node))
    assert (node.starts, node.command("probe", "liveness").returncode) == (0, 0)
    peer = start_ready(rack.add())
    until(lambda: node.ready)
    rack.remove(peer)
    node.signal_daemon(signal.SIGKILL)
    until(lambda: node.starts == 2 and node.ready)


def test_the_slot_names_are_restored_while_it_runs_and_before_every_launch(rack):
    node = start_ready(rack.add())
    node.hosts_file.write_text("127.0.0.1 localhost\n")
    until(lambda: agree([node]))

    node.hosts_file.write_text("127.0.0.1 localhost\n")
    node.signal_daemon(signal.SIGKILL)

    until(lambda: node.starts == 2 and agree([node]))
    assert node.status["daemon"]["restarts"]["crash"] == 1


def test_a_node_moves_to_a_new_clique_after_two_readings(rack):
    stays, moves = rack.form(2, IMEXD_FABRIC_INTERVAL="0.3")
    moves.machine.set(clique=OTHER_CLIQUE)

    until(lambda: moves.status["clique"] == OTHER_CLIQUE and agree([moves]) and agree([stays]))
    assert not {line for line, _ in moves.lines} & {line for line, _ in stays.lines}
    assert stays.lines[0][0] not in moves.hosts_file.read_text()
    assert (stays.starts, moves.status["daemon"]["restarts"]["clique-changed"]) == (1, 1)


def test_a_node_without_a_fabric_says_so_once_and_watches_nothing(rack):
    node = start_ready(rack.add(smi="no-fabric"))

    notes = until(lambda: rack.items("pods")[0]["metadata"].get("annotations"))
    assert json.loads(notes["imexd/status"])["phase"] == "no-fabric"
    assert ([each["verb"] for each in until(rack.requests)], node.starts) == (["patch"], 0)


def test_a_pod_without_a_domain_says_so(rack):
    node = rack.add()
    node.start(IMEXD_DOMAIN_LABEL="example.com/domain")

    assert "has no label example.com/domain" in says(node, "no-domain")


def test_a_settled_rack_only_watches(rack):
    nodes = rack.form(2)

    def published():
        notes = [
            pod["metadata"]["annotations"].get("imexd/status", "{}") for pod in rack.items("pods")
        ]
        return all("connected" in json.loads(note).get("links", {}) for note in notes)

    until(published)
    beats(nodes[0], 2)
    before = len(rack.requests())
    beats(nodes[0], 4)
    assert [each["verb"] for each in rack.requests()[before:] if each["verb"] != "watch"] == []
    assert reason(nodes[0])["code"] == "ready"
    lists = [each["requestURI"] for each in rack.requests() if each["verb"] == "list"]
    assert ["resourceVersion=" in uri for uri in lists] == [True] * 4, "lists must hit the cache"
