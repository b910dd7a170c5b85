"""What has gone wrong on this node, and from when to when."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from imexd.common.problem import Problem
from imexd.status.model import Incident

MOST_INCIDENTS = 50
# A fault that is back within this time is the same incident, so that flapping pushes nothing out.
SAME_WITHIN = 120
_LONGEST_CAUSE = 300


@dataclass(eq=False, repr=False)
class Incidents:
    """The latest ones, the oldest first, and how many of each code there have ever been."""

    # Replaced on each change, never edited, since statuses that were built earlier share them.
    entries: list[Incident] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def follow(self, faults: Iterable[Problem], wall: float) -> None:
        """Begin an incident for each new fault, and end those whose fault is gone."""
        present = {_identity(fault.code, fault.nodes): fault for fault in faults}
        for entry in [each for each in self.entries if each["ended_at"] is None]:
            if not present.pop(_identity(entry["code"], entry["nodes"]), None):
                ended: Incident = {**entry, "ended_at": max(entry["at"], round(wall, 1))}
                self.entries = [ended if each is entry else each for each in self.entries]
        for fault in present.values():
            self._begin(fault, wall, None, 1)

    def note(self, fault: Problem, wall: float, times: int = 1) -> None:
        """A fault that is over as soon as it is seen."""
        self._begin(fault, wall, round(wall, 1), times)

    def _begin(self, fault: Problem, wall: float, ended_at: float | None, times: int) -> None:
        self.counts[fault.code] += times
        key, cause = _identity(fault.code, fault.nodes), fault.cause[:_LONGEST_CAUSE]
        for entry in reversed(self.entries):
            recent = entry["ended_at"] is None or abs(wall - entry["ended_at"]) < SAME_WITHIN
            # Each reason for which `imexd run` would have restarted IMEX is worth its own line.
            differs = fault.code == "would-restart" and entry["cause"] != cause
            if recent and not differs and _identity(entry["code"], entry["nodes"]) == key:
                again: Incident = {**entry, "ended_at": ended_at, "count": entry["count"] + times}
                self.entries = [again if each is entry else each for each in self.entries]
                return
        new = Incident(
            at=round(wall, 1),
            ended_at=ended_at,
            code=fault.code,
            cause=cause,
            count=times,
            nodes=list(fault.nodes),
        )
        entries = [*self.entries, new]
        if len(entries) > MOST_INCIDENTS:
            # Of the older half, drop faults of peers and of the API server before this node's own.
            entries.remove(min(entries[: MOST_INCIDENTS // 2], key=_importance))
        self.entries = entries


def _importance(entry: Incident) -> tuple[bool, bool]:
    return entry["ended_at"] is None, not entry["code"].startswith(("peer-", "api-"))


def _identity(code: str, nodes: Iterable[str]) -> tuple[str, ...]:
    """The same fault on other peers is another incident."""
    return code, *nodes
