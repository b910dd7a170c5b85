"""What the next supervisor learns from the last, and from the history file."""

import pytest

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.peers.model import Candidate
from imexd.policy import memory
from imexd.policy.events.node import HistoryRead
from imexd.policy.events.running import FilesChecked, Signalled
from imexd.policy.events.runs import HolderSaid, Stopping
from imexd.policy.incidents import MOST_INCIDENTS, Incidents
from imexd.policy.proofs import AddressChanged, CliqueMoved, Hung, NodesChanged
from imexd.policy.state import Question, State
from tests.support.policy import CRASH, READY, Node, roster


def recalled(past, pod=""):
    HistoryRead(past).apply(state := State(Settings(pod_uid=pod), wall=99))
    return state


def test_the_next_supervisor_writes_the_record_that_it_was_given():
    node = Node(1, restart="when-idle")
    node.end(2)
    node.report()
    node.start(3)
    node.hear(4, READY)
    node.at(4, FilesChecked(roster(2).hosts, ("key",)), Signalled())
    node.view(4, roster(nodes=4))
    node.answer(7, Question.JOBS, True)
    node.at(8, Stopping(Hung(30)))
    before = memory.record(node.state)
    before["run"]["gate_open"] = False  # a reading, which is not handed on

    node.replace_supervisor(9)
    assert memory.record(node.state) == before
    assert (before["run"]["signalled_at"], before["run"]["waiting_for_job_since"]) == (4, 7)
    assert (before["outage"], before["run"]["stop_cause"]) == (CRASH.as_json(), "hang")


def test_an_adopted_imex_is_asked_at_once_and_its_node_applies_for_the_same_clique():
    node = Node(1, file="/nodes")
    node.replace_supervisor(9)

    assert (node.due(Question.STATE), node.due(Question.GIVEN_FILE)) == (9, 9)
    assert (node.state.candidate, node.state.last_run) == (Candidate("c", None, True), 1)
    assert (node.state.view.given_signature, node.state.run.answers.state_since) == ("1", 9)


def test_a_crash_loop_goes_on_under_the_next_supervisor_with_a_new_five_minutes():
    node = Node()
    node.end(2)
    node.replace_supervisor(200)
    state = node.state
    assert (state.failure, state.failures, state.failing_since) == (CRASH, 1, 200)
    assert (state.ended_by, state.fabric.last_clique, state.fabric.clique) == ("crash", "c", None)


@pytest.mark.parametrize(
    "proof", [CliqueMoved("c", "d"), AddressChanged("a", "b"), NodesChanged(()), Hung(30)]
)
def test_only_a_hang_leaves_the_roster_good_for_the_next_imex(proof):
    node = Node()
    node.at(2, Stopping(proof))
    node.replace_supervisor(3)
    assert bool(node.state.roster) == isinstance(proof, Hung)
    assert node.state.run.stop_reason == proof.reason


def test_a_cause_of_a_later_release_counts_as_a_crash():
    memory.adopt(state := State(Settings()), memory.record(Node().state) | {"ended_by": "later"})
    assert state.ended_by == "crash"


def test_the_history_says_that_imex_runs_until_imexd_is_told_to_stop():
    node = Node()
    assert memory.history(node.state)["running"] is True
    node.at(2, HolderSaid(closing=True))
    assert memory.history(node.state)["running"] is False


@pytest.mark.parametrize(
    ("then", "now", "running", "errors", "crashes", "lost_with"),
    [
        ("u", "u", True, 3, 1, "its container"),
        ("u", "u", False, 3, 0, None),
        ("u", "v", True, 0, 0, "its pod"),
        ("", "", True, 3, 1, "its holder"),
        ("", "", False, 0, 0, None),  # a clean stop on bare metal starts the counters anew
    ],
)
def test_which_counters_outlive_the_holder(then, now, running, errors, crashes, lost_with):
    past = {"pod": then, "running": running, "import_errors": 3, "incident_counts": {"a": 3}}
    state = recalled(past, now)

    assert (state.import_errors, state.incidents.counts["a"]) == (errors, errors)
    assert (state.restarts["crash"], state.history_read) == (crashes, True)
    assert [(each["at"], lost_with in each["cause"]) for each in state.incidents.entries] == [
        (99, True)
    ] * running


def test_a_history_that_is_read_late_is_added_to_what_has_happened_since():
    state = State(Settings(pod_uid="u"), import_errors=1)
    state.restarts["hang"] = 1
    state.incidents.note(CRASH, 5000)
    old = [{"at": at, "ended_at": at + 1, "code": "a", "nodes": ["n"]} for at in range(60)]
    counters = {"restarts": {"hang": 2}, "import_errors": 2, "incident_counts": {CRASH.code: 2}}
    memory.recall_history(state, {"pod": "u", "incidents": old, **counters})

    assert [each["at"] for each in state.incidents.entries] == [*range(11, 60), 5000]
    assert state.incidents.entries[0].items() >= {"ended_at": 12, "nodes": ["n"]}.items()
    assert (state.restarts["hang"], state.import_errors) == (3, 3)
    assert state.incidents.counts == {CRASH.code: 3}


def test_an_empty_history_and_impossible_times_bring_nothing():
    state = recalled({"incidents": [{"at": at} for at in (-1, 0, 2**37, "1")]})
    assert [(each["at"], each["code"]) for each in state.incidents.entries] == [(0, "")]
    assert (recalled({}).incidents.entries, +recalled({}, "u").restarts) == ([], {})


def test_an_incident_keeps_a_tenth_of_a_second_and_never_ends_before_it_began():
    incidents = Incidents()
    incidents.follow([CRASH], 10.26)
    incidents.follow([CRASH], 11)
    incidents.follow([], 5)  # the clock was set back
    incidents.note(Problem("other", "x" * 400), 20.26)
    incidents.follow([CRASH], 130.3)
    incidents.follow([], 131.26)

    assert [(e["at"], e["ended_at"], e["count"], len(e["cause"])) for e in incidents.entries] == [
        (10.3, 10.3, 1, len(CRASH.cause)),
        (20.3, 20.3, 1, 300),
        (130.3, 131.3, 1, len(CRASH.cause)),
    ]


def test_an_incident_that_still_goes_on_is_the_last_to_be_dropped():
    incidents = Incidents()
    incidents.follow([Problem("api-error", "no list")], 0)
    for number in range(MOST_INCIDENTS):
        incidents.note(Problem(f"own-{number}", ""), number)
    assert [each["code"] for each in incidents.entries[:2]] == ["api-error", "own-1"]


def test_counters_that_are_missing_or_damaged_count_as_zero():
    state = recalled({"pod": "u", "incident_counts": {"a": "many", "b" * 99: 2}}, "u")
    ((code, count),) = (+state.incidents.counts).items()
    assert (state.import_errors, count, len(code) < 50) == (0, 2, True)
