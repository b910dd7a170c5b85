"""Most tests run twice: on a ComputeDomainClique, and on a ComputeDomain."""

import json

import pytest

from imexd.kube.api import ApiError
from imexd.peers.driver import names
from imexd.peers.driver.membership import LIST_EVERY
from imexd.peers.model import CLIQUE_LABEL
from tests.support.driver import DomainRack, DriverRack, OldRack
from tests.support.rack import OTHER_CLIQUE
from tests.support.waiting import until

with_patches = pytest.mark.parametrize("sources", [DriverRack, DomainRack], indirect=True)


def eventually(sources, condition):
    """Pods are listed from the server's cache, which may lag."""
    until(lambda: sources.settle(after=LIST_EVERY) or condition())


def own_pod(rack, source):
    return rack.call("GET", "pods", source.variables["POD_NAME"])["metadata"]


def test_rows_follow_joining_serving_and_leaving_within_the_drivers_rbac(sources, rack):
    first, second = sources.join(), sources.join()
    assert rack.indices() == {first.name: 0, second.name: 1}
    assert first.roster.peers == (second.roster.me._replace(serving=True),)
    assert first.roster.nodes == second.roster.nodes == names.slot_names("plain", "", 18)

    second.serving = False
    sources.settle()
    assert [row["status"] for row in rack.rows().values()] == ["Ready", "NotReady"]
    sources.leave(first)
    sources.settle()
    assert (list(rack.rows()), second.roster.peers, second.codes) == ([second.name], (), [])
    assert not first.api.errors.keys() & {"403"}


def test_a_supervisor_that_adopts_writes_nothing_until_it_knows_more(sources, rack):
    source = sources.join(left_behind="compute-domain-daemon-7\n", IMEXD_SLOT_NAMES="hashed")
    roster, version = source.roster, rack.table()["metadata"]["resourceVersion"]
    del source.variables["IMEXD_SLOT_NAMES"]
    source.serving = None
    source.restart_supervisor()
    sources.settle()

    assert (source.roster, rack.table()["metadata"]["resourceVersion"]) == (roster, version)


def test_an_edited_or_pruned_row_is_put_back_and_restarts_nobody(sources, rack):
    first, second = sources.join(), sources.join()
    before = rack.rows()
    edits = [{"index": 5}, {"index": 0}, {"index": -3}, {"ipAddress": "127.9.9.9"}]
    for edit in (*edits, {"cliqueID": "c"}, None):
        rack.edit_rows(lambda rows, edit=edit: rows[1].update(edit) if edit else rows.pop())
        sources.settle()

        assert rack.rows() == before
        assert (first.restarts, second.restarts, first.codes, second.codes) == (0, 0, [], [])


def test_a_slot_that_another_daemon_takes_is_kept_with_a_warning(sources, rack):
    first, second = sources.join(), sources.join()
    rack.edit_rows(lambda rows: rows.__setitem__(1, rack.foreign_row("taker", 1)))
    sources.settle()
    assert (second.restarts, second.codes) == (0, ["slot-contested", "misfit"])
    assert [peer.node for peer in first.roster.peers] == [second.name]
    assert rack.rows()["taker"]["future"] == "x"

    rack.edit_rows(list.reverse)
    sources.settle()
    assert (second.restarts, rack.rows()[second.name]["status"]) == (0, "NotReady")

    rack.edit_rows(lambda rows: rows.pop(0))
    sources.settle()
    assert (second.codes, rack.rows()[second.name]["status"]) == ([], "Ready")
    assert "imexd/slot" not in own_pod(rack, second).get("annotations", {})


@with_patches
def test_of_two_that_run_one_slot_the_later_moves(sources, rack):
    older = sources.join("z")
    rack.edit_rows(list.clear)
    later = sources.add("a")
    sources.settle(later)
    sources.settle(later, after=2)  # its patience with the queue
    assert later.roster.me.slot == older.roster.me.slot

    eventually(sources, lambda: rack.indices() == {"z": 0, "a": 1})
    assert (older.restarts, later.restarts, older.codes, later.codes) == (0, 1, [], [])


def test_an_old_claim_that_nobody_stands_behind_unseats_nobody(make_sources):
    sources = make_sources(DriverRack)
    rack, dead = sources.rack, sources.join("dead")
    rack.edit_rows(lambda rows: rows.append(rack.foreign_row("earlier rival", 0)))
    sources.settle()
    backup = rack.rows()["dead"]
    assert "imexd/slot" in own_pod(rack, dead)["annotations"]
    sources.all.remove(dead)
    rack.edit_rows(list.clear)
    member = sources.join()
    sources.settle(after=2)  # its patience with the queue

    rack.edit_rows(lambda rows: rows.insert(0, backup))
    for _ in range(3):
        sources.settle(after=LIST_EVERY)
    assert (member.roster.me.slot, member.restarts, member.codes) == (0, 0, ["slot-contested"])


def test_a_second_pod_waits_for_the_one_that_has_the_row(sources, rack):
    old = sources.join("node")
    new = sources.join("node")
    assert (new.codes, old.codes) == (["pod-overlap"], [])
    assert rack.rows()["node"]["ipAddress"] == old.address

    sources.leave(old)
    eventually(sources, lambda: new.roster)
    assert rack.rows()["node"]["ipAddress"] == new.address


def test_a_second_pod_does_not_take_the_pruned_row_of_a_ready_one(sources, rack):
    old = sources.join("node")
    rack.set_status(old.variables["POD_NAME"], conditions=[{"type": "Ready", "status": "True"}])
    rack.edit_rows(list.clear)
    new = sources.add("node")
    sources.settle(new)
    sources.settle()

    assert (new.codes, rack.rows()["node"]["ipAddress"]) == (["pod-overlap"], old.address)


def test_a_row_that_a_second_pod_takes_is_not_fought_over_and_is_taken_back(sources, rack):
    old = sources.join("node")
    other = rack.pod_variables("node", address := rack.fleet.new_address())
    rack.edit_rows(lambda rows: rows[0].update(ipAddress=address))
    sources.settle()
    assert (old.codes, rack.rows()["node"]["ipAddress"]) == (["pod-dropped"], address)

    rack.call("DELETE", "pods", other["POD_NAME"], {"gracePeriodSeconds": 0})
    eventually(sources, lambda: rack.rows()["node"]["ipAddress"] == old.address)
    assert (old.restarts, old.codes) == (0, [])


@pytest.mark.parametrize("grace", [300, 0])
def test_a_pod_that_is_deleted_and_still_runs_warns_and_keeps_its_imex(sources, rack, grace):
    source = sources.join()
    rack.delete_pod(source, grace)
    eventually(sources, lambda: source.codes == ["pod-superseded"])
    rack.edit_rows(list.clear)
    sources.settle()

    assert (source.restarts, source.codes, rack.rows()) == (0, ["pod-dropped"], {})


def test_404s_from_a_proxy_do_not_end_the_upkeep_of_the_row(sources, rack, monkeypatch):
    def refuse(*_, **__):
        raise ApiError(404, "api-not-found", "from a proxy", "")

    source = sources.join()
    source.serving = False
    step = source.membership.step(source.roster, source.roster, serving=False)
    with monkeypatch.context() as proxy:
        proxy.setattr(source.api, "request", refuse)
        with pytest.raises(ApiError):
            step.request()

    step = source.membership.step(source.roster, source.roster, serving=False)  # with no new list
    step.request()
    assert (rack.rows()[source.name]["status"], step.view) == ("NotReady", source.view)


def test_text_in_a_row_stays_text(sources, rack):
    source = sources.join()
    rack.edit_rows(lambda rows: rows.append(rack.foreign_row("a\x1b[2J\nb", 1)))
    sources.settle()

    assert source.roster.peers[0].node == "a?[2J b"


@with_patches
@pytest.mark.parametrize("clique", ["c.1", ""])
def test_the_pods_clique_label_is_put_back(sources, rack, clique):
    source = sources.join(CLIQUE_ID=clique)
    patch = {"metadata": {"labels": {CLIQUE_LABEL: None}}}
    rack.call("PATCH", "pods", source.variables["POD_NAME"], patch)

    eventually(sources, lambda: own_pod(rack, source)["labels"].get(CLIQUE_LABEL) == clique)


def test_a_joiner_with_another_leftover_form_adapts(sources, rack):
    first = sources.join()
    joiner = sources.join(left_behind="compute-domain-daemon-5e7f03ab-0000\n")

    assert (joiner.roster.nodes, first.restarts, first.codes) == (first.roster.nodes, 0, [])


@pytest.mark.parametrize("line", ["compute-domain-daemon-0", "compute-domain-daemon-5e7f-0000"])
def test_the_form_that_nvidias_daemon_left_behind_is_passed_on(sources, line):
    swapped, fresh = sources.join(left_behind=f"\ufeff{line} \r\n"), sources.join()

    assert swapped.roster.nodes[0] == fresh.roster.nodes[0] == line


def test_a_changed_record_of_the_form_is_a_warning_and_a_deleted_one_is_put_back(sources, rack):
    source = sources.join()
    rack.record_form("hashed")
    sources.settle()
    assert source.codes == ["slot-names-differ"]

    rack.record_form(None)
    sources.settle(after=LIST_EVERY)
    assert rack.table()["metadata"]["annotations"] == {"imexd/slot-names": "plain"}
    assert (source.restarts, source.codes) == (0, [])


@with_patches
@pytest.mark.parametrize("recorded", [None, "hashed"])
def test_a_joiner_follows_what_the_members_run_before_any_record(sources, rack, recorded):
    member = sources.join()
    sources.all.remove(member)
    member.pod.patch(
        annotations={"imexd/status": json.dumps({"v": 1, "nodes_digest": member.roster.digest})}
    )
    rack.record_form(recorded)

    joiner = sources.join(left_behind="compute-domain-daemon-0\n")
    assert joiner.roster.nodes == member.roster.nodes


def test_a_full_clique_names_who_holds_the_slots(sources):
    holder, extra = (sources.join(MAX_NODES_PER_IMEX_DOMAIN="1") for _ in range(2))

    assert extra.codes == ["no-free-slot"]
    assert holder.name in extra.view.wait.cause


def test_each_clique_of_a_domain_has_its_own_indices(make_sources):
    sources = make_sources(DomainRack)
    one, other, two = sources.join(), sources.join(CLIQUE_ID=OTHER_CLIQUE), sources.join()

    assert sources.rack.indices() == {one.name: 0, other.name: 0, two.name: 1}
    assert ([peer.node for peer in one.roster.peers], one.codes) == ([two.name], [])


def test_a_later_domain_of_the_same_name_is_left_alone(make_sources):
    sources = make_sources(DomainRack)
    member, rack = sources.join(), sources.rack
    rack.cluster.call("DELETE", rack.path())
    rack.create_domain()
    joiner = sources.join()

    assert (member.restarts, member.codes, joiner.codes) == (0, ["no-domain"], ["no-domain"])
    assert rack.rows() == {}


def test_under_v25_8_nodes_without_a_fabric_write_rows_and_a_leaver_resets_the_domain(make_sources):
    sources = make_sources(OldRack, addresses_for=2)
    rack = sources.rack
    first, second = (sources.join(CLIQUE_ID="", MAX_NODES_PER_IMEX_DOMAIN="1") for _ in range(2))
    found = [(row["cliqueID"], row["index"], row["status"]) for row in rack.rows().values()]
    assert (found, first.roster) == ([("", 0, "Ready"), ("", 1, "Ready")], None)

    rack.cluster.call("PATCH", f"{rack.path()}/status", {"status": {"status": "Ready"}})
    sources.settle()
    sources.leave(second)
    assert rack.table()["status"]["status"] == "NotReady"


@pytest.mark.parametrize("kind", [DomainRack, OldRack])
def test_with_addresses_only_a_complete_domain_starts_or_changes_imex(make_sources, kind):
    sources = make_sources(kind, addresses_for=3)
    first, far = sources.join(), sources.join(CLIQUE_ID=OTHER_CLIQUE)
    assert first.codes == ["too-few-nodes"]
    second = sources.join()
    assert first.roster.nodes == second.roster.nodes == (first.address, second.address)
    assert far.roster.nodes == (far.address,)

    sources.rack.edit_rows(lambda rows: rows.pop(0))
    sources.settle()
    assert (list(sources.rack.rows())[-1], first.codes) == (second.name, [])
    sources.rack.edit_rows(list.reverse)
    sources.settle()
    assert first.codes == ["rows-reordered"]

    sources.leave(second)
    sources.settle()
    assert (first.restarts, first.codes) == (0, ["too-few-nodes"])
    third = sources.join()
    assert (first.roster.nodes, first.restarts, far.restarts) == (
        (first.address, third.address),
        1,
        0,
    )
