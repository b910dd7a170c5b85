"""Slots under replacement, loss and misfits, against a real API server."""

import json
import signal

import pytest

from imexd.peers.model import CLIQUE_LABEL, NOWHERE
from tests.support.nodes import start_ready
from tests.support.rack import CLIQUE, agree, slots_of
from tests.support.waiting import says, until


def holders(rack):
    return sorted(lease["spec"]["holderIdentity"] for lease in rack.items("leases"))


def test_old_and_new_pods_of_a_node_overlap(rack):
    peer, old = rack.form(2)
    slots = slots_of([peer, old])
    rack.delete_pod(old, grace=300)
    new = rack.add(old.name, address=old.address)
    new.start()

    assert "previous pod is still terminating" in says(new, "imex-in-use")
    assert (new.ready, old.ready) == (False, True)
    old.stop()
    until(lambda: agree([peer, new]))
    assert (slots_of([peer, new]), peer.starts) == (slots, 1)


def test_deleted_leases_come_back_even_for_an_absent_node(rack):
    stays, leaves = rack.form(2)
    slots = slots_of([stays, leaves])
    rack.remove(leaves)
    for lease in rack.items("leases"):
        rack.call("DELETE", "leases", lease["metadata"]["name"])

    until(lambda: holders(rack) == [stays.name, leaves.name])
    newcomer = start_ready(rack.add(tray=slots[leaves.name]))
    leaves.machine.set(tray=slots[stays.name])
    rack.schedule(leaves).start()
    until(lambda: agree([stays, leaves, newcomer]))
    assert (slots_of([stays, leaves]), stays.starts) == (slots, 1)


def test_a_new_tray_gets_the_slot_of_a_dead_node_once_its_pod_has_ended(rack):
    alive, dead = rack.form(2, MAX_NODES_PER_IMEX_DOMAIN="2")
    slot = dead.status["slot"]
    dead.stop(signal.SIGKILL)
    tray = rack.add("new-tray", tray=slot)
    tray.start()

    message = says(tray, "no-free-slot")
    assert f"{dead.name} holds slot {slot}" in message
    assert f"kubectl delete pod {dead.variables['POD_NAME']} --force" in message
    assert "new-tray is left out: it says: all 2 slots are taken" in says(alive, "misfit")
    assert (tray.starts, alive.ready) == (0, True)

    rack.delete_pod(dead, grace=2)  # with no kubelet it lingers, but is soon past its deadline
    until(lambda: agree([alive, tray]))
    assert (tray.status["slot"], alive.starts) == (slot, 1)


@pytest.mark.parametrize(
    ("variables", "knobs", "code"),
    [
        ({"IMEXD_ADDRESSING": "ips"}, {}, "terms-differ"),
        ({"MAX_NODES_PER_IMEX_DOMAIN": "36"}, {}, "terms-differ"),
        ({}, {"version": "570.124.06"}, "names-unsupported"),
    ],
)
def test_a_node_on_other_terms_waits_and_the_members_carry_on(rack, variables, knobs, code):
    member = start_ready(rack.add())
    misfit = rack.add("misfit", **knobs)
    misfit.start(**variables)

    says(misfit, code)
    assert "node misfit is left out" in says(member, "misfit")
    assert agree([member])
    assert (member.starts, misfit.starts) == (1, 0)


def test_auto_follows_the_members_already_there(rack):
    first = start_ready(rack.add(), IMEXD_ADDRESSING="ips")
    second = start_ready(rack.add())

    until(lambda: agree([first, second]))
    assert second.status["addressing"] == "ips"


def test_garbage_on_a_peer_is_named_and_reaches_no_file(rack):
    node = start_ready(rack.add(tray=0))
    before = node.hosts_file.read_bytes(), node.nodes_file.read_bytes()
    notes = {"imexd/slot": "3\n127.6.6.6 evil\x1b[2J", "imexd/status": "[" * 5000}
    rack.create_pod("bad-note", "127.6.6.6", {CLIQUE_LABEL: CLIQUE}, notes)
    rack.stand_in("bad-slot", 99)
    rack.stand_in("bad-address", 4, address="0.0.0.0")
    rack.stand_in("placeholder", 5, address=NOWHERE)

    until(lambda: len(node.status["warnings"]) == 4)
    named = [warning["cause"].split()[1] for warning in node.status["warnings"]]
    assert named == ["bad-address", "bad-note", "bad-slot", "placeholder"]
    assert (node.hosts_file.read_bytes(), node.nodes_file.read_bytes()) == before
    assert "\x1b" not in node.command("status").stdout
    assert (node.ready, node.starts) == (True, 1)


def test_a_claim_on_a_members_slot_is_named_however_old_it_says_it_is(rack):
    node = start_ready(rack.add(tray=4))
    rack.stand_in("forger", 4, since_ms=1)

    assert f"it claims slot 4, which {node.name} holds" in says(node, "misfit")
    assert agree([node])
    assert node.starts == 1


def test_a_stripped_claim_label_or_report_is_put_back_without_a_restart(rack):
    def notes():
        return rack.items("pods")[0]["metadata"].get("annotations", {})

    node = start_ready(rack.add(tray=4))
    until(lambda: "imexd/status" in notes())
    metadata = {"labels": {CLIQUE_LABEL: None}, "annotations": None}
    rack.call("PATCH", "pods", node.variables["POD_NAME"], {"metadata": metadata})

    until(lambda: notes().keys() == {"imexd/slot", "imexd/status"})
    assert (json.loads(notes()["imexd/slot"])["slot"], node.starts, node.ready) == (4, 1, True)


def test_a_restarted_container_keeps_its_slot(rack):
    node = start_ready(rack.add(tray=4))
    node.stop(signal.SIGKILL)
    node.machine.set(tray=9)

    assert start_ready(node).status["slot"] == 4
