"""What has gone wrong on this node, and from when to when."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from imexd.common.problem import Problem
from imexd.status.model import Incident

MOST = 50
# A fault that is back within this time is the same incident, so that flapping pushes nothing out.
SAME_WITHIN = 120
_LONGEST_CAUSE = 300


def _key(code: str, cause: str) -> tuple[str, str]:
    # A link's cause names the peers, and other peers make another incident.
    return code, cause[:_LONGEST_CAUSE] if code.startswith("peer-") else ""


@dataclass
class Incidents:
    # A new list on each change, and new entries too: statuses and records keep the old ones.
    entries: list[Incident] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def follow(self, faults: Iterable[Problem], wall: float) -> None:
        """Begin an incident for each new fault, and end those whose fault is gone."""
        present = {_key(fault.code, fault.cause): fault for fault in faults}
        for entry in [each for each in self.entries if each["ended_at"] is None]:
            if not present.pop(_key(entry["code"], entry["cause"]), None):
                ended: Incident = {**entry, "ended_at": max(entry["at"], round(wall, 1))}
                self.entries = [ended if each is entry else each for each in self.entries]
        for fault in present.values():
            self._begin(fault, wall, None, 1)

    def note(self, fault: Problem, wall: float, times: int = 1) -> None:
        """A fault that is over as soon as it is seen."""
        self._begin(fault, wall, round(wall, 1), times)

    def _begin(self, fault: Problem, wall: float, ended_at: float | None, times: int) -> None:
        self.counts[fault.code] += times
        key = _key(fault.code, fault.cause)
        for entry in reversed(self.entries):
            recent = entry["ended_at"] is None or abs(wall - entry["ended_at"]) < SAME_WITHIN
            if recent and _key(entry["code"], entry["cause"]) == key:
                again: Incident = {**entry, "ended_at": ended_at, "count": entry["count"] + times}
                self.entries = [again if each is entry else each for each in self.entries]
                return
        cause = fault.cause[:_LONGEST_CAUSE]
        new = Incident(
            at=round(wall, 1),
            ended_at=ended_at,
            code=fault.code,
            cause=cause,
            count=times,
            nodes=list(fault.nodes),
        )
        entries = [*self.entries, new]
        if len(entries) > MOST:
            # What a whole rack sees of one node must not push out what happened to this one.
            entries.remove(min(entries[: MOST // 2], key=_worth))
        self.entries = entries


def _worth(entry: Incident) -> tuple[bool, bool]:
    return entry["ended_at"] is None, not entry["code"].startswith(("peer-", "api-"))
