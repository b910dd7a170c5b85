"""Each phase, with its reason, its action and the answer of NVIDIA's `check`."""

import math
from dataclasses import replace

import pytest

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex import ctl
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.peers.model import Rival
from imexd.policy.decide import Action
from imexd.policy.events.node import ConfigRead
from imexd.policy.events.running import FilesChecked, ImexLogged, Signalled
from imexd.policy.events.runs import GivenFileSeen, HolderLost, HolderSaid, RunSeen, Stopping
from imexd.policy.proofs import Hung, NodesChanged, RecoveryTimedOut
from imexd.policy.state import Preparation, Question, State
from tests.support.policy import CRASH, LAUNCH, READY, REFUSED, SILENCE, Node, roster

WAIT = Problem("api-error", "no list")


def brief(decision):
    assert decision.reason.cause
    return decision.phase, decision.reason.code, decision.action, decision.check


def says(state):
    return Answer(Outcome.STATE, state)


def test_the_way_to_a_first_start():
    node = Node()
    node.state = State(Settings(expect_nodes=2))
    prepared = Preparation(roster(1), LAUNCH, (), [], {})
    steps = [
        node.at(0),
        node.answer(1, Question.FABRIC, failed(CRASH)),
        node.answer(2, Question.FABRIC, given("")),
        node.answer(3, Question.FABRIC, given("c")),
        node.view(4, roster()),
        node.view(5, roster(1), WAIT, stale=True),
        node.view(5, roster(1), WAIT, outvoted=WAIT),
        node.view(5, roster(1), WAIT, rival=Rival("other", -1, answered=True)),
        node.view(5, roster(1), WAIT, rival=Rival("other", 1, answered=True)),
        (node.ask(6, Question.LAUNCH), node.at(6))[1],
        node.answer(6, Question.LAUNCH, prepared._replace(roster=roster(1, nodes=4))),
        node.answer(6, Question.LAUNCH, prepared),
        node.start(6),
        node.hear(7, says("INITIALIZING")),
        node.hear(8, says("WAITING_FOR_PEERS")),
        node.hear(9, READY),
    ]
    assert list(map(brief, steps)) == [
        ("waiting-for-fabric", "fabric-unread", None, False),
        ("waiting-for-fabric", "imex-exited", None, False),
        ("no-fabric", "no-fabric", None, True),
        ("waiting-for-peers", "joining", None, False),
        ("waiting-for-peers", "too-few-nodes", None, False),
        *[("waiting-for-peers", "api-error", None, False)] * 3,
        ("starting", "imex-starting", Action.PREPARE, False),
        ("starting", "imex-starting", None, False),
        ("starting", "imex-starting", Action.PREPARE, False),
        ("starting", "imex-starting", Action.START, False),
        *[("starting", "imex-starting", None, False)] * 2,
        ("not-ready", "imex-waiting", None, False),
        ("ready", "ready", None, True),
    ]
    assert steps[2].wake_at == 123
    assert steps[4].reason.fix
    assert steps[-2].reason.fix

    node.view(10, roster())  # only the first start waits for the expected nodes
    assert node.end(10).action is Action.PREPARE


@pytest.mark.parametrize(("expected", "code"), [(False, "no-fabric"), (True, "fabric-lost")])
def test_no_fabric_is_an_error_where_one_is_expected_or_has_been_seen(expected, code):
    node = Node()
    node.answer(2, Question.FABRIC, given(""))
    assert node.blockers() == ["fabric-lost"]
    assert "it was in clique c" in node.report()["fabric"]["reason"]

    node.state = State(Settings(expect_fabric=expected))
    assert node.answer(1, Question.FABRIC, given("")).reason.code == code


@pytest.mark.parametrize(
    ("answer", "code", "check"),
    [
        (says("WAITING_FOR_RECOVERY"), "imex-recovering", False),
        (says("INIT_GPU"), "imex-waiting", False),
        (REFUSED, "imex-silent", False),
        (ctl.failed(ctl.broken("crashes")), "ctl-failed", True),
    ],
)
def test_why_an_imex_that_was_ready_no_longer_is(answer, code, check):
    assert brief(Node().hear(2, answer)) == ("not-ready", code, None, check)


def test_a_late_answer_and_an_old_one_cost_readiness_but_not_nvidias_check():
    late, old = Node(), Node()
    late.ask(2, Question.STATE)
    assert (late.at(4.9).ready, late.at(4.9).wake_at) == (True, 5)
    assert brief(late.at(5)) == ("not-ready", "imex-silent", None, True)
    assert late.at(5).wake_at == math.inf
    assert brief(old.at(9)) == ("starting", "imex-starting", None, True)


def test_a_pod_that_its_peers_have_dropped_is_not_ready():
    dropped = Node().view(2, roster(), warnings=(WAIT, Problem("pod-dropped", "it is ending")))
    assert brief(dropped) == ("not-ready", "pod-dropped", None, True)


def test_ready_when_peers_says_whether_the_links_are_unread_unreadable_or_too_few():
    node = Node(2, ready_when="peers")
    assert node.at(1).reason.code == "links-unknown"
    assert node.answer(2, Question.LINKS, CRASH).reason == CRASH
    short = node.read_links(3, 0).reason
    assert (short.code, bool(short.fix)) == ("too-few-links", True)
    assert "n1" in short.cause

    node.read_links(4, 1)
    assert node.hear(30, READY).ready_until == 31


def test_a_crash_loop_names_the_crash_until_it_gives_up():
    node = Node()
    assert brief(node.end(10)) == ("backoff", "imex-exited", Action.PREPARE, False)
    restarting = node.start(10)
    assert brief(restarting) == ("starting", "imex-exited", None, False)
    assert (CRASH.cause in restarting.reason.cause, restarting.reason.fix) == (True, CRASH.fix)
    assert brief(node.end(11)) == ("backoff", "imex-exited", None, False)

    node.start(309)
    assert node.end(309.5).wake_at == 310
    assert brief(last := node.at(310)) == ("backoff", "imex-exited", Action.GIVE_UP, False)
    assert (CRASH.cause in last.reason.cause, last.reason.fix) == (True, CRASH.fix)


def test_frozen_time_does_not_count_towards_giving_up():
    node = Node()
    node.end(10)
    node.at(400, late=True)
    assert [node.at(now).action for now in (699, 700)] == [Action.PREPARE, Action.GIVE_UP]


@pytest.mark.parametrize(
    ("code", "delays"),
    [("imex-in-use", [0.25] * 3), ("port-in-use", [0.25] * 3), ("unwritable", [0.5, 1, 2])],
)
def test_a_start_that_cannot_be_prepared_backs_off_unless_it_waits_for_a_port(code, delays):
    node, problem = Node(), Problem(code, "no")
    node.at(2, Stopping(NodesChanged(())))
    node.end(2)
    tries = [node.answer(now, Question.LAUNCH, problem) for now in (10, 20, 30)]
    assert [each.wake_at % 10 for each in tries] == delays
    assert tries[0].reason == problem


def test_only_30_s_of_life_end_a_crash_loop_and_a_hang_is_part_of_one():
    node = Node()
    node.end(10)
    node.start(10)
    node.hear(39, READY)
    node.hear(45, SILENCE)
    node.at(45, Stopping(Hung(30)))
    hung = node.end(45)
    assert (hung.reason.code, hung.wake_at) == ("imex-hung", 45.5)


def test_a_stop_and_a_shutdown():
    node, closing = Node(), Node()
    assert brief(node.at(2, Stopping(Hung(30)))) == ("stopping", "imex-hung", None, False)
    assert node.at(3, RunSeen(1, 7)).wake_at == math.inf
    assert node.at(4, RunSeen(1, 7, killed=True)).wake_at == 4.5
    assert node.at(4.4, RunSeen(1, 7, killed=True)).reason.code == "imex-hung"
    assert brief(node.at(4.5)) == ("stopping", "imex-unkillable", None, False)

    assert brief(closing.at(2, HolderSaid(closing=True))) == ("stopping", "shutdown", None, False)
    assert brief(closing.end(3)) == ("stopping", "shutdown", Action.EXIT, False)
    (noted,) = closing.state.incidents.entries
    assert (noted["code"], noted["at"], bool(noted["cause"])) == ("shutdown", 3, True)
    assert closing.at(4, HolderLost()).action is Action.EXIT
    lost = Node().at(2, HolderLost())
    assert brief(lost) == ("not-ready", "imex-lost", Action.AWAIT_NEW_HOLDER, False)


def test_a_start_that_the_holder_has_not_seen_stands_unless_it_is_closing():
    node = Node()
    assert node.at(2, RunSeen(0, ended=CRASH)).ready
    assert node.at(2, HolderSaid(closing=True), RunSeen(0)).action is Action.EXIT


def test_a_binary_that_could_not_be_run_is_no_restart_and_runs_keep_the_holders_numbers():
    node = Node()
    node.at(2, RunSeen(5, ended=CRASH, spawned=False))
    node.start(2)
    assert (+node.state.restarts, node.state.run.number) == ({}, 6)
    for now in (3, 4):
        node.end(now)
        node.start(now)
    assert +node.state.restarts == {"crash": 2}


def test_recovery_is_skipped_for_one_start():
    node, skips = Node(), []
    node.at(2, Stopping(RecoveryTimedOut(60)))
    for now in (3, 4):
        node.end(now)
        node.start(now)
        skips.append(node.state.run.skips_recovery)
    assert skips == [True, False]


def test_a_start_from_a_given_file_looks_at_it_first():
    node = Node(file="/nodes")
    assert node.end(5).action is Action.LOOK_AT_GIVEN_FILE
    node.ask(5, Question.GIVEN_FILE)
    assert node.at(5).action is None
    unread = node.answer(5, Question.GIVEN_FILE, "2")
    assert brief(unread) == ("waiting-for-peers", "nodes-changed", None, False)

    node.view(6, roster(addressing="given"), given_signature="2")
    assert node.answer(6, Question.GIVEN_FILE, "2").action is Action.PREPARE
    node.at(6, ConfigRead("/other"))
    launch = LAUNCH._replace(given_nodes_file="/nodes")
    outdated = Preparation(node.state.roster, launch, (), [], {})
    assert node.answer(6, Question.LAUNCH, outdated).action is Action.PREPARE


def test_new_tls_files_are_signalled_once_all_are_there_and_an_old_imex_gets_a_warning():
    new, old = Node(), Node()
    assert new.at(2, FilesChecked(None, ("a", "absent"))).action is None
    assert new.at(2, FilesChecked(None, ("a", "b"))).action is Action.SIGNAL
    new.at(2, Signalled())
    new.hear(3, READY)
    new.hear(20, READY)
    assert new.at(20, FilesChecked(None, ("a", "b"))).action is None
    assert new.report()["warnings"] == []

    assert old.at(2, ImexLogged("570.1"), FilesChecked(None, ("a", "b"))).action is None
    assert [each["code"] for each in old.report()["warnings"]] == ["tls-stale"]


def test_a_roster_that_is_only_a_leftover_restarts_nothing():
    node = Node()
    node.view(2, roster(nodes=4), WAIT, stale=True)
    assert node.hear(100, READY).action is None


def test_a_look_at_the_given_file_counts_until_the_source_has_read_a_newer_one():
    node = Node(file="/nodes")
    members = node.state.roster
    node.answer(2, Question.GIVEN_FILE, "2")
    assert not node.view(2, members, warnings=(WAIT,), given_signature="1").ready

    under_way = node.ask(3, Question.GIVEN_FILE)
    assert node.view(3, members, given_signature="3").ready
    assert node.at(3, GivenFileSeen(under_way, "2")).ready


def test_a_new_supervisor_does_not_blame_an_old_crash_while_it_asks_imex():
    node = Node()
    node.end(2)
    node.start(2)
    node.hear(3, READY)
    assert brief(node.replace_supervisor(4)) == ("starting", "imex-starting", None, True)


def test_a_new_address_of_this_node_stops_imex_and_names_both():
    moved = replace(roster(), me=roster().me._replace(address="127.0.0.8"))
    decision = Node().view(2, moved)
    assert brief(decision) == ("stopping", "slot-lost", Action.STOP, False)
    assert all(address in decision.reason.cause for address in ("127.0.0.9", "127.0.0.8"))
