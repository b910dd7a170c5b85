import json

from imexd.peers.model import CLIQUE_LABEL
from imexd.report.domain import read_pod, survey


def pod(name, slot, clique="c", status=None, **report):
    report = {"v": 1, "at": 100, "phase": "ready", "ready": True, "slot": slot, **report}
    metadata = {"name": name, "labels": {"d": "x", CLIQUE_LABEL: clique}}
    metadata["annotations"] = {"imexd/status": json.dumps(report)}
    return {"metadata": metadata, "spec": {"nodeName": name}, "status": status or {}}


def problems(*pods):
    found = survey([read_pod(each, "d") for each in pods])["problems"]
    return [(problem["nodes"], problem["code"]) for problem in found]


def test_a_node_cut_off_from_all_is_one_problem_and_not_one_a_link():
    others = [pod(f"n{n}", n, links={"unreachable": "3"}) for n in range(3)]
    assert problems(*others, pod("z", 3, links={"unreachable": "0-2"})) == [
        (["z"], "peer-unreachable")
    ]


def test_a_pair_is_one_problem_even_if_its_sides_word_it_differently():
    one = pod("a", 0, daemon="READY", links={"down": "1"})
    for link, code in (("down", "peer-unreachable"), ("version-mismatch", "peer-version")):
        other = pod("b", 1, daemon="READY", links={link: "0"})
        assert problems(one, other) == [(["a", "b"], code)]


def test_a_pair_is_worded_the_same_whichever_side_reports_first():
    a_knows, b_knows = {"unreachable": "1"}, {"unreachable": "0"}
    for a, b in ((a_knows, {}), ({}, b_knows), (a_knows, b_knows)):
        found = problems(pod("a", 0, links=a), pod("b", 1, links=b))
        assert found == [(["a", "b"], "peer-unreachable")]


def test_a_peer_that_has_come_back_is_not_blamed_for_an_older_report():
    behind = pod("a", 0, daemon="READY", links={"down": "1"})
    for links in ({}, {"connected": "0"}):
        assert problems(behind, pod("b", 1, daemon="READY", links=links)) == []


def test_a_dead_nodes_last_report_is_not_believed():
    lost = {"conditions": [{"type": "Ready", "status": "False"}]}
    dead = pod("dead", 1, status=lost, links={"connected": "0"})
    assert problems(pod("a", 0, links={"unreachable": "1"}), dead) == [(["dead"], "pod-not-ready")]


def test_a_crash_looping_pod_shows_its_last_words():
    container = {
        "state": {"waiting": {}},
        "lastState": {"terminated": {"message": "no nvidia-imex"}},
    }
    node = read_pod(pod("a", 0, status={"containerStatuses": [container]}), "d")
    assert (node.ready, "no nvidia-imex" in node.problems[0].cause) == (False, True)


def test_a_report_of_an_earlier_container_is_ignored():
    running = [{"state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}]
    status = {"containerStatuses": running, "conditions": [{"type": "Ready", "status": "True"}]}
    assert problems(pod("a", None, status=status, ready=False, phase="waiting-for-fabric")) == []


def test_cliques_with_problems_come_first():
    pods = [pod("a", 0, "c1"), pod("b", 0, "c2", ready=False), pod("c", 0, "c3")]
    document = survey([read_pod(each, "d") for each in pods])
    assert [clique["clique"] for clique in document["cliques"]] == ["c2", "c1", "c3"]
    assert not document["ready"]
