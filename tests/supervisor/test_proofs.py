"""Every stop needs a proof, and nothing that is unknown makes one."""

import pytest

from imexd.common.problem import Problem
from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex import ctl
from imexd.nvidia.imex.links import LinkReading
from imexd.peers.model import Rival
from imexd.policy.decide import Action
from imexd.policy.events.node import ConfigRead, ViewChanged
from imexd.policy.events.running import StateRead
from imexd.policy.events.runs import Stopping
from imexd.policy.seen import Seen
from imexd.policy.state import Question
from tests.support.policy import CRASH, DEADLOCK, LISTENING, READY, REFUSED, SILENCE, Node, roster

STOPPED = LISTENING._replace(stopped=True, cpu_wait=None)
RECOVERING = ctl.interpret(0, b"WAITING_FOR_RECOVERY")


def stopped_for(decision):
    return decision.stop.proof.cause if decision.action is Action.STOP else None


def test_a_late_query_costs_readiness_and_only_a_whole_hang_timeout_with_a_check_is_proof():
    node = Node()
    node.hear(96, READY)
    query = node.ask(100, Question.STATE)
    assert (node.at(100).wake_at, node.due(Question.SILENCE)) == (103, 103)
    assert node.at(103).reason.code == "imex-silent"
    assert not stopped_for(node.check(129, took=3))
    assert not stopped_for(node.at(129.9, StateRead(query, SILENCE)))
    assert not stopped_for(node.check(1000))  # time alone is nothing, however it was spent

    assert stopped_for(node.hear(1001, SILENCE)) == "hang"


def test_unanswered_queries_alone_are_no_proof_and_neither_is_an_old_check():
    node = Node()
    assert not stopped_for(node.hear(129, SILENCE, took=29))
    node.check(129)
    assert not stopped_for(node.hear(160, SILENCE, took=30))
    assert stopped_for(node.check(161)) == "hang"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"closed_port": SILENCE}, "ctl-failed"),
        ({"closed_port": SILENCE, "after": STOPPED}, "ctl-failed"),
        ({"closed_port": ctl.interpret(1, b"Query Status returned error code: 12")}, "ctl-failed"),
        ({"retry": ctl.failed(ctl.SHORT_OF_CPU)}, "short-of-cpu"),
        ({"after": LISTENING._replace(cpu_wait=25.0)}, "short-of-cpu"),
        ({"after": LISTENING._replace(cpu_wait=None)}, "imex-silent"),
        ({"after": LISTENING._replace(cpu_wait=0.5)}, "imex-silent"),
        ({"retry": REFUSED}, "imex-silent"),
        ({"retry": REFUSED, "after": LISTENING._replace(listener="unknown")}, "imex-silent"),
    ],
)
def test_a_check_that_does_not_blame_imex_is_no_proof(change, code):
    node = Node()
    node.hear(130, SILENCE, took=30)
    decision = node.check(131, DEADLOCK._replace(**change), took=28)
    assert (decision.action, decision.reason.code) == (None, code)


@pytest.mark.parametrize(
    "change",
    [
        {"before": STOPPED, "after": STOPPED},
        {"retry": REFUSED, "after": LISTENING._replace(listener="nobody")},
    ],
    ids=["it is stopped", "it no longer listens"],
)
def test_other_kinds_of_hang(change):
    node = Node()
    node.hear(130, SILENCE, took=30)
    assert stopped_for(node.check(131, DEADLOCK._replace(**change))) == "hang"


def test_an_imex_that_waits_for_a_cpu_just_now_is_not_blamed_for_its_earlier_silence():
    node, waited = Node(), LISTENING._replace(cpu_wait=4.0)
    node.hear(130, SILENCE, took=30)
    node.state.run.answers.silence.first_cpu_wait = Seen(1.0, 103)
    assert not stopped_for(node.check(131, DEADLOCK._replace(after=waited), took=3))
    fed = DEADLOCK._replace(before=waited, after=waited)
    assert stopped_for(node.check(134, fed, took=3)) == "hang"


@pytest.mark.parametrize("obstacle", [{"closed_port": SILENCE}, {"retry": REFUSED}])
def test_a_stopped_imex_that_cannot_be_asked_gets_one_hang_timeout_from_its_first_check(obstacle):
    node, check = Node(), DEADLOCK._replace(before=STOPPED, after=STOPPED, **obstacle)
    node.ask(100, Question.STATE)
    assert not stopped_for(node.check(115, check, took=12))
    assert not stopped_for(node.check(132, check, took=12))
    assert stopped_for(node.check(133, check, took=1)) == "hang"


@pytest.mark.parametrize(
    "doubt",
    [
        lambda node: node.hear(130, READY),
        lambda node: node.answer(130, Question.LINKS, {0: LinkReading("CONNECTED")}),
        lambda node: node.hear(130, ctl.interpret(1, b"Query Status returned error code: 140")),
        lambda node: node.check(130, DEADLOCK._replace(closed_port=SILENCE)),
        lambda node: node.check(130, DEADLOCK._replace(retry=READY)),
        lambda node: node.at(130, late=True),
    ],
    ids=[
        "an answer",
        "an answer about the links",
        "a ctl error",
        "a ctl that hangs",
        "an answered retry",
        "a frozen supervisor",
    ],
)
def test_any_doubt_begins_the_hang_timeout_anew(doubt):
    node = Node()
    node.hear(129, SILENCE, took=29)
    doubt(node)
    node.hear(159, SILENCE, took=29)
    assert not stopped_for(node.check(159))
    assert stopped_for(node.hear(160, SILENCE)) == "hang"


def test_a_hang_timeout_of_zero_is_never():
    node = Node(hang_timeout=0)
    node.hear(1000, SILENCE, took=900)
    assert not stopped_for(node.check(1000))


def test_recovery_is_skipped_only_after_a_wait_that_was_witnessed_and_still_goes_on():
    node = Node()
    assert node.hear(170, RECOVERING).wake_at == 1370
    node.at(5000, late=True)
    assert not stopped_for(node.hear(6199, RECOVERING))
    assert not stopped_for(node.at(6300))  # the last answer is too old by now
    assert stopped_for(node.hear(6300, RECOVERING)) == "recovery-timeout"


def read(node, now, clique):
    return stopped_for(
        node.answer(now, Question.FABRIC, given(clique) if clique else failed(CRASH))
    )


def test_a_move_to_another_clique_must_show_in_every_reading_for_a_whole_interval():
    node = Node()
    assert (read(node, 100, "d"), node.due(Question.FABRIC)) == (None, 105)
    assert node.blockers() == ["clique-differs"]
    assert not any(read(node, now, "d") for now in range(105, 160, 5))
    assert read(node, 160, "d") == "clique-changed"


@pytest.mark.parametrize("between", ["c", "e", None, "frozen", "nothing"])
def test_two_wrong_readings_are_no_move_whatever_lies_between_them(between):
    node = Node()
    read(node, 100, "d")
    if between == "frozen":
        read(node, 105, "d")
        node.at(150, late=True)
    elif between != "nothing":
        assert not any([read(node, 105, "d"), read(node, 130, between)])
    assert not read(node, 170, "d")


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ({}, None),
        ({"outvoted": CRASH}, None),  # it has been ready, so a job may use it
        ({"rival": Rival("other", -1, answered=False)}, None),
        ({"rival": Rival("other", 1, answered=True)}, None),
        ({"rival": Rival("other", -1, answered=True)}, "slot-lost"),
    ],
)
@pytest.mark.parametrize("members", [None, roster()])
def test_a_slot_is_lost_only_to_a_live_and_older_claim(members, found, cause):
    node = Node()
    node.view(2, members, **found)
    assert stopped_for(node.at(1000)) == cause


def test_no_imex_starts_from_the_view_that_cost_the_last_its_slot():
    node = Node()
    node.at(2, Stopping(node.view(2, roster(), rival=Rival("other", -1, True)).stop.proof))
    assert node.end(3).action is None
    assert node.view(3, roster()).action is Action.PREPARE


def test_an_imex_that_has_never_been_ready_can_be_outvoted():
    node = Node()
    node.end(2)
    node.start(2)
    assert stopped_for(node.view(3, roster(), outvoted=CRASH)) == "slot-lost"


def test_a_burst_of_changes_gets_one_restart_and_no_job_is_let_in_meanwhile():
    node = Node()
    assert node.view(2, roster(nodes=4)).wake_at == 4
    assert (node.blockers(), node.report()["usable"]) == (["nodes-changed"], False)
    assert not any(stopped_for(node.view(now, roster(nodes=now + 20))) for now in range(3, 22))
    assert stopped_for(node.at(22)) == "nodes-changed"


@pytest.mark.parametrize(("peers", "due"), [("pods", 40), ("clique", 130)])
def test_a_new_list_may_be_a_backup_and_an_undone_change_leaves_no_trace(peers, due):
    node = Node()
    node.state.settings.__dict__["peers"] = peers
    assert node.view(10, roster(nodes=4), listed_at=10).stop.at == due
    node.report()
    assert node.view(20, roster(), listed_at=10).stop is None
    assert node.state.incidents.entries == []


def changed_under_a_job(**options):
    node = Node(restart="when-idle", **options)
    addressing = node.state.run.roster.addressing
    node.view(10, roster(nodes=4, addressing=addressing), given_signature="2")
    assert (node.at(12).action, node.due(Question.JOBS)) == (None, 12)
    return node


@pytest.mark.parametrize("in_use", [True, None], ids=["a job", "nvidia-smi fails"])
@pytest.mark.parametrize("file", ["", "/nodes"])
def test_when_idle_a_change_waits_until_a_reading_shows_the_gpus_idle(file, in_use):
    node = changed_under_a_job(file=file)
    for now in range(12, 100, 10):
        node.hear(now, READY)
        waiting = node.answer(now, Question.JOBS, in_use)
        assert (waiting.action, waiting.check, node.due(Question.JOBS)) == (None, True, now + 10)
    status = node.report()
    assert (status["restart_waiting_since"], status["usable"]) == (12, False)
    assert "restart-waiting" in [each["code"] for each in (status["reason"], *status["blockers"])]

    assert stopped_for(node.answer(102, Question.JOBS, False)) == "nodes-changed"


@pytest.mark.parametrize(("now", "took"), [(12, 1), (50, 31)], ids=["too early", "too old"])
def test_when_idle_only_a_recent_reading_from_after_the_change_counts(now, took):
    assert not stopped_for(changed_under_a_job().answer(now, Question.JOBS, False, took))


def test_when_idle_a_new_supervisor_goes_on_waiting_and_a_hang_does_not_wait():
    node = changed_under_a_job()
    node.answer(12, Question.JOBS, True)
    node.replace_supervisor(20)
    node.view(21, roster(nodes=4))
    assert (node.at(60).action, node.report()["restart_waiting_since"]) == (None, 12)

    node.hear(100, SILENCE, took=30)
    assert stopped_for(node.check(100)) == "hang"


def test_a_running_imex_follows_its_own_nodes_file_and_the_next_one_the_configs():
    node = Node(file="/old")
    node.at(2, ConfigRead("/new"))
    node.replace_supervisor(3)
    node.at(4, ViewChanged(node.state.view._replace(roster=roster(nodes=4)), "/new"))
    assert (node.state.given_file, node.at(100).stop) == ("/old", None)

    node.end(101)
    assert (node.state.given_file, node.state.failure) == ("/new", CRASH)


def test_a_withdrawn_nodes_file_stops_nothing_and_is_no_incident():
    node, idle = Node(file="/nodes"), Problem("no-nodes-file", "it is empty")
    members = node.state.roster
    assert node.view(2, members, idle, (idle,), "2", stale=True).stop is None
    node.report()
    assert node.at(500).stop is None
    node.answer(500, Question.FABRIC, given("c"))
    assert node.end(503).action is Action.LOOK_AT_GIVEN_FILE
    node.report()

    assert node.answer(503, Question.GIVEN_FILE, "2").phase == "waiting-for-peers"
    assert (node.report()["incidents"], node.state.failure) == ([], None)


def test_a_wrong_first_reading_does_not_move_a_node_whose_imex_is_down():
    node = Node()
    node.end(2)
    node.replace_supervisor(3)
    assert node.answer(4, Question.FABRIC, given("d")).reason.code == "clique-differs"
    node.answer(9, Question.FABRIC, given("c"))
    assert node.state.fabric.clique == "c"


def test_an_imex_that_a_broken_ctl_has_never_shown_ready_may_have_a_job_all_the_same():
    node = Node(restart="when-idle")
    node.end(2)
    node.start(2)
    node.hear(3, ctl.interpret(127, b"no such library"))
    node.view(4, roster(nodes=4), outvoted=CRASH)
    assert (node.at(10).action, node.due(Question.JOBS)) == (None, 6)


def test_beside_a_hanging_ctl_a_stopped_imex_counts_from_when_it_was_first_seen_stopped():
    node, both = Node(), DEADLOCK._replace(closed_port=SILENCE, before=STOPPED, after=STOPPED)
    node.hear(130, SILENCE, took=30)
    assert not stopped_for(node.check(131, both, took=28))
    node.hear(133, SILENCE)
    assert stopped_for(node.check(133, both)) == "hang"
