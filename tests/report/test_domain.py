import json

import pytest

from imexd.cli.domain_view import sections
from imexd.peers.model import CLIQUE_LABEL
from imexd.report.domain import read_pod, survey
from imexd.report.domain.absences import KeptSlot
from imexd.report.domain.pods import Place


def pod(name, slot, clique="c", status=None, **report):
    report = {"v": 1, "at": 100, "phase": "ready", "ready": True, "slot": slot, **report}
    metadata = {"name": name, "labels": {"d": "x", CLIQUE_LABEL: clique}}
    metadata["annotations"] = {"imexd/status": json.dumps(report)}
    return {"metadata": metadata, "spec": {"nodeName": name}, "status": status or {}}


def problems(*pods):
    found = survey([read_pod(each, "d") for each in pods])["problems"]
    return [(problem["nodes"], problem["code"]) for problem in found]


def test_a_node_cut_off_from_all_is_one_problem_and_not_one_a_link():
    others = [pod(f"n{n}", n, links={"connected": "0-2", "unreachable": "3"}) for n in range(3)]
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
    for links, found in (({}, [(["a", "b"], "links-unknown")]), ({"connected": "0"}, [])):
        assert problems(behind, pod("b", 1, daemon="READY", links=links)) == found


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


def rack(size=18, **report):
    """Healthy members, whose reports are as today's imexd writes them."""
    report = {"imexd": "0.2.0", "usable": True, "daemon": "READY", **report}
    report.setdefault("links", {"connected": "0-17"})
    return [pod(f"n{n:02}", n, **report) for n in range(size)]


def judged(pods, leases=None):
    document = survey([read_pod(each, "d") for each in pods], leases)
    nodes = [node for clique in document["cliques"] for node in clique["nodes"]]
    found = [(problem["code"], *problem["nodes"]) for problem in document["problems"]]
    return found, [node["node"] for node in nodes if not node["usable"]], document


CLAIM = '{"v":1,"slot":0,"slots":18,"addressing":"names","since_ms":1}'


def claiming(pods, domain="x", owner="set"):
    for each in pods:
        each["metadata"]["annotations"]["imexd/slot"] = CLAIM
        each["metadata"]["labels"]["d"] = domain
        each["metadata"]["ownerReferences"] = [{"uid": owner}]
    return pods


def test_absent_nodes_are_one_problem_and_leave_the_released_verdict_alone():
    found, _, document = judged(rack(16, absent={"16": "y", "17": "z"}))

    assert (found, document["ready"]) == ([("node-absent", "y", "z")], True)
    assert "-{0016,0017} -p" in document["problems"][0]["fix"]
    text = "\n".join(sections(document))
    assert text.startswith("16 of 18 nodes can run a job, 1 problem\n* y and z: absent")
    assert "16/18 ready, imexd 0.2.0" in text


def test_the_latest_report_says_who_is_absent_unless_the_leases_do():
    pods = [*rack(2, absent={"5": "forgotten"}), pod("z", 2, at=200, imexd="0.2.0")]
    assert judged(pods)[0] == []
    assert judged(pods, [KeptSlot(Place("", "x", "c"), 5, "y")])[0] == [("node-absent", "y")]


def test_a_clique_without_any_pod_is_missed_unless_its_nodes_have_moved():
    for node, expected in (("y", [("node-absent", "y")]), ("n00", [])):
        assert judged(rack(2), [KeptSlot(Place("", "x", "old"), 0, node)])[0] == expected


def test_a_node_that_waits_in_a_new_pod_is_one_problem():
    waiting = pod("z", None, "", ready=False, reason={"code": "fabric-pending"})
    assert judged([*rack(2, absent={"2": "z"}), waiting])[0] == [("fabric-pending", "z")]


def test_a_node_in_another_clique_or_without_its_fabric_is_named():
    for members, odd in (
        (rack(3, absent={"3": "z"}), pod("z", 0, "another-rack.1")),
        (rack(3, absent={"3": "z"}), pod("z", None, "", phase="no-fabric")),
        (rack(3), pod("z", 0, "c.2")),
    ):
        assert judged([*members, odd])[:2] == ([("clique-split", "z")], ["z"])


def test_pods_with_another_domain_are_named():
    for owner, names in (("set", "yz"), ("canary", "z")):
        odd = claiming([pod(name, 0) for name in names], "typo", owner)
        assert judged(claiming(rack(3)) + odd)[0] == [("domain-split", *names)]


def test_what_is_parted_on_purpose_is_no_split():
    second_rack, partition = [pod("z", 0, "other.1")], [pod("y", 0, "c.2"), pod("z", 1, "c.2")]
    second_release = claiming([pod("y", 0), pod("z", 1)], "theirs", "their-set")
    compute_domain = [pod("z", 0)]
    compute_domain[0]["metadata"]["labels"]["d"] = "another-uid"
    for others in (second_rack, partition, second_release, compute_domain):
        assert judged(claiming(rack(3)) + others)[0] == []


def test_a_node_that_knows_it_is_cut_off_is_one_problem_and_cannot_run_a_job():
    others = rack(17, links={"connected": "0-16", "unreachable": "17"})
    today = {"imexd": "0.2.0", "usable": False, "warnings": [{"code": "cut-off"}]}
    for report in (today, {}):
        cut = pod("z", 17, links={"unreachable": "0-16"}, **report)
        assert judged([*others, cut])[:2] == ([("peer-unreachable", "z")], ["z"])


def test_a_node_that_has_lost_a_gpu_cannot_run_a_job_whichever_version_says_so():
    for report in ({"imexd": "0.2.0", "usable": False}, {}):
        sick = pod("z", 2, warnings=[{"code": "fabric-failed"}], **report)
        assert judged([*rack(2), sick])[:2] == ([("fabric-failed", "z")], ["z"])


def test_it_is_never_green_while_a_ready_node_cannot_run_a_job():
    assert judged([*rack(2), pod("z", 2, usable=False)])[0] == [("too-few-links", "z")]


@pytest.mark.parametrize("living", [1, 8, 17])
def test_nodes_that_are_powered_off_are_silent_and_nobody_blames_a_firewall(living):
    links = {"connected": f"0-{living - 1}", "unreachable": f"{living}-17"}
    found, unusable, document = judged(rack(living, at=200, links=links) + rack()[living:])

    dead = [f"n{n:02}" for n in range(living, 18)]
    assert (found, unusable) == ([("node-silent", name) for name in dead], dead)
    assert document["ready"], "the exit status is the released one"


def test_one_peer_of_many_that_reports_first_does_not_make_a_node_silent():
    first = pod("z", 3, at=200, links={"connected": "1-2", "unreachable": "0"})
    found = judged([*rack(3, links={"connected": "0-3"}), first])[:2]
    assert found == ([("peer-unreachable", "n00", "z")], [])


def test_a_differing_setting_is_named_in_place_of_the_links_that_it_breaks():
    others = rack(3, terms={"SERVER_PORT": "50000"}, links={"connected": "0-2", "unreachable": "3"})
    odd = pod("z", 3, terms={"SERVER_PORT": "50010"}, links={"unreachable": "0-2"})
    found, unusable, document = judged([*others, odd])

    assert (found, unusable) == ([("setting-differs", "z")], ["z"])
    assert "SERVER_PORT is 50010 there, but 50000 on n00" in document["problems"][0]["cause"]


RUNNING = {"state": {"running": {"startedAt": "1970-01-01T00:01:00Z"}}}
KILLED = {"state": {"waiting": {}}, "lastState": {"terminated": {"reason": "OOMKilled"}}}


@pytest.mark.parametrize("kind", ["initContainerStatuses", "containerStatuses"])
@pytest.mark.parametrize(
    ("supervisor", "holder", "phase", "words"),
    [
        (KILLED, RUNNING, "unsupervised", "is down (OOMKilled)"),
        (KILLED, KILLED, "not-running", "imexd is not running"),
        (KILLED, {"state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}, "not-running", ""),
        (RUNNING, KILLED, "not-running", "the container that holds IMEX"),
    ],
)
def test_each_of_the_charts_containers_is_judged_by_itself(kind, supervisor, holder, phase, words):
    status = {"containerStatuses": [{"name": "imexd", **supervisor}, {"name": "theirs", **RUNNING}]}
    status.setdefault(kind, []).append({"name": "imex", **holder})
    node = read_pod(pod("a", 0, status=status, daemon="READY"), "d")
    assert (node.phase, node.ready, words in node.problems[0].cause) == (phase, False, True)


def test_imex_is_said_to_run_on_only_while_its_peers_show_it():
    containers = [{"name": "imexd", **KILLED}, {"name": "imex", **RUNNING}]
    alone = pod("z", 2, status={"containerStatuses": containers}, daemon="READY")
    for peers, words in (
        (rack(1, links={"connected": "2"}), "but IMEX runs on"),
        (rack(1, links={"unreachable": "2"}), "have lost their links"),
        ([], "no peer can tell whether IMEX still runs"),
    ):
        (problem,) = judged([*peers, alone])[2]["problems"]
        assert (problem["code"], words in problem["cause"]) == ("supervisor-down", True)


def test_a_containers_restarts_count_only_where_the_report_leaves_them_out():
    status = {"containerStatuses": [{"name": "imexd", "restartCount": 2, **RUNNING}]}
    assert read_pod(pod("a", 0, status=status, restarts=1), "d").restarts == 3
    assert read_pod(pod("a", 0, status=status, restarts=1, imexd="0.2.0"), "d").restarts == 1


def test_nvidias_empty_clique_label_is_no_fabric():
    theirs = pod("a", None, "", {"conditions": [{"type": "Ready", "status": "True"}]})
    del theirs["metadata"]["annotations"]
    document = judged([theirs])[2]
    assert sections(document)[0].endswith("0 problems; 0 can run a job; 1 without a fabric")


def test_a_compute_domains_name_and_mixed_versions_are_shown():
    document = judged([*rack(1, domain_name="training"), pod("z", 1)])[2]
    title, _, *rows = sections(document)[1].split("\n")

    assert title == "Domain training, clique c: 2/2 ready, imexd 0.1.0 and 0.2.0"
    assert [row.split()[5] for row in rows] == ["0.2.0", "0.1.0"]
    assert document["cliques"][0]["domain"] == "x"


def test_a_cut_link_leaves_its_nodes_usable_but_not_for_one_job():
    pods = rack(4)
    pods[1] = rack(4, links={"connected": "0,2", "unreachable": "3"})[1]
    found, unusable, document = judged(pods)

    assert (found, unusable) == ([("peer-unreachable", "n01", "n03")], [])
    assert sections(document)[0].startswith("3 of 4 nodes can run a job, 1 problem")


@pytest.mark.parametrize(
    ("blockers", "unusable"), [([], []), ([{"code": "fabric-degraded"}], ["z"])]
)
def test_a_report_says_which_of_its_warnings_block(blockers, unusable):
    slow = pod("z", 2, warnings=[{"code": "fabric-degraded"}], blockers=blockers)
    assert judged([*rack(2), slow])[:2] == ([("fabric-degraded", "z")], unusable)


def test_nvidias_daemon_is_said_to_be_unchecked_which_is_no_problem():
    theirs = [
        pod(name, None, status={"conditions": [{"type": "Ready", "status": "True"}]})
        for name in "ab"
    ]
    for each in theirs:
        del each["metadata"]["annotations"]
    found, unusable, document = judged(theirs)

    assert (found, unusable) == ([], [])
    assert "a and b: GPUs and channel are unchecked" in sections(document)[0]
