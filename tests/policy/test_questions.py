"""When the supervisor runs each of NVIDIA's tools."""

import math
from dataclasses import replace

import pytest

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.peers.model import Candidate
from imexd.policy.decide import Action, has_fresh_readings, questions
from imexd.policy.events.node import FreshReadingsWanted
from imexd.policy.events.running import ImexLogged, Signalled
from imexd.policy.events.runs import HolderLost, HolderSaid, Stopping
from imexd.policy.proofs import Hung
from imexd.policy.state import Question, State
from tests.support.policy import CRASH, DEADLOCK, READY, Node, roster

INITIALIZING = Answer(Outcome.STATE, "INITIALIZING")
MISSING = Problem("missing-binary", "it is not there")


def new_node(**settings):
    node = Node()
    node.state = State(Settings(**settings))
    return node


def rests(node, question, found, count):
    """The time until the next asking, after each of so many like answers."""
    gaps, now = [], 100
    for _ in range(count):
        node.answer(now, question, found)
        gaps.append(node.due(question) - now)
        now += gaps[-1]
    return gaps


def test_a_failed_nvidia_smi_is_retried_soon_and_most_often_while_the_node_has_no_clique():
    assert rests(new_node(), Question.FABRIC, failed(CRASH), 6) == [1, 2, 4, 8, 10, 10]
    assert rests(new_node(fabric_interval=3), Question.FABRIC, failed(CRASH), 3) == [1, 2, 3]
    assert rests(Node(), Question.FABRIC, failed(CRASH), 8) == [1, 2, 4, 8, 16, 32, 60, 60]


@pytest.mark.parametrize(("interval", "rest"), [(60, 5), (4, 2)])
def test_another_clique_is_looked_at_again_soon(interval, rest):
    assert rests(Node(fabric_interval=interval), Question.FABRIC, given("d"), 2) == [rest, rest]
    assert rests(Node(fabric_interval=interval), Question.FABRIC, given("c"), 1) == [interval]


def test_a_node_applies_for_a_slot_once_it_knows_its_clique_and_the_version_of_imex():
    node = new_node()
    assert node.due(Question.VERSION) == node.due(Question.FABRIC) == 0
    node.answer(1, Question.FABRIC, replace(given("c"), tray=3, driver="570.1"))
    assert node.state.candidate is None

    node.answer(2, Question.VERSION, "580.95.05")
    assert (node.state.version, node.state.candidate) == ("580.95.05", Candidate("c", 3, True))
    node.answer(3, Question.FABRIC, given("c"))
    assert node.due(Question.VERSION) == math.inf

    node.answer(4, Question.VERSION, CRASH)
    assert (node.state.version, node.state.candidate) == ("580.95.05", Candidate("c", 3, True))
    for now in (10, 40, 70):
        node.answer(now, Question.FABRIC, given("d"))
    node.answer(70, Question.VERSION, "570.86.15")
    assert node.state.candidate == Candidate("d", None, False)


@pytest.mark.parametrize(("fabric_at", "asks_again"), [(30.9, False), (31, True)])
def test_a_version_from_long_before_the_fabric_is_read_again(fabric_at, asks_again):
    node = new_node()
    node.answer(1, Question.VERSION, "580.95.05")
    node.answer(fabric_at, Question.FABRIC, given("c"))
    assert node.due(Question.VERSION) == (fabric_at if asks_again else math.inf)
    assert (node.state.candidate is None) == asks_again


def test_the_drivers_version_stands_in_for_one_that_imex_does_not_give():
    node = new_node()
    node.answer(1, Question.VERSION, CRASH)
    assert (node.state.version, node.state.candidate) == ("", None)
    node.answer(1, Question.FABRIC, replace(given("c"), driver="570.1"))
    node.answer(1, Question.VERSION, CRASH)
    assert node.state.version == "570.1"


def test_a_missing_imex_is_fatal_only_where_it_cannot_appear():
    for node, action in (new_node(), Action.GIVE_UP), (new_node(driver_root="/host"), None):
        assert node.answer(1, Question.VERSION, MISSING).action is None  # it may have no fabric
        node.answer(2, Question.FABRIC, given("c"))
        decision = node.answer(2, Question.VERSION, MISSING)
        assert (decision.action, decision.reason == MISSING) == (action, bool(action))

    (started := Node()).end(2)
    assert started.answer(2, Question.VERSION, MISSING).action is Action.PREPARE


def test_a_starting_imex_is_asked_often_and_a_ready_one_every_4_s():
    node = Node()
    node.end(99)
    node.start(100)
    assert node.due(Question.STATE) == 100
    for now, rest in (100, 0.02), (125, 0.52), (400, 1.02):
        node.hear(now, INITIALIZING)
        assert node.due(Question.STATE) == pytest.approx(now + rest)

    node.hear(410, READY, took=1)
    assert node.due(Question.STATE) == 412  # early once, to join the ticks
    node.hear(413, READY, took=0.99)
    assert node.due(Question.STATE) == 416
    node.hear(430, READY, took=10)
    assert node.due(Question.STATE) == pytest.approx(430.02)


def test_a_late_query_is_looked_into_every_ctl_timeout_until_a_retry_is_answered():
    node = Node()
    assert node.due(Question.SILENCE) == math.inf
    node.ask(5, Question.STATE)
    assert (node.due(Question.STATE), node.due(Question.SILENCE)) == (None, 8)
    node.check(9, took=1)
    assert (node.due(Question.STATE), node.due(Question.SILENCE)) == (None, 11)

    assert node.check(12, DEADLOCK._replace(retry=READY), took=1).ready
    assert (node.due(Question.STATE), node.due(Question.SILENCE)) == (14, math.inf)


@pytest.mark.parametrize(("nodes", "unit"), [(4, 1), (36, 2)])
def test_links_are_read_sooner_while_one_is_down_and_less_often_in_a_large_clique(nodes, unit):
    node = Node(2)
    node.end(2)
    node.view(2, roster(2, nodes=nodes))
    node.start(2)
    assert node.due(Question.LINKS) is None
    node.ask(2, Question.LINKS)
    node.state.calls.clear()
    node.hear(3, READY)
    assert node.due(Question.LINKS) == 3 + unit

    gaps = []
    for now, connected in zip(range(100, 900, 100), (1, 1, 1, 1, 1, 1, 2, 1), strict=True):
        node.read_links(now, connected)
        gaps.append((node.due(Question.LINKS) - now) / unit)
    assert gaps == [1.5, 2, 3, 5, 6, 6, 16, 1.5]


def test_a_failed_link_reading_is_retried_with_a_backoff_and_a_slow_one_gets_a_rest():
    node, gaps = Node(1), []
    for now in range(100, 700, 100):
        node.hear(now, READY)
        node.answer(now, Question.LINKS, CRASH)
        gaps.append(node.due(Question.LINKS) - now)
    assert gaps == [1.5, 2, 3, 5, 9, 16]

    node.hear(800, READY)
    node.answer(800, Question.LINKS, {}, took=10)
    assert node.due(Question.LINKS) == 801


@pytest.mark.parametrize(
    ("happens", "due"),
    [
        (lambda node: node.at(5, ImexLogged(about_links=True)), 6),
        (lambda node: node.at(5, ImexLogged()), 18),
        (lambda node: node.at(5, Signalled()), 6),
        (lambda node: node.view(5, roster(2)), 18),
        (lambda node: node.view(5, roster(3)), 6),
        (lambda node: node.at(2.1, FreshReadingsWanted(2.1)), 2.5),
        (lambda node: node.at(2.1, FreshReadingsWanted(2)), 18),
        (lambda node: node.at(3, FreshReadingsWanted(3), FreshReadingsWanted(1)), 2.5),
        (lambda node: node.hear(6, READY), 18),
        (lambda node: (node.hear(5, INITIALIZING), node.hear(6, READY)), 6),
        (
            lambda node: (
                node.ask(3, Question.STATE),
                node.check(7, DEADLOCK._replace(retry=READY)),
            ),
            7,
        ),
    ],
)
def test_what_brings_the_next_link_reading_forward(happens, due):
    node = Node(2)
    node.read_links(2, 2)
    happens(node)
    assert node.due(Question.LINKS) == due


def test_a_line_in_the_log_of_an_imex_that_is_not_ready_has_it_asked_at_once():
    node = Node()
    node.at(2, ImexLogged())
    assert node.due(Question.STATE) == 4
    node.hear(100, INITIALIZING)
    node.at(100, ImexLogged())
    assert node.due(Question.STATE) == pytest.approx(100.02)


def test_a_node_alone_reads_no_links_and_wait_needs_none():
    node = Node()
    node.at(2, FreshReadingsWanted(2))
    assert (node.due(Question.LINKS), node.due(Question.GIVEN_FILE)) == (None, None)
    assert has_fresh_readings(node.state, 2)
    node.end(3)
    assert not has_fresh_readings(node.state, 2)


def test_readings_are_fresh_only_if_they_began_after_the_caller():
    node = Node(1, file="/nodes")
    node.answer(3, Question.GIVEN_FILE, "1", took=1)
    node.read_links(4, 1)
    assert [has_fresh_readings(node.state, since) for since in (2, 2.5)] == [True, False]
    node.at(4, FreshReadingsWanted(2))
    assert node.due(Question.GIVEN_FILE) is None

    node.answer(6, Question.GIVEN_FILE, "1")
    assert [has_fresh_readings(node.state, since) for since in (4, 4.5)] == [True, False]


def test_a_restart_that_waits_looks_at_the_gpus_when_it_is_due_and_then_every_10_s():
    node = Node(restart="when-idle")
    node.view(3, roster(nodes=4))
    assert node.due(Question.JOBS) == 5
    node.answer(5, Question.JOBS, True)
    assert node.due(Question.JOBS) == 15


def test_nothing_is_asked_of_an_imex_that_is_stopping_and_nothing_at_all_at_the_end():
    stopping, closing, lost = Node(), Node(), Node()
    stopping.at(2, Stopping(Hung(30)))
    closing.at(2, HolderSaid(closing=True))
    lost.at(2, HolderLost())

    assert questions(stopping.state, None).keys() == {Question.FABRIC, Question.VERSION}
    assert questions(closing.state, None) == questions(lost.state, None) == {}


def test_a_later_wish_does_not_put_off_a_reading():
    node = Node(2)
    node.read_links(2, 2)
    for now in (5, 5.5):
        node.at(now, ImexLogged(about_links=True))
    assert node.due(Question.LINKS) == 6
