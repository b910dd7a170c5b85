"""What the link readings of one daemon add up to. No I/O, and no clock."""

import math
from dataclasses import dataclass, field

from imexd.common.problem import Problem
from imexd.common.text import listed
from imexd.nvidia.imex import links
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import Link, LinkReadings
from imexd.peers.model import Member, Roster

# IMEX reconnects by itself within 3 s, so a shorter gap is not news.
GRACE = 5
# How long too few links are borne before a ready node turns unready.
GATE_HOLD = 15

_NOT_BROKEN = Link.CONNECTED, Link.UNKNOWN
_Clocks = dict[tuple[int, str], float]  # by slot and address


def _keep_running(clocks: _Clocks, peers: list[Member], now: float) -> _Clocks:
    return {(p.slot, p.address): clocks.get((p.slot, p.address), now) for p in peers}


@dataclass
class LinkHealth:
    readings: LinkReadings | None = None
    read_at: float = 0
    asked_at: float = -math.inf  # when the last reading began, good or not
    unchanged: int = 0  # readings in a row that brought no news
    unknown: Problem | None = None  # why the last reading failed
    links: dict[Member, Link] = field(default_factory=dict)
    _down_since: _Clocks = field(default_factory=dict)
    _unreachable_since: _Clocks = field(default_factory=dict)
    _wanted: list[Member] = field(default_factory=list)  # peers whose own daemon is READY
    _short_since: float | None = None
    gate_open: bool = False

    def take(self, found: LinkReadings | Problem, asked_at: float, now: float) -> None:
        same = found == (self.unknown or self.readings)
        self.unchanged, self.asked_at = self.unchanged + 1 if same else 0, asked_at
        if isinstance(found, Problem):
            self.unknown = found
        else:
            self.readings, self.read_at, self.unknown = found, now, None

    def update(self, roster: Roster, launched: Roster, version: str, now: float) -> None:
        seen = {
            peer: links.reading_of(peer, launched, self.readings or {}) for peer in roster.peers
        }
        self.links = {
            peer: links.classify(peer, reading, version, launched.digest)
            for peer, reading in seen.items()
        }
        broken = [peer for peer, link in self.links.items() if link not in _NOT_BROKEN]
        unreachable = [peer for peer in broken if self.links[peer] is Link.UNREACHABLE]
        self._down_since = _keep_running(self._down_since, broken, now)
        self._unreachable_since = _keep_running(self._unreachable_since, unreachable, now)
        self._wanted = [p for p, s in seen.items() if p.serving or (s and s.state == READY)]
        enough = 2 * len(self._missing) <= len(self._wanted)
        if enough and (self.readings is not None or self.unknown or not roster.peers):
            self.gate_open, self._short_since = True, None
        elif self._short_since is None:
            self._short_since = now
        elif self.read_at - self._short_since >= GATE_HOLD:  # only a fresh reading closes it
            self.gate_open = False

    @property
    def all_connected(self) -> bool:
        return all(link is Link.CONNECTED for link in self.links.values())

    @property
    def _missing(self) -> list[str]:
        return [peer.node for peer in self._wanted if self.links[peer] is not Link.CONNECTED]

    @property
    def shortfall(self) -> Problem | None:
        """What keeps the node unready under IMEXD_READY_WHEN=peers."""
        if self.gate_open:
            return None
        if self.readings is None:
            return self.unknown or Problem("too-few-links", "waiting for the first link reading")
        return Problem(
            "too-few-links",
            f"IMEX is READY, but not linked to half of the {len(self._wanted)} peers that are; "
            f"missing: {listed(self._missing)}",
            "`imexd status` gives the cause for each link",
        )

    def _lasting(self) -> dict[Link, list[str]]:
        """The nodes whose link has been broken for longer than a reconnect takes, by how."""
        unsettled = self.unsettled
        nodes: dict[Link, list[str]] = {}
        for peer, link in self.links.items():
            if link not in _NOT_BROKEN and peer.slot not in unsettled:
                nodes.setdefault(link, []).append(peer.node)
        return nodes

    @property
    def unsettled(self) -> set[int]:
        """The slots without a link that IMEX may still reconnect by itself."""
        # However long a peer was away, IMEX could reach it only once it was READY.
        clocks = self._down_since | self._unreachable_since
        return {slot for (slot, _), since in clocks.items() if self.read_at - since < GRACE}

    def problems(self) -> list[Problem]:
        if self.unknown:
            return [self.unknown]
        if not self._down_since:
            return []
        lasting = self._lasting()
        faults = [links.fault(link, lasting[link]) for link in Link if link in lasting]
        return [fault for fault in (self._cut_off, *faults) if fault]

    @property
    def _cut_off(self) -> Problem | None:
        """Of two nodes, neither can know that it is the one."""
        lost = set(self._missing) & {node for nodes in self._lasting().values() for node in nodes}
        if len(lost) < 2 or 2 * len(lost) <= len(self._wanted):
            return None
        return Problem(
            "cut-off",
            f"this node has no link to {len(lost)} of the {len(self._wanted)} peers that are READY",
            "check its network, firewall, IMEX version and config; `imexd status` shows each link",
        )

    @property
    def reaches_most(self) -> bool:
        return self.gate_open and not self._cut_off
