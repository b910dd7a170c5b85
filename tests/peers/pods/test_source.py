"""The pod source, whole, against an API server in memory. Every view that it gives is kept."""

import json
import time

import pytest

from imexd.common.settings import Settings
from imexd.peers.model import CLIQUE_LABEL, NOWHERE, Candidate
from imexd.peers.roster_json import roster_from_json, roster_to_json
from imexd.peers.saved import Saved
from imexd.supervisor.connect import connect
from tests.support.stepped import MemoryApi, SteppedRuntime

LABELS = {Settings.domain_label: "d", CLIQUE_LABEL: "c"}


class Node:
    busy = False  # with a job, so that the supervisor puts off every stop

    def __init__(self, rack, name, tray, address, **settings):
        self.rack, self.name, self.tray, self.address = rack, name, tray, address
        self.uid = rack.add_pod(name, address, labels={Settings.domain_label: "d"})
        settings = {"peers": "pods", "addressing": rack.addressing, **settings}
        self.settings = Settings(name, name, "ns", self.uid, address, **settings)
        self.start()

    def start(self, adopted=None):
        self.views, self.running, self.stops, rack = [], adopted, 0, self.rack
        self.source, self.publisher, _ = connect(
            self.settings, None, rack.runtime, Saved(), adopted, self.see, print, rack.api
        )
        self.source.join(Candidate("c", self.tray, True))

    def see(self, view):
        """A supervisor whose IMEX starts at once, and stops only for a proof or other nodes."""
        self.views.append(view)
        own, roster = self.running, view.roster
        if own:
            assert roster, "a kept roster was dropped"
            assert roster.me.slot == own.me.slot or own.addressing == "ips"
        if own and (view.outvoted or (view.rival and view.rival.outranks(own))):
            if not self.busy:
                self.stop()
        elif roster and not (own and self.busy and own.nodes != roster.nodes):
            self.running = roster
            self.source.keep(roster)

    def stop(self):
        self.running, self.stops = None, self.stops + 1
        self.source.keep(None)

    def serve(self):
        self.source.set_serving(True)
        self.publisher.publish({"daemon": "READY", "nodes_digest": self.roster.digest})

    @property
    def roster(self):
        return self.views[-1].roster

    @property
    def warnings(self):
        return [each.code for each in self.views[-1].warnings]


class Rack:
    def __init__(self, addressing):
        self.runtime, self.addressing = SteppedRuntime(), addressing
        self.api, self.run, self.launched = MemoryApi(self.runtime), self.runtime.run, {}

    def stamp(self, offset=0):
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.runtime.wall() + offset))

    def add_pod(self, name, address, labels=LABELS, node=None):
        metadata = {"labels": labels, "creationTimestamp": self.stamp()}
        spec, status = {"nodeName": node or name}, {"podIP": address}
        pod = self.api.put("pods", name, metadata=metadata, spec=spec, status=status)
        return pod["metadata"]["uid"]

    def form(self, *names):
        nodes = [Node(self, name, n, f"10.0.0.{n + 1}") for n, name in enumerate(names)]
        self.run(5)
        for node in nodes:
            node.serve()
        self.run(5)
        for node in nodes:
            self.launched[node], node.views[:] = node.roster, node.views[-1:]
        return nodes

    def kill(self, node):
        """Its pod stays."""
        del self.launched[node]
        for mirror in node.source._membership.mirrors:
            mirror.stop()
        node.source.close(0)
        node.publisher.detach(0)

    def claim(self, name, text=None, **fields):
        terms = {"v": 1, "clique": "c", "slots": 18, "addressing": self.addressing, "since_ms": 1}
        text = json.dumps(terms | fields) if fields else text
        self.api.put("pods", name, metadata={"annotations": {"imexd/slot": text}})

    def lease(self, slot):
        prefix = self.api.store.select("leases")[0]["metadata"]["name"][:-4]
        return f"{prefix}{slot:04d}"

    def give_lease(self, slot, holder):
        spec = {"holderIdentity": holder}
        self.api.put("leases", self.lease(slot), metadata={"labels": LABELS}, spec=spec)

    def assert_no_restart(self):
        self.run(60)
        for node, first in self.launched.items():
            for roster in (view.roster for view in node.views):
                assert roster, node.name
                assert (roster.nodes, roster.me[:3]) == (first.nodes, first.me[:3])
            assert not node.stops


@pytest.fixture(params=["names", "ips"])
def rack(request):
    return Rack(request.param)


def addresses(node):
    return [member.address for member in node.roster.members]


def test_nodes_with_no_tray_that_start_together_do_not_conflict(rack):
    nodes = [Node(rack, f"n{n}", None, f"10.0.0.{n + 1}") for n in range(18)]
    rack.api.fault = lambda method, _: rack.api.cut("silently") if method == "POST" else None
    rack.run(5)  # so nobody hears of another's Lease
    assert sorted(node.roster.me.slot for node in nodes) == list(range(18))
    assert rack.api.count("POST", "leases") == 18


def test_a_node_joins_with_eight_requests(rack):
    nodes = rack.form(*"abc")
    assert {tuple(addresses(node)) for node in nodes} == {("10.0.0.1", "10.0.0.2", "10.0.0.3")}
    assert len(rack.api.calls) == 3 * 8


@pytest.mark.parametrize("text", [None, "garbage", '{"v":2}', '{"v":1,"address":"nonsense"}'])
def test_an_absent_nodes_damaged_lease_is_mended_for_those_who_come_later(rack, text):
    stays, absent, _ = rack.form(*"abc")
    rack.kill(absent)
    rack.api.delete("pods", "b")
    rack.api.put("leases", rack.lease(1), metadata={"annotations": {"imexd/lease": text}})
    rack.assert_no_restart()

    rack.kill(stays)
    rack.api.delete("pods", "a")
    successor = Node(rack, "a", 0, stays.address)
    rack.assert_no_restart()
    assert successor.roster.nodes == stays.roster.nodes


@pytest.mark.parametrize(
    "edit",
    [
        {"metadata": {"annotations": {"imexd/lease": '{"v":1,"address":"10.9.9.9"}'}}},
        {"spec": {"holderIdentity": ""}},
        {"spec": {"holderIdentity": "c"}},
        {"metadata": {"labels": {Settings.domain_label: None}}},
    ],
)
@pytest.mark.parametrize("absent", [True, False])
def test_an_edited_lease_restarts_nobody_and_its_holder_puts_it_back(rack, edit, absent):
    _, holder, _ = rack.form(*"abc")
    before = rack.api.store.get("leases", rack.lease(1))
    if absent:
        rack.kill(holder)
        rack.api.delete("pods", "b")
    rack.api.put("leases", rack.lease(1), **edit)
    rack.assert_no_restart()

    after = rack.api.store.get("leases", rack.lease(1))
    assert after["metadata"]["labels"] == LABELS
    if not absent:
        assert after["metadata"]["annotations"] == before["metadata"]["annotations"]
        assert after["spec"]["holderIdentity"] == "b"


def test_members_follow_once_a_peer_runs_without_a_forgotten_nodes_line():
    rack = Rack("ips")
    stays, absent, replaced = rack.form(*"abc")
    for node in (absent, replaced):
        rack.kill(node)
        rack.api.delete("pods", node.name)
    rack.run(1)
    assert [member.node for member in stays.views[-1].absent] == ["b", "c"]
    rack.give_lease(1, "")
    successor = Node(rack, "c", 2, replaced.address)
    rack.assert_no_restart()
    assert stays.views[-1].absent == ()

    successor.serve()
    rack.run(5)
    assert stays.roster.nodes == successor.roster.nodes == ("10.0.0.1", "10.0.0.3")


@pytest.mark.parametrize(
    "claim",
    [
        {"text": None},
        {"text": "\x1b[2J"},
        {"v": 2},
        {"slot": 0},
        {"slot": 9},
        {"slot": 1, "slots": 36},
        {"slot": 1, "clique": "other"},
    ],
)
def test_a_silent_peers_lost_or_edited_claim_changes_nothing(rack, claim):
    first, silent, last = rack.form(*"abc")
    rack.kill(silent)
    rack.claim("b", **claim)
    rack.assert_no_restart()
    for node in (first, last):
        assert {tuple(m[:3] for m in view.roster.members) for view in node.views} == {
            ((0, "a", "10.0.0.1"), (1, "b", "10.0.0.2"), (2, "c", "10.0.0.3"))
        }


@pytest.mark.parametrize("with_lease", [False, True])
def test_a_forged_older_claim_unseats_nobody(rack, with_lease):
    nodes = rack.form(*"ab")
    rack.add_pod("forger", "10.6.6.6")
    rack.claim("forger", slot=0)
    if with_lease:
        rack.run(1)
        rack.give_lease(0, "forger")
    rack.assert_no_restart()
    assert [(addresses(n), n.warnings) for n in nodes] == [
        (["10.0.0.1", "10.0.0.2"], ["misfit"])
    ] * 2

    late = Node(rack, "late", 5, "10.0.0.6")
    rack.run(5)
    assert "10.6.6.6" not in addresses(late)


def test_a_dead_nodes_claim_and_lease_that_a_restore_brings_back_unseat_nobody(rack):
    rack.api.put("pods", "ghost", metadata={"creationTimestamp": rack.stamp(-600)})
    nodes = rack.form(*"ab")
    rack.api.cut()
    rack.api.put(
        "pods",
        "ghost",
        metadata={"labels": LABELS},
        spec={"nodeName": "ghost"},
        status={"podIP": "10.6.6.6"},
    )
    rack.claim("ghost", slot=0)
    rack.give_lease(0, "ghost")
    rack.assert_no_restart()
    assert [addresses(node) for node in nodes] == [["10.0.0.1", "10.0.0.2"]] * 2


def test_an_older_peer_cannot_be_moved_onto_a_members_slot_by_hand(rack):
    (older,) = rack.form("a")
    younger = Node(rack, "b", 1, "10.0.0.2")
    rack.run(5)
    younger.serve()
    rack.kill(older)
    rack.launched[younger], younger.views[:] = younger.roster, []
    rack.claim("a", slot=1)
    rack.run(1)
    rack.give_lease(1, "a")
    rack.assert_no_restart()
    assert addresses(younger) == ["10.0.0.1", "10.0.0.2"]


def test_a_majority_on_other_terms_unseats_nobody(rack):
    (member,) = rack.form("a")
    for slot in (1, 2, 3):
        rack.add_pod(f"other{slot}", f"10.6.6.{slot}")
        rack.claim(f"other{slot}", slot=slot, slots=36)
        rack.give_lease(slot, f"other{slot}")
    rack.assert_no_restart()
    assert member.warnings == ["misfit"] * 3


def test_nodes_that_start_together_on_different_terms_end_on_one():
    rack = Rack("names")
    nodes = [Node(rack, f"n{n}", n, f"10.0.0.{n + 1}", slots=18 + 18 * (n == 0)) for n in range(3)]
    rack.run(10)
    assert len({node.roster.nodes for node in nodes if node.roster}) == 1
    assert {node.views[-1].wait.code for node in nodes if not node.roster} == {"terms-differ"}


def two_in_one_slot(rack):
    first, witness = rack.form(*"ab")
    asleep = [worker for worker in rack.runtime.workers if worker.started]
    for worker in asleep:
        worker.blocked = True
    rack.claim("a", None)
    rack.api.delete("leases", rack.lease(0))
    later = Node(rack, "later", 0, "10.0.0.9")
    rack.run(5)
    later.serve()
    assert later.roster.me.slot == 0
    for worker in asleep:
        worker.blocked = False
    return first, witness, later


def test_of_two_that_really_run_in_one_slot_the_later_moves(rack):
    first, witness, later = two_in_one_slot(rack)
    rack.run(30)
    assert all(view.roster.me.slot == 0 for view in first.views)
    assert len({(n.roster.nodes, tuple(addresses(n))) for n in (first, witness, later)}) == 1
    assert len(later.roster.peers) == 2
    assert (first.stops, later.stops) == (0, int(rack.addressing == "names"))


def test_the_later_one_keeps_the_slot_without_a_fight_until_its_imex_is_stopped():
    rack = Rack("names")
    first, _, later = two_in_one_slot(rack)
    later.busy = True
    rack.run(500)
    assert (later.roster.me.slot, later.views[-1].rival) == (0, ("a", first.roster.since, True))
    assert rack.api.count("PUT", "leases") < 20

    later.stop()
    rack.run(5)
    assert (first.roster.me.slot, len(first.roster.peers), first.stops) == (0, 2, 0)


def test_an_imex_that_started_on_an_outdated_view_gets_its_slot_back():
    rack = Rack("names")
    _, _, later = two_in_one_slot(rack)
    outdated = later.roster
    rack.run(30)
    later.running, later.busy = outdated, True
    later.source.keep(outdated)
    rack.run(5)
    assert later.views[-1].rival.outranks(outdated)


def test_a_change_of_addresses_that_is_undone_while_a_job_runs_needs_no_restart():
    rack = Rack("ips")
    node, peer = rack.form(*"ab")
    launched, node.busy = node.roster, True
    rack.kill(peer)
    assert node.views[-1].listed_at is None
    rack.api.cut()
    rack.add_pod("passing", "10.0.0.7")
    rack.claim("passing", slot=5)
    rack.run(5)
    assert "10.0.0.7" in node.roster.nodes
    assert 0 <= rack.runtime.now() - node.views[-1].listed_at <= 5

    rack.api.delete("pods", "passing")
    rack.run(5)
    assert node.roster.nodes == launched.nodes


def test_a_pending_change_of_addresses_is_called_off_while_the_members_cannot_be_read():
    rack = Rack("ips")
    (node,) = rack.form("a")
    launched, node.busy = node.roster, True
    rack.add_pod("new", "10.0.0.7")
    rack.claim("new", slot=5)
    for status, extra in ((None, ("10.0.0.7",)), (503, ()), (None, ("10.0.0.7",))):
        rack.api.fault = lambda *_, status=status: status
        rack.api.cut()
        rack.run(60)
        assert node.roster.nodes == launched.nodes + extra


def test_with_addresses_and_no_slot_left_the_later_one_is_stopped_and_says_why():
    rack = Rack("ips")
    first = Node(rack, "a", 0, "10.0.0.1", slots=1)
    rack.run(5)
    asleep = rack.runtime.workers[:]
    for worker in asleep:
        worker.blocked = True
    rack.claim("a", None)
    rack.api.delete("leases", rack.lease(0))
    later = Node(rack, "later", 0, "10.0.0.9", slots=1)
    rack.run(5)
    for worker in asleep:
        worker.blocked = False
    rack.run(300)
    assert (first.stops, later.stops, later.views[-1].wait.code) == (0, 1, "no-free-slot")


def test_a_node_leaves_its_clique_only_once_its_imex_is_stopped(rack):
    node, peer = rack.form(*"ab")
    node.source.join(Candidate("other", 0, True))
    rack.assert_no_restart()
    assert len(peer.roster.peers) == 1

    node.stop()
    rack.run(5)
    assert (node.roster.clique, peer.roster.peers) == ("other", ())


def test_two_peers_that_have_swapped_slots_unseen_are_followed(rack):
    witness, *swapped = rack.form(*"abc")
    for node in swapped:
        rack.kill(node)
    for name, slot in (("b", 2), ("c", 1)):
        rack.claim(name, slot=slot)
        rack.give_lease(slot, name)
    rack.run(1)
    assert [peer.node for peer in witness.roster.peers] == ["b", "c"]  # it may be a restore

    rack.assert_no_restart()
    assert [peer.node for peer in witness.roster.peers] == ["c", "b"]


def test_a_stripped_label_and_claim_are_put_back(rack):
    node, peer = rack.form(*"ab")
    before = rack.api.store.get("pods", "a")["metadata"]
    gone = {"labels": dict.fromkeys(LABELS), "annotations": dict.fromkeys(before["annotations"])}
    rack.api.put("pods", "a", metadata=gone)
    rack.assert_no_restart()

    after = rack.api.store.get("pods", "a")["metadata"]
    assert (after["labels"], after["annotations"].keys()) == (LABELS, before["annotations"].keys())
    assert after["annotations"]["imexd/slot"] == before["annotations"]["imexd/slot"]
    assert not any(view.stale or view.warnings for view in node.views)
    assert peer.roster.peers[0].serving


def test_a_terminating_pod_says_so_and_keeps_its_imex_even_through_an_outage(rack):
    node, peer = rack.form(*"ab")
    rack.api.put("pods", "a", metadata={"deletionTimestamp": rack.stamp(20)})
    rack.run(1)
    assert (node.warnings, node.views[-1].stale) == (["pod-superseded"], True)
    rack.run(20)
    assert (node.warnings, peer.roster.peers) == (["pod-dropped"], ())

    rack.add_pod("heir", node.address)
    rack.claim("heir", slot=0)
    rack.run(1)
    rack.api.fault = lambda *_: 503
    rack.api.cut()
    del rack.launched[peer]
    rack.assert_no_restart()
    assert (node.warnings, node.views[-1].stale) == (["api-error", "pod-dropped"], True)


def test_a_deleted_pod_knows_it_and_stops_writing(rack):
    (node,) = rack.form("a")
    rack.api.delete("pods", "a")
    rack.api.calls.clear()
    rack.assert_no_restart()
    assert node.warnings == ["pod-dropped"]
    assert rack.api.count("PATCH", "pods") <= 3


def test_a_second_pod_on_the_node_is_only_a_warning_while_it_lasts(rack):
    (node,) = rack.form("a")
    rack.add_pod("second", "10.0.0.7", node="a")
    rack.assert_no_restart()
    assert node.warnings == ["pod-superseded"]
    rack.api.delete("pods", "second")
    rack.assert_no_restart()
    assert (node.warnings, node.views[-1].stale) == ([], False)


@pytest.mark.parametrize("skew", [-1e6, 1e6])
def test_a_clock_step_changes_nothing(rack, skew):
    rack.form(*"ab")
    stored = len(rack.api.store.history)
    rack.runtime.skew = skew
    rack.api.cut()
    rack.assert_no_restart()
    assert len(rack.api.store.history) == stored


def test_an_adopted_roster_lasts_through_an_outage_and_its_return_stores_nothing(rack):
    node, _ = rack.form(*"ab")
    launched, stored = node.roster, len(rack.api.store.history)
    rack.kill(node)
    rack.api.fault = lambda *_: 503
    node.start(adopted=roster_from_json(json.loads(json.dumps(roster_to_json(launched)))))
    rack.launched[node] = launched
    rack.assert_no_restart()
    assert node.warnings == ["api-error"]

    rack.api.fault = lambda *_: None
    rack.assert_no_restart()
    assert (node.roster, node.warnings, len(rack.api.store.history)) == (launched, [], stored)


def test_a_new_pod_of_a_peer_is_not_mistaken_for_the_old_one():
    rack = Rack("names")
    node, peer = rack.form(*"ab")
    rack.kill(peer)
    rack.api.delete("pods", "b")
    rack.add_pod("b2", "10.0.0.8", node="b")
    rack.run(1)
    assert list(node.roster.hosts.values())[:2] == ["10.0.0.1", NOWHERE]
