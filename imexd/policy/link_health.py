"""What the readings of `nvidia-imex-ctl -N` add up to, for one life of IMEX."""

import math
from dataclasses import dataclass, field

from imexd.common.problem import Problem
from imexd.common.text import listed
from imexd.nvidia.imex import links
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import Link, LinkReadings
from imexd.peers.model import Member, Roster
from imexd.policy.seen import Seen

RECONNECT_TIME = 5  # IMEX mends a link by itself within 3 s, so a shorter gap is not reported
SHORTAGE_BORNE = 15  # how long a node that had enough links stays ready without them

_NOT_BROKEN = Link.CONNECTED, Link.UNKNOWN
_Since = dict[tuple[int, str], float]  # a peer's slot and address -> when its condition began


@dataclass(eq=False, repr=False)
class LinkHealth:
    """The latest reading, and for how long each link has been broken."""

    latest: Seen[LinkReadings] | None = None  # None after a reading that failed
    failure: Problem | None = None
    asked_at: float = -math.inf  # when the last reading began, whether it worked or not
    repeats: int = 0  # readings in a row that were the same as the one before
    links: dict[Member, Link] = field(default_factory=dict)
    _broken_since: _Since = field(default_factory=dict)
    _unreachable_since: _Since = field(default_factory=dict)
    _ready_peers: list[Member] = field(default_factory=list)
    _enough_at: float = -math.inf  # of the last reading with enough links
    _short_since: float | None = None  # when readings began to fail, or to show too few

    def take(self, found: LinkReadings | Problem, asked_at: float, now: float) -> None:
        same = found == (self.latest.value if self.latest else self.failure)
        self.repeats, self.asked_at = self.repeats + 1 if same else 0, asked_at
        if isinstance(found, Problem):
            self.latest, self.failure = None, found
        else:
            self.latest, self.failure = Seen(found, now), None

    def update(self, roster: Roster, launched: Roster, version: str, now: float) -> None:
        """Call it after a reading, and when the members change. IMEX runs with `launched`."""
        readings = self.latest.value if self.latest else {}
        seen = {peer: links.reading_of(peer, launched, readings) for peer in roster.peers}
        self.links = {
            peer: links.classify(peer, reading, version, launched.digest)
            for peer, reading in seen.items()
        }
        broken = [peer for peer, link in self.links.items() if link not in _NOT_BROKEN]
        unreachable = [peer for peer in broken if self.links[peer] is Link.UNREACHABLE]
        self._broken_since = _carry_over(self._broken_since, broken, now)
        self._unreachable_since = _carry_over(self._unreachable_since, unreachable, now)
        self._ready_peers = [p for p, s in seen.items() if p.serving or (s and s.state == READY)]
        if not roster.peers:  # a node that is alone needs no reading
            self.latest, self._enough_at, self._short_since = None, math.inf, None
        elif self.latest and 2 * len(self._missing) <= len(self._ready_peers):
            self._enough_at, self._short_since = self.latest.at, None
        elif self._short_since is None:
            self._short_since = now

    def enough_until(self, max_age: float) -> float:
        """Until when the node counts as linked to half of the peers whose IMEX is READY."""
        expiry = self._enough_at + max_age
        if self._short_since is not None and self._short_since < expiry:
            return self._short_since + SHORTAGE_BORNE
        return expiry

    def shortage(self) -> Problem:
        """Why it does not count so. Only for a reading that is fresh."""
        return Problem(
            "too-few-links",
            f"IMEX is READY, but not linked to half of the {len(self._ready_peers)} peers that "
            f"are; missing: {listed(self._missing)}",
            "`imexd status` gives the cause for each link",
        )

    @property
    def all_connected(self) -> bool:
        return all(link is Link.CONNECTED for link in self.links.values())

    @property
    def reconnecting(self) -> set[int]:
        """The slots whose link has been broken so briefly that IMEX may still mend it."""
        read_at = self.latest.at if self.latest else -math.inf
        # The time starts again when an absent peer turns READY: IMEX could not reach it before.
        began = self._broken_since | self._unreachable_since
        return {slot for (slot, _), since in began.items() if read_at - since < RECONNECT_TIME}

    def problems(self) -> list[Problem]:
        """The links that have been broken for longer than that, by kind of fault."""
        reconnecting, lasting = self.reconnecting, dict[Link, list[str]]()
        for peer, link in self.links.items():
            if link not in _NOT_BROKEN and peer.slot not in reconnecting:
                lasting.setdefault(link, []).append(peer.node)
        faults = [links.fault(link, lasting[link]) for link in Link if link in lasting]
        lost = set(self._missing).intersection(set().union(*lasting.values()))
        # If only one link is lost, neither of its two nodes can know that the fault is its own.
        if len(lost) > 1 and 2 * len(lost) > len(self._ready_peers):
            faults.insert(0, _cut_off(len(lost), len(self._ready_peers)))
        return [fault for fault in faults if fault]

    @property
    def _missing(self) -> list[str]:
        return [peer.node for peer in self._ready_peers if self.links[peer] is not Link.CONNECTED]


def _carry_over(earlier: _Since, peers: list[Member], now: float) -> _Since:
    return {(p.slot, p.address): earlier.get((p.slot, p.address), now) for p in peers}


def _cut_off(lost: int, ready: int) -> Problem:
    return Problem(
        "cut-off",
        f"this node has no link to {lost} of the {ready} peers that are READY",
        "check its network, firewall, IMEX version and config; `imexd status` shows each link",
    )
