"""What the status says, what becomes an incident, and when it is worth building anew."""

from dataclasses import replace

import pytest

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex import ctl
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.imex.links import LinkReading
from imexd.peers.model import Member
from imexd.policy import describe
from imexd.policy.decide import decide
from imexd.policy.events.node import Asked, FabricRead, FreshReadingsWanted, Judged, Troubled, Woke
from imexd.policy.events.running import ImexLogged, LinksRead, StateRead
from imexd.policy.events.runs import HolderSaid, RunSeen, Stopping
from imexd.policy.proofs import Hung
from imexd.policy.state import Call, Question, State
from tests.support.policy import CRASH, READY, REFUSED, Node, roster

DISK = Problem("unwritable", "the disk is full")


def codes(entries):
    return [each["code"] for each in entries]


def test_the_status_of_a_node_with_one_link_of_two():
    node = Node(2, http=("", 9410))
    node.view(1, roster(2), absent=(Member(5, "away", "127.1.0.5"),))
    node.at(2, HolderSaid(False, 3), RunSeen(1, 77), ImexLogged("580.2"))
    seen = {1: LinkReading("CONNECTED", "READY", "580.2", False, "CONNECTED", (2, 9))}
    node.answer(3, Question.LINKS, seen | {2: LinkReading("INVALID")})
    status = node.report()

    linked = {"slot": 1, "node": "n1", "address": "127.1.0.1", "line": "s1", "serving": True}
    linked |= {"link": "connected", "link_word": "CONNECTED", "link_back": "CONNECTED"}
    linked |= {"version": "580.2", "state": "READY", "unlinked": [2], "reconnecting": False}
    lost = {"slot": 2, "node": "n2", "address": "127.1.0.2", "line": "s2", "serving": True}
    lost |= {"link": "unreachable", "link_word": "INVALID", "link_back": None}
    lost |= {"version": None, "state": None, "unlinked": [], "reconnecting": True}
    assert status["peers"] == [linked, lost]
    assert status["daemon"] | {"restarts": None} == {
        "pid": 77,
        "state": "READY",
        "version": "580.2",
        "started_at": 0,
        "nodes_digest": roster().digest,
        "restarts": None,
        "last_failure": None,
        "import_errors": 0,
    }
    assert status["fabric"] == {"verdict": "fabric", "reason": "CLIQUE_ID is c", "healthy": True}
    place = {"slot": 0, "address": "127.0.0.9", "addressing": "names", "line": "s0", "usable": True}
    assert status.items() >= place.items()
    assert (status["http_port"], status["supervisor"]["restarts"]) == (9410, 3)
    assert status["absent"] == [{"slot": 5, "node": "away"}]
    assert [(e["code"], e["nodes"]) for e in node.state.incidents.entries] == [
        ("peer-absent", ["away"])
    ]


def test_the_status_of_a_node_that_knows_nothing():
    node = Node()
    node.state = State(Settings())
    status = node.report()

    unknown = "clique", "slot", "address", "addressing", "line", "http_port", "time_to_ready"
    assert {status[key] for key in unknown} == {None}
    assert {key for key, value in status["daemon"].items() if value is not None} == {
        "restarts",
        "import_errors",
    }
    assert (status["fabric"]["verdict"], status["fabric"]["healthy"]) == ("pending", False)
    assert (status["peers"], status["warnings"], status["terms"]) == ([], [], {})


def test_the_status_of_a_stopping_imex_has_no_state_and_keeps_the_version():
    node = Node(1)
    node.at(2, Stopping(Hung(30)))
    assert node.report()["daemon"]["state"] is None
    node.end(3)
    status = node.report()
    assert status["daemon"]["last_failure"]["code"] == "imex-hung"
    assert (status["daemon"]["version"], status["peers"][0]["line"]) == ("580.1", None)


@pytest.mark.parametrize(
    ("happens", "warned", "blocking"),
    [
        (lambda n: n.at(2, Troubled("files", (DISK,))), "unwritable", False),
        (lambda n: n.at(2, Troubled("devices", (DISK,))), "unwritable", False),
        (lambda n: n.view(2, roster(), warnings=(DISK,)), "unwritable", False),
        (lambda n: n.view(2, roster(), DISK, stale=True), "unwritable", True),
        (lambda n: n.view(2, roster(nodes=4)), "nodes-changed", True),
        (lambda n: n.answer(2, Question.FABRIC, given("d")), "clique-differs", True),
        (lambda n: n.answer(2, Question.FABRIC, failed(DISK)), "unwritable", True),
        (
            lambda n: n.answer(2, Question.FABRIC, replace(given("c"), warning=DISK)),
            "unwritable",
            False,
        ),
        (lambda n: n.answer(2, Question.LINKS, DISK), "unwritable", False),
    ],
)
def test_which_warnings_keep_jobs_away(happens, warned, blocking):
    happens(node := Node())
    status = node.report()
    assert (codes(status["warnings"]), codes(status["blockers"])) == ([warned], [warned] * blocking)
    assert (status["ready"], status["usable"]) == (True, not blocking)
    assert codes(node.state.incidents.entries) == [warned] * (warned != "nodes-changed")


def test_devices_matter_only_with_a_fabric_and_a_withdrawn_file_blocks_nothing():
    node = Node()
    node.state = State(Settings())
    node.answer(1, Question.FABRIC, given(""))
    node.at(1, Troubled("devices", (CRASH,)), Troubled("files", (DISK,)))
    assert codes(node.report()["warnings"]) == ["unwritable"]

    node = Node(file="/nodes")
    node.view(2, node.state.roster, DISK, stale=True)
    assert node.blockers() == []


@pytest.mark.parametrize(("in_use", "why"), [(True, "a job is on"), (None, "does not show")])
def test_a_restart_that_waits_says_why_and_since_when(in_use, why):
    node = Node(restart="when-idle")
    node.view(2, roster(nodes=4))
    node.answer(4.26, Question.JOBS, in_use)
    node.answer(6, Question.JOBS, in_use)
    status = node.report()

    assert (codes(status["blockers"]), status["restart_waiting_since"]) == (
        ["restart-waiting"],
        4.3,
    )
    assert why in status["blockers"][0]["cause"]
    node.view(7, roster())
    assert node.report()["restart_waiting_since"] is None


def test_too_few_links_are_an_incident_only_once_the_node_has_been_ready():
    node = Node(1, ready_when="peers")
    node.state.began_at = 0.5
    node.read_links(2, 0)
    node.report()
    assert (node.state.incidents.entries, node.state.time_to_ready) == ([], None)

    for now, connected in (3.1234, 1), (4, 0), (19, 0):
        node.read_links(now, connected)
        node.report()
    assert node.state.time_to_ready == 2.623
    assert "too-few-links" in codes(node.state.incidents.entries)


def test_a_crash_is_one_incident_until_the_next_imex_is_ready():
    node = Node()
    for step in (
        lambda: node.end(10),
        lambda: node.start(11),
        lambda: node.hear(12, READY),
        lambda: node.at(13, ImexLogged("", False, 2, "first"), ImexLogged("", False, 3, "second")),
    ):
        step()
        node.report()

    crash, imports = node.state.incidents.entries
    assert (crash["code"], crash["at"], crash["ended_at"]) == ("imex-exited", 10, 12)
    assert (imports["code"], imports["at"], imports["count"]) == ("import-failed", 13, 5)
    assert ("first" in imports["cause"], node.report()["daemon"]["import_errors"]) == (True, 5)


def test_a_supervisor_that_cannot_tell_yet_ends_no_incident_and_keeps_the_label():
    node = Node()
    node.at(2, Troubled("files", (DISK,)))
    node.report()
    Judged(ready=False, usable=False, faults=None).apply(node.state)
    assert node.state.incidents.entries[0]["ended_at"] is None
    assert describe.is_steadily_usable(node.state)


@pytest.mark.parametrize(
    ("happens", "still"),
    [
        (lambda n: n.at(24.9), True),
        (lambda n: n.at(25), False),
        (lambda n: n.hear(11, READY), True),
        (lambda n: n.read_links(11, 1), True),
        (lambda n: (n.answer(11, Question.FABRIC, given("c")), n.hear(11, READY)), True),
        (lambda n: (n.answer(11, Question.FABRIC, given("c")), n.read_links(11, 0)), True),
        (lambda n: (n.answer(11, Question.FABRIC, given("c")), n.read_links(11, 1)), False),
        (lambda n: n.hear(11, Answer(Outcome.STATE, "INIT_GPU")), False),
        (lambda n: n.hear(11, REFUSED), False),
        (lambda n: n.hear(11, ctl.failed(CRASH)), False),
        (lambda n: (n.ask(11, Question.STATE), n.at(14)), False),
        (lambda n: n.at(11, Stopping(Hung(30))), False),
        (lambda n: n.end(11), False),
        (lambda n: (n.end(11), n.start(11)), False),
    ],
)
def test_a_new_supervisor_catches_up_until_it_has_its_readings_or_bad_news(happens, still):
    node = Node(1)
    assert not describe.is_catching_up(node.state)
    node.replace_supervisor(10)
    happens(node)
    assert describe.is_catching_up(node.state) == still


def test_a_new_supervisor_without_a_fabric_catches_up_until_its_first_reading():
    node = Node()
    node.state = State(Settings())
    node.replace_supervisor(10)
    assert describe.is_catching_up(node.state)
    assert decide(node.state).reason.code == "fabric-unread"
    node.answer(11, Question.FABRIC, given(""))
    assert not describe.is_catching_up(node.state)


def test_the_events_of_a_healthy_node_are_no_news():
    state, call = Node().state, Call(Question.STATE, 1)
    routine = [Woke(1, 1), Asked(call), StateRead(call, READY), Troubled("files", ())]
    routine += [FreshReadingsWanted(1), ImexLogged(about_links=True)]
    news = [Woke(1, 1, late=True), StateRead(call, REFUSED), Troubled("files", (DISK,))]
    news += [ImexLogged("580.2"), ImexLogged(import_errors=1), HolderSaid(closing=True)]

    assert [event for event in routine + news if event.is_news(state)] == news
    state.failure, state.troubles["files"] = CRASH, (DISK,)
    assert StateRead(call, READY).is_news(state)  # it may end the crash loop
    assert not Troubled("files", (DISK,)).is_news(state)


def test_a_reading_is_no_news_if_it_repeats_a_fresh_one_and_all_is_well():
    node, call = Node(peers=2), Call(Question.LINKS, 2)
    node.read_links(2, connected=2)
    well = node.state.link_readings
    assert not LinksRead(call, well).is_news(node.state)
    assert not FabricRead(call, given("c")).is_news(node.state)
    assert FabricRead(call, given("other")).is_news(node.state)

    node.hear(60, READY)
    assert LinksRead(call, well).is_news(node.state)  # the last one had become too old
    node.read_links(61, connected=1)
    assert LinksRead(call, well).is_news(node.state)
    assert LinksRead(call, node.state.link_readings).is_news(node.state)  # the gap gets longer
