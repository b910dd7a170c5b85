"""One verdict, from today's statuses: for `imexd wait`, the label and a pod's annotation."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imexd.status import link_check, published, verdict, waiting
from imexd.status.nodes import from_annotation, members_of

NAMES = "abcd"
LOST = {"code": "fabric-failed", "cause": "GPU 0 reports 'GPU is lost'", "fix": "reset it"}
SLOW = {"code": "fabric-degraded", "cause": "Bandwidth: Degraded", "fix": ""}


def status(name="a", peers=None, **changes):
    """Of one node of a healthy rack. `peers` changes its rows, by name."""
    rows = [
        {"slot": slot, "node": each, "address": f"127.9.0.{slot + 1}", "line": each}
        | {"link": "connected", "link_back": "CONNECTED", "state": "READY", "unlinked": []}
        | {"serving": None, "reconnecting": False, "version": "580.95.05"}
        | (peers or {}).get(each, {})
        for slot, each in enumerate(NAMES)
    ]
    own = rows.pop(NAMES.index(name))
    daemon = {"state": "READY", "version": "580.95.05", "nodes_digest": "1", "restarts": {}}
    return (
        {key: own[key] for key in ("slot", "node", "address", "line")}
        | {"v": 1, "phase": "ready", "ready": True, "clique": "k.1", "peers": rows, "terms": {}}
        | {"reason": {"code": "ready", "cause": "", "fix": ""}, "warnings": [], "blockers": []}
        | {"daemon": daemon, "supervisor": {"version": "0.3.0"}, "incidents": [], "absent": []}
        | {"usable": True, "http_port": None, **changes}
    )


def look(own, *names):
    return waiting.look(lambda _: link_check.answer(own, True), names, 0)


def blockers(own, **theirs):
    members = members_of(own, {NAMES.index(name): each for name, each in theirs.items()})
    return [(each.code, *each.nodes) for each in verdict.judge(members) if each.blocks]


@pytest.mark.parametrize(("problem", "blocks"), [(LOST, True), (SLOW, False)])
def test_wait_the_label_a_peer_and_the_annotation_agree(problem, blocks):
    sick = status("b", warnings=[problem], blockers=[problem] * blocks)
    (told,) = verdict.judge([from_annotation("b", published.from_status(sick))])

    assert (told.cause, told.blocks) == (problem["cause"], blocks)
    assert (look(sick).passed, verdict.is_usable(sick)) == (not blocks, not blocks)
    assert blockers(status(), b=sick) == [(problem["code"], "b")] * blocks


def test_wait_passes_warnings_on_and_says_what_it_could_not_check():
    assert look(status(warnings=[SLOW]), "b", "c").notes() == [
        "a: [fabric-degraded] Bandwidth: Degraded",
        "b and c: [unchecked] clique, GPUs and channel are unchecked: "
        "peers are asked only where imexd has IMEXD_HTTP set",
    ]


def test_linked_nodes_of_two_racks_are_no_place_for_a_job():
    members = members_of(status(), {1: status("b", clique="other.1"), 2: status("c")})
    found = link_check.check(members, [], {})

    assert (list(found.missing), found.linked) == (["b"], ["c", "d"])
    assert found.missing["b"].cause == "the NVLink clique is other.1 there, but k.1 on a"
    assert blockers(status(), b=status("b", phase="no-fabric")) == [("clique-split", "b")]


@pytest.mark.parametrize("rows", [{"b": {"unlinked": [3]}}, {"d": {"unlinked": [1]}}])
def test_a_cut_between_two_other_nodes_fails_only_a_job_that_has_both(rows):
    own = status(peers=rows)

    assert {n: why.code for n, why in look(own).missing.items()} == dict.fromkeys(
        "bd", "peer-unreachable"
    )
    assert (look(own, "a", "b", "c").passed, verdict.is_usable(own)) == (True, True)


def test_a_node_that_all_refuse_is_one_problem():
    rows = {"b": {"unlinked": [3]}, "c": {"unlinked": [3]}, "d": {"link": "nodes-file-mismatch"}}
    assert blockers(status(peers=rows)) == [("peer-nodes-file", "d")]


def test_where_ctl_cannot_ask_two_peers_their_own_statuses_show_the_cut():
    own = status(peers={name: {"state": "UNAVAILABLE", "unlinked": [0, 1, 2, 3]} for name in "bd"})
    cut = status("b", peers={"d": {"link": "unreachable"}})
    assert (blockers(own), blockers(own, b=cut)) == ([], [("peer-unreachable", "b", "d")])


def test_a_peers_older_status_does_not_outweigh_a_fresh_reading():
    for row in ({"state": "WAITING_FOR_RECOVERY"}, {"link": "down", "state": "UNAVAILABLE"}):
        (found,) = blockers(status(peers={"b": row}), b=status("b"))
        assert (found[0], "b" in found) == ("peer-down", True)


@pytest.mark.parametrize(
    ("row", "names", "usable"),
    [
        ({"link": "unreachable"}, "b", True),
        ({"link": "unreachable"}, "bc", False),
        ({"link": "unreachable", "reconnecting": True}, "bcd", True),
        ({"link": "down", "state": "UNAVAILABLE"}, "bc", True),
        ({"link": "unknown", "state": None}, "bcd", False),
    ],
)
def test_a_node_is_usable_while_it_reaches_half_of_its_live_peers(row, names, usable):
    assert verdict.is_usable(status(peers=dict.fromkeys(names, row))) == usable


def test_the_answer_has_what_0_2_reads():
    sides = json.loads(link_check.answer(status(), True))["sides"]
    assert (sides["0"]["line"], len(sides)) == ("a", 4)
    assert sides["1"] == {"line": "b", "state": "READY", "word_back": "CONNECTED"}


SCALAR = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
JUNK = SCALAR | st.lists(SCALAR | st.just({})) | st.dictionaries(st.text(max_size=2), SCALAR)


@settings(max_examples=150, derandomize=True)
@given(st.sampled_from(sorted(status())), st.sampled_from(sorted(status()["peers"][0])), JUNK)
def test_a_damaged_status_gives_printable_problems_and_no_error(key, row_key, junk):
    for damaged in (
        status("b", **{key: junk}) if key != "peers" else status("b") | {key: junk},
        status("b", peers={"c": {row_key: junk}}),
    ):
        found = verdict.judge(members_of(status(), {1: damaged}))
        text = json.dumps({"v": 1, "fresh": True, "status": damaged | {"http_port": None}})
        if answer := link_check.read_answer(text.encode()):
            found += verdict.judge(members_of(answer[0], {}))
        assert all(str(problem).isprintable() for problem in found)
