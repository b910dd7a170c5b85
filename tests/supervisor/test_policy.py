"""The policy's times and proofs, without a clock."""

import pytest

from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex import ctl
from imexd.peers.model import View
from imexd.status.model import Cause
from imexd.supervisor.policy import describe, events
from imexd.supervisor.policy.decide import Action
from imexd.supervisor.policy.events import Question
from imexd.supervisor.policy.stops import NODES_CHANGED
from tests.support.policy import CRASH, READY, SILENCE, Node, roster


def hosts(*arguments, **options):
    return events.FilesChecked(roster(*arguments, **options).hosts, ())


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

    node.at(20, events.ViewChanged(View()))
    assert node.at(10**6).action is None
    assert node.at(10**6, events.ViewChanged(View(roster()))).action is Action.PREPARE


def test_one_crash_and_then_many_short_healthy_runs_are_no_reason_to_give_up():
    node = Node()
    node.end(10)
    for now in range(11, 600, 20):
        node.start(now)
        node.hear(now + 1, READY)
        node.at(now + 19, events.Stopping(Cause.NODES, NODES_CHANGED))
        assert node.end(now + 19).action is Action.PREPARE


def test_a_late_query_costs_readiness_and_only_a_whole_hang_timeout_is_proof():
    node = Node()
    assert node.at(100, events.Asked(Question.STATE)).wake_at == 103
    late = node.at(103)
    assert (late.reason.code, node.at(1000).action) == ("imex-silent", None)

    assert node.hear(129, SILENCE, took=29).action is None
    assert node.hear(130, SILENCE).stop.cause == "hang"


@pytest.mark.parametrize(
    "answer",
    [
        READY,
        ctl.interpret(1, b"Query Status returned error code: 12"),
        ctl.interpret(1, b"Query Status returned error code: 140"),
        ctl.short_of_cpu(3),
    ],
)
def test_anything_but_silence_begins_the_hang_timeout_anew(answer):
    node = Node()
    node.hear(129, SILENCE, took=29)
    assert node.hear(200, answer, took=60).action is None
    assert node.hear(229, SILENCE, took=29).action is None


def test_time_that_the_supervisor_did_not_witness_counts_for_nothing():
    node = Node()
    node.hear(103, SILENCE, took=3)
    node.at(104, events.Asked(Question.STATE))
    assert node.at(140, events.Woke(140, late=True), events.Answered(1, SILENCE)).action is None
    assert node.hear(169, SILENCE, took=28).action is None

    node.hear(170, ctl.interpret(0, b"WAITING_FOR_RECOVERY"))
    assert node.at(5000, events.Woke(5000, late=True)).wake_at == 6200


def test_a_move_to_another_clique_needs_a_second_reading_a_whole_interval_later():
    def read(now, clique):
        return node.answer(now, Question.FABRIC, events.FabricRead(given(clique))).stop

    node = Node()
    assert (read(100, "d"), node.state.due[Question.FABRIC]) == (None, 105)
    assert (read(160, "c"), read(220, "d")) == (None, None)
    assert read(280, "d").cause == "clique-changed"


def signalled_at_10_and_changed_again():
    node = Node()
    assert node.at(10, hosts(1)).action is Action.SIGNAL
    assert node.at(10, events.Signalled(), hosts(1, subnet=2)).action is None
    return node


def test_a_change_inside_the_signal_window_is_signalled_right_after_it():
    node = signalled_at_10_and_changed_again()
    node.read_links(11, 0)
    waiting = node.hear(13, READY)

    assert (waiting.action, 16 < waiting.wake_at < 16.5) == (None, True)
    assert node.at(waiting.wake_at).action is Action.SIGNAL


@pytest.mark.parametrize(
    "no_proof",
    [
        lambda node: node.hear(11, READY, took=2),
        lambda node: node.hear(14, SILENCE, took=3),
        lambda node: node.answer(14, Question.LINKS, events.LinksRead(1, CRASH)),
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
    assert [node.at(10, each).action for each in (hosts(0), hosts(1))] == [None, None]
    assert {node.read_links(now, 0).action for now in range(11, 400)} == {None}


def test_no_signal_goes_to_a_daemon_that_has_not_answered():
    node = Node()
    node.end(4)
    node.start(5)
    assert node.at(6, hosts(1)).action is None


def test_an_unkillable_daemon_gets_no_successor_and_does_not_hold_up_the_exit():
    node = Node()
    node.at(5, events.Stopping(Cause.HANG, CRASH), events.HolderSaid(1, 7, True, False, 0, None))
    stuck = node.at(100)
    assert (stuck.action, stuck.reason.code) == (None, "imex-unkillable")
    assert node.at(101, events.HolderSaid(1, 7, True, True, 0, None)).action is Action.EXIT


def test_the_gate_wants_half_of_the_ready_peers_and_does_not_flap():
    node = Node(17, ready_when="peers")
    assert not node.at(1).ready
    short = node.read_links(2, 8)
    assert (short.ready, short.check) == (False, True)
    for now, connected in ((3, 9), (10, 0), (20, 0), (21, 16), (30, 0), (44, 0)):
        assert node.read_links(now, connected).ready
    assert not node.read_links(45, 0).ready


def test_the_first_node_of_a_rack_does_not_wait_for_peers_that_are_still_starting():
    assert Node(17, serving=False, ready_when="peers").read_links(2, 0).ready


def test_a_node_is_unusable_soon_after_it_is_cut_off_and_usable_only_long_after():
    def usable(now, connected):
        decision = node.read_links(now, connected)
        node.at(now, events.Reported(True, describe.is_usable(node.state, decision), ()))
        return describe.is_steadily_usable(node.state, now)

    node = Node(17)
    times = (2, 17), (10, 16), (20, 0), (25, 0), (26, 17), (55, 17), (56, 17)
    assert [usable(*each) for each in times] == [True, True, True, False, False, False, True]


def test_an_adopted_daemon_is_kept_with_no_roster_and_no_reading_and_is_asked_first():
    node = Node(3, ready_when="peers")
    node.read_links(2, 3)
    node.at(3, hosts(4))
    adopted = node.replace_supervisor(4)

    assert (adopted.action, adopted.ready, adopted.check) == (None, False, True)
    assert node.answer(5, Question.FABRIC, events.FabricRead(failed(CRASH))).action is None
    assert node.hear(6, READY).action is Action.SIGNAL
    assert node.at(6, events.Signalled()).ready


def test_a_stop_that_the_last_supervisor_began_keeps_its_cause_and_its_old_nodes_stay_unused():
    node = Node()
    node.at(5, events.Stopping(Cause.NODES, NODES_CHANGED))
    assert node.replace_supervisor(6).phase == "stopping"
    assert node.end(7).action is None

    node.answer(8, Question.FABRIC, events.FabricRead(given("c")))
    node.at(8, events.ViewChanged(View(roster(nodes=4))))
    node.start(8)
    assert +node.state.restarts == {"nodes-changed": 1}


def test_an_imex_that_an_epilog_ends_is_no_crash():
    node = Node()
    node.at(5, events.HolderSaid(1, None, False, False, 0, CRASH, job_is_over=True))
    assert (node.state.failure, node.state.outage, node.state.ended_by) == (None, None, Cause.NODES)
