"""A link that is merely slow to come up blames nobody, on the node or in `imexd domain`."""

import pytest

from imexd.nvidia.imex.links import Link, LinkReading
from imexd.peers.model import Member, Roster
from imexd.policy.link_health import LinkHealth

UP = LinkReading("CONNECTED", "READY")
CUT = LinkReading("DISCONNECTED", "READY")
GONE = LinkReading("DISCONNECTED", "UNAVAILABLE")
OLDER = LinkReading("INVALID", "READY", "570.1")
PEERS = Member(1, "a", "127.1.0.1"), Member(2, "b", "127.1.0.2")
ROSTER = Roster("c", "names", ("s0", "s1", "s2"), Member(0, "me", "127.1.0.9"), PEERS)


def read(health, now, a, b=UP):
    """The node's warnings after this reading, and the links that it would publish."""
    health.take({1: a, 2: b}, now, now)
    health.update(ROSTER, ROSTER, "580.1", now)
    settled = {
        p.slot: link for p, link in health.links.items() if p.slot not in health.reconnecting
    }
    return [problem.code for problem in health.problems()], settled


@pytest.mark.parametrize(
    ("seen", "link", "code"),
    [
        (CUT, Link.UNREACHABLE, "peer-unreachable"),
        (GONE, Link.DOWN, "peer-down"),
        (OLDER, Link.VERSION, "peer-version"),
    ],
)
def test_a_broken_link_is_told_only_once_it_has_outlasted_a_reconnect(seen, link, code):
    health = LinkHealth()
    assert read(health, 0, seen) == read(health, 4.9, seen) == ([], {2: Link.CONNECTED})
    assert read(health, 5, seen) == ([code], {1: link, 2: Link.CONNECTED})
    assert read(health, 6, UP) == ([], {1: Link.CONNECTED, 2: Link.CONNECTED})


def test_a_fresh_gap_does_not_ride_along_with_a_lasting_one():
    health = LinkHealth()
    read(health, 0, CUT)
    assert read(health, 5, CUT, CUT) == (["peer-unreachable"], {1: Link.UNREACHABLE})


def test_a_peer_back_from_a_long_absence_gets_its_time_to_reconnect():
    health = LinkHealth()
    read(health, 0, GONE)
    assert read(health, 600, CUT) == ([], {2: Link.CONNECTED})
    assert read(health, 605, CUT)[0] == ["peer-unreachable"]


def test_a_peer_that_answers_ctl_only_now_and_then_is_still_told():
    health = LinkHealth()
    told = [read(health, now, seen)[0] for now, seen in ((0, GONE), (3, CUT), (6, GONE))]
    assert told == [[], [], ["peer-down"]]
