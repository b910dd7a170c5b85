"""Restarts, signals and what is green, without a clock."""

import math

import pytest

from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex import ctl
from imexd.policy import describe
from imexd.policy.decide import Action, decide, has_fresh_readings
from imexd.policy.events.node import FreshReadingsWanted
from imexd.policy.events.running import FilesChecked, Signalled, StateRead
from imexd.policy.events.runs import HolderLost, HolderSaid, RunSeen, Stopping
from imexd.policy.proofs import Hung, NodesChanged
from imexd.policy.state import Question
from tests.support.policy import CRASH, READY, SILENCE, Node, roster


def hosts(*arguments, **options):
    return FilesChecked(roster(*arguments, **options).hosts, ())


def test_restarts_come_at_once_and_then_back_off_until_a_stable_run():
    node, now, delays = Node(), 2, []
    for _ in range(9):
        decision = node.end(now)
        delays.append(0 if decision.action is Action.PREPARE else decision.wake_at - now)
        node.start(now := now + delays[-1])
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]

    node.hear(now + 30, READY)
    assert node.end(now + 1000).action is Action.PREPARE


def test_it_gives_up_after_five_minutes_of_failures_but_never_of_waiting():
    node = Node()
    node.end(10)
    assert [node.at(now).action for now in (309, 310)] == [Action.PREPARE, Action.GIVE_UP]

    node.view(20)
    assert node.at(10**6).action is None
    assert node.view(10**6, roster()).action is Action.PREPARE


def test_one_crash_and_then_many_short_healthy_runs_are_no_reason_to_give_up():
    node = Node()
    node.end(10)
    for now in range(11, 600, 20):
        node.start(now)
        node.hear(now + 1, READY)
        node.at(now + 19, Stopping(NodesChanged(())))
        assert node.end(now + 19).action is Action.PREPARE


def test_an_answer_about_an_imex_that_has_ended_counts_for_nothing():
    node = Node()
    query = node.ask(2, Question.STATE)
    node.end(3)
    node.start(3)
    assert not node.at(4, StateRead(query, READY)).ready


@pytest.mark.parametrize(("signature", "cause"), [("1", "crash"), ("emptied", "nodes-changed")])
def test_an_imex_that_an_epilog_ends_is_no_crash_and_does_not_start_again(signature, cause):
    node = Node(file="/nodes")
    node.end(5)
    decision = node.answer(5, Question.GIVEN_FILE, signature)

    crashed = cause == "crash"
    assert (node.state.ended_by, bool(node.state.failure)) == (cause, crashed)
    assert (decision.action is Action.PREPARE) == crashed


def test_each_attempt_to_start_has_its_own_look_at_the_given_file_however_slow_that_is():
    node = Node(file="/nodes")
    node.end(5)
    assert node.answer(12, Question.GIVEN_FILE, "1", took=7).action is Action.PREPARE
    retry_at = node.answer(12, Question.LAUNCH, CRASH).wake_at
    assert node.at(retry_at).action is Action.LOOK_AT_GIVEN_FILE


def test_a_waiting_daemon_is_unready_but_left_alone():
    node = Node(hang_timeout=1, recovery_timeout=1)
    for now in range(2, 100):
        waiting = node.hear(now, ctl.interpret(0, b"WAITING_FOR_PEERS"))
        assert (waiting.reason.code, waiting.action, waiting.check) == ("imex-waiting", None, False)


def signalled_at_10_and_changed_again():
    node = Node()
    node.hear(9, READY)
    assert node.at(10, hosts(1)).action is Action.SIGNAL
    assert node.at(10, Signalled(), hosts(1, subnet=2)).action is None
    return node


def test_a_change_inside_the_signal_window_is_signalled_right_after_it():
    node = signalled_at_10_and_changed_again()
    node.answer(11, Question.LINKS, {})
    waiting = node.hear(13, READY)

    assert (waiting.action, 16 < waiting.wake_at < 16.5) == (None, True)
    assert node.at(waiting.wake_at).action is Action.SIGNAL


@pytest.mark.parametrize(
    "no_proof",
    [
        lambda node: node.hear(11, READY, took=2),
        lambda node: node.hear(14, SILENCE, took=3),
        lambda node: node.answer(14, Question.LINKS, CRASH),
        lambda node: node.replace_supervisor(11),
    ],
    ids=["an earlier query", "silence", "a failed reading", "a new supervisor"],
)
def test_the_signal_window_counts_from_when_a_slow_daemon_has_run_again(no_proof):
    node = signalled_at_10_and_changed_again()
    no_proof(node)
    waiting = node.hear(20, READY)

    assert (waiting.action, 25 < waiting.wake_at < 25.5) == (None, True)
    assert node.at(waiting.wake_at).action is Action.SIGNAL


def test_no_signal_goes_out_for_a_peer_whose_address_has_not_changed():
    node = Node(1)
    assert [node.at(2, each).action for each in (hosts(0), hosts(1))] == [None, None]
    assert {node.read_links(now, 0).action for now in range(11, 400)} == {None}


def test_no_signal_goes_to_a_daemon_that_has_not_answered():
    node = Node()
    node.end(4)
    node.start(5)
    assert node.at(6, hosts(1)).action is None


def test_an_unkillable_daemon_gets_no_successor_and_does_not_hold_up_the_exit():
    node = Node()
    node.at(5, Stopping(Hung(30)), RunSeen(1, 7, killed=True))
    stuck = node.at(100)
    assert (stuck.action, stuck.reason.code) == (None, "imex-unkillable")
    assert node.at(101, HolderSaid(closing=True)).action is Action.EXIT


def test_readiness_ends_with_the_answer_that_it_rests_on():
    node = Node()
    assert (node.at(8.9).ready, node.at(8.9).ready_until, node.at(9).ready) == (True, 9, False)


def test_a_node_without_a_fabric_is_ready_only_while_that_reading_is_fresh():
    node = Node()
    node.state.run, node.state.fabric.clique, node.state.fabric.last_clique = None, None, None
    assert node.answer(10, Question.FABRIC, given("")).ready_until == 131
    assert node.at(131).reason.code == "fabric-unread"


@pytest.mark.parametrize("reading", [None, failed(CRASH)], ids=["too old", "failed"])
def test_without_a_good_reading_of_its_gpus_a_node_is_ready_but_not_usable(reading):
    node = Node()
    assert node.report()["usable"]
    if reading:
        node.answer(200, Question.FABRIC, reading)
    assert node.hear(200, READY).ready
    assert (node.report()["usable"], node.report()["fabric"]["healthy"]) == (False, False)


def test_ready_when_peers_wants_half_of_the_ready_peers_and_does_not_flap():
    node = Node(17, ready_when="peers")
    assert not node.at(1).ready
    short = node.read_links(2, 8)
    assert (short.reason.code, short.check) == ("too-few-links", True)
    for now, connected in ((3, 9), (10, 0), (20, 0), (21, 16), (30, 0), (44, 0)):
        assert node.read_links(now, connected).ready
    assert not node.read_links(45, 0).ready


@pytest.mark.parametrize(("fails_at", "ready_until"), [(None, 29), (28, 43)])
def test_ready_when_peers_ends_once_the_links_can_no_longer_be_read(fails_at, ready_until):
    node = Node(3, ready_when="peers")
    node.read_links(2, 3)
    if fails_at:
        node.answer(fails_at, Question.LINKS, CRASH)

    assert node.hear(ready_until - 1, READY).ready
    assert not node.at(ready_until).ready
    assert {peer["link"] for peer in node.report()["peers"]} == {"unknown"}


def test_the_first_node_of_a_rack_does_not_wait_for_peers_that_are_still_starting():
    assert Node(17, serving=False, ready_when="peers").read_links(2, 0).ready


def test_a_node_is_unusable_soon_after_it_is_cut_off_and_usable_only_long_after():
    def usable(now, connected):
        node.read_links(now, connected)
        node.report()
        return describe.is_steadily_usable(node.state)

    node = Node(17)
    times = (1, 0), (2, 17), (10, 16), (20, 0), (25, 0), (26, 17), (55, 17), (56, 17)
    assert [each[0] for each in times if usable(*each)] == [2, 10, 20, 56]


def test_a_node_whose_holder_is_lost_is_unusable_at_once():
    node = Node()
    node.report()
    node.replace_supervisor(2)
    assert node.at(3, HolderLost()).action is Action.AWAIT_NEW_HOLDER
    assert (node.report()["usable"], describe.is_catching_up(node.state)) == (False, False)
    assert not describe.is_steadily_usable(node.state)


def test_imexd_wait_gets_new_readings_of_the_links_and_of_the_given_file():
    node = Node(1, file="/nodes")
    node.read_links(2, 1)
    node.at(3, FreshReadingsWanted(3))
    assert max(node.due(Question.LINKS), node.due(Question.GIVEN_FILE)) <= 3
    node.read_links(3, 1)
    assert not has_fresh_readings(node.state, 3)

    replaced = node.answer(3, Question.GIVEN_FILE, "another")
    assert has_fresh_readings(node.state, 3)
    assert (replaced.ready, replaced.reason.code) == (False, "nodes-changed")
    assert node.view(4, node.state.roster, given_signature="another").ready  # the same nodes


def test_a_ctl_that_refuses_the_matrix_is_asked_no_more_often_than_one_that_gives_it():
    node, now = Node(1), 2
    for _ in range(8):
        node.hear(now, READY)
        node.answer(now, Question.LINKS, CRASH)
        now, gap = node.due(Question.LINKS), node.due(Question.LINKS) - now
    assert gap == 16


def test_an_adopted_daemon_is_kept_with_no_roster_and_no_reading_and_is_asked_first():
    node = Node(3)
    node.read_links(2, 3)
    node.at(3, hosts(4))
    adopted = node.replace_supervisor(4)

    assert (adopted.action, adopted.ready, adopted.check) == (None, False, True)
    assert describe.is_catching_up(node.state)
    assert node.answer(5, Question.FABRIC, failed(CRASH)).action is None
    assert node.hear(6, READY).action is Action.SIGNAL
    assert node.at(6, Signalled()).ready


def test_a_stop_that_the_last_supervisor_began_keeps_its_cause_and_its_old_nodes_stay_unused():
    node = Node()
    node.at(5, Stopping(NodesChanged(())))
    assert node.replace_supervisor(6).phase == "stopping"
    assert node.end(7).action is None

    node.answer(8, Question.FABRIC, given("c"))
    node.view(8, roster(nodes=4))
    node.start(8)
    assert +node.state.restarts == {"nodes-changed": 1}
    assert decide(node.state).wake_at == math.inf


@pytest.mark.parametrize("found", [CRASH, {}], ids=["failed", "too few"])
def test_a_bad_link_reading_does_not_make_a_node_ready_again(found):
    node = Node(3, ready_when="peers")
    node.read_links(2, 3)
    assert not node.hear(500, READY).ready
    assert not node.answer(500, Question.LINKS, found).ready


def test_a_node_that_was_alone_stays_ready_while_its_first_peer_connects():
    node = Node(ready_when="peers")
    node.hear(500, READY)
    assert node.view(500, roster(1)).ready


def test_a_new_nodes_file_ends_the_backoff_of_the_last():
    node = Node(file="/nodes")
    node.end(2)
    node.answer(2, Question.GIVEN_FILE, "1")
    for _ in range(9):
        node.answer(2, Question.LAUNCH, CRASH)
    members = node.state.roster
    node.view(3, members, given_signature="2", stale=True)
    node.view(4, members, given_signature="3")
    assert node.answer(4, Question.GIVEN_FILE, "3").action is Action.PREPARE
