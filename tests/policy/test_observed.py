"""The policy of `imexd observe`, whose IMEX something else starts and stops."""

from dataclasses import replace

import pytest

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.fabric.verdict import given
from imexd.policy import memory
from imexd.policy.decide import Action
from imexd.policy.events.observed import ImexFound, ImexNotFound, WouldRestart
from imexd.policy.events.runs import HolderSaid
from imexd.policy.state import Question, State
from tests.support.policy import CRASH, LAUNCH, READY, Node, roster

NOT_RUNNING = Problem("imex-not-running", "nobody listens")
MEMBERS = roster(addressing="given")


def found(number, pid=7):
    return ImexFound(number, pid, LAUNCH._replace(given_nodes_file="/nodes"), MEMBERS)


@pytest.fixture
def node():
    node = Node()
    node.state = State(Settings(), observing=True, configured_nodes_file="/nodes")
    node.answer(0, Question.FABRIC, given("c"))
    assert node.view(0, MEMBERS)[:3] == ("not-ready", node.at(0).reason, None)
    assert node.at(0, ImexNotFound(NOT_RUNNING)).reason == NOT_RUNNING
    node.at(1, found(1))
    assert node.hear(2, READY).ready
    return node


def test_an_imex_that_is_found_again_is_the_same_and_another_is_a_restart(node):
    assert node.at(3, found(1, pid=8)).ready
    assert (node.state.run.pid, +node.state.restarts) == (8, {})

    assert not node.at(4, found(2, pid=9)).ready
    status = node.report()
    assert (status["daemon"]["pid"], status["daemon"]["restarts"]["crash"]) == (9, 1)
    assert [each["code"] for each in node.state.incidents.entries] == ["imex-exited"]


def test_an_imex_that_has_ended_is_never_started(node):
    node.at(3, ImexNotFound(NOT_RUNNING))
    decision = node.answer(3, Question.GIVEN_FILE, "")
    assert decision[:3] == ("not-ready", NOT_RUNNING, None)
    assert node.state.outage.code == "imex-exited"


def test_a_changed_nodes_file_is_only_a_warning(node):
    assert node.view(3, roster(nodes=4, addressing="given")).ready
    status = node.report()
    assert ([each["code"] for each in status["warnings"]], status["usable"]) == (
        ["config-differs"],
        True,
    )


def test_the_observer_ends_without_waiting_for_imex_or_answering_for_it(node):
    assert memory.history(node.state)["running"] is False
    assert node.at(3, HolderSaid(closing=True)).action is Action.EXIT


def test_each_reason_for_a_restart_gets_a_line_which_says_whether_a_job_was_there(node):
    node.at(3, WouldRestart(CRASH), WouldRestart(CRASH))
    node.answer(4, Question.FABRIC, replace(given("c"), in_use=True))
    node.at(4, WouldRestart(NOT_RUNNING))

    idle, busy = node.state.incidents.entries
    assert (idle["code"], idle["count"], idle["at"]) == ("would-restart", 2, 3)
    assert idle["cause"].endswith(CRASH.cause)
    assert (NOT_RUNNING.cause in busy["cause"], "a job on" in busy["cause"]) == (True, True)
