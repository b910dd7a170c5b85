"""The policy's times, without a clock."""

from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.fabric.verdict import given
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.imex.links import LinkReading
from imexd.peers.model import Member, Roster, View
from imexd.problem import Problem
from imexd.settings import Settings
from imexd.supervisor.policy.decide import Action, decide
from imexd.supervisor.policy.state import Node

READY, SILENCE = Answer(Outcome.STATE, "READY"), Answer(Outcome.NO_ANSWER)
CRASH = Problem("imex-exited", "it crashed", "look")
DEFAULTS, GATED = Settings(), Settings(ready_when="peers")


def roster(peers=0, subnet=1, serving=True):
    members = tuple(Member(n, f"n{n}", f"127.{subnet}.0.{n}", serving) for n in range(1, peers + 1))
    return Roster(
        "c", "names", tuple(f"s{n}" for n in range(18)), Member(0, "me", "127.0.0.9"), members
    )


def running(peers=0, **options):
    node = Node(FabricHistory().after(given("c")), View(roster(peers, **options)), version="580.1")
    node.started(node.roster, 0)
    node.heard(READY, 1)
    return node


def read_links(node, connected, now):
    health = node.run.links
    health.readings = {
        n: LinkReading("CONNECTED" if n <= connected else "INVALID") for n in range(18)
    }
    health.read_at = now
    health.update(node.roster, node.run.roster, node.version, now)


def test_restarts_come_at_once_and_then_back_off_until_a_stable_run():
    node, now, delays = running(), 2, []
    for _ in range(9):
        node.exited(CRASH, now)
        decision = decide(node, DEFAULTS, now)
        delays.append(0 if decision.action is Action.START else decision.wake_at - now)
        node.started(node.roster, now := now + delays[-1])
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]

    node.heard(READY, now + 30)
    node.exited(CRASH, now + 1000)
    assert decide(node, DEFAULTS, now + 1000).action is Action.START


def test_it_gives_up_after_five_minutes_of_failures_but_never_of_waiting():
    node = running()
    node.exited(CRASH, 10)
    assert decide(node, DEFAULTS, 309).action is Action.START
    assert decide(node, DEFAULTS, 310).action is Action.GIVE_UP

    node.saw(View(), 20)
    assert decide(node, DEFAULTS, 10**6).action is None
    node.saw(View(roster()), 10**6)
    assert decide(node, DEFAULTS, 10**6).action is Action.START


def test_only_recent_and_repeated_silence_is_a_hang():
    node = running()
    node.heard(SILENCE, 100)
    assert decide(node, DEFAULTS, 200).action is None
    node.heard(SILENCE, 103)
    assert decide(node, DEFAULTS, 103).wake_at == 127
    assert decide(node, DEFAULTS, 200).action is None
    node.heard(SILENCE, 126)
    assert decide(node, DEFAULTS, 127).cause == "hang"


def test_a_change_inside_the_signal_window_is_signalled_right_after_it():
    node = running()
    node.run.hosts_written(roster(1).hosts)
    assert decide(node, DEFAULTS, 10).action is Action.SIGNAL
    node.run.signalled(10)
    node.run.hosts_written(roster(1, subnet=2).hosts)

    waiting = decide(node, DEFAULTS, 11)
    assert (waiting.action, 15 < waiting.wake_at < 15.1) == (None, True)
    assert decide(node, DEFAULTS, waiting.wake_at).action is Action.SIGNAL


def test_no_signal_goes_to_a_daemon_that_has_not_answered():
    node = running()
    node.started(node.roster, 5).hosts_written(roster(1).hosts)
    assert decide(node, DEFAULTS, 6).action is None


def test_an_unkillable_daemon_gets_no_successor_and_does_not_hold_up_the_exit():
    node = running()
    node.stopping("hang", CRASH, kill_at=5)
    node.run.killed = True
    stuck = decide(node, DEFAULTS, 100)
    assert (stuck.action, stuck.reason.code) == (None, "imex-unkillable")
    node.shutting_down = True
    assert decide(node, DEFAULTS, 5.6).action is Action.EXIT


def test_the_gate_wants_half_of_the_ready_peers_and_does_not_flap():
    node = running(17)
    assert not decide(node, GATED, 1).ready
    read_links(node, 8, 2)
    assert (decide(node, GATED, 2).ready, decide(node, GATED, 2).check) == (False, True)
    read_links(node, 9, 3)
    assert decide(node, GATED, 3).ready
    for now, connected in ((10, 0), (20, 0), (21, 16), (30, 0), (44, 0)):
        read_links(node, connected, now)
        assert decide(node, GATED, now).ready
    read_links(node, 0, 45)
    assert not decide(node, GATED, 45).ready


def test_the_first_node_of_a_rack_does_not_wait_for_peers_that_are_still_starting():
    node = running(17, serving=False)
    read_links(node, 0, 2)
    assert decide(node, GATED, 2).ready


def test_a_link_that_stays_down_is_nudged_ever_more_seldom():
    node, nudges = running(1), []
    for now in range(2, 200):
        read_links(node, 0, now)
        nudges += [now] * node.run.links.take_nudge(now)
    assert nudges == [7, 27, 67, 147]
