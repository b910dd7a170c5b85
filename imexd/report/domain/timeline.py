"""The incidents of many nodes as one timeline, with one line for what they all saw."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from imexd.common.records import Json
from imexd.common.text import listed
from imexd.report.domain.pods import Place, PlacedNode
from imexd.status import digest
from imexd.status.model import Incident
from imexd.status.nodes import by_name, spelling

# Peers notice a fault at their next reading, and their clocks differ.
_SAME_WITHIN = 45
# Faults with which IMEX goes on serving, and so explain no lost link.
_HARMLESS: tuple[str, ...] = (
    "import-failed",
    "config-",
    "fabric-",
    "smi-",
    "gpu-",
    "tls-",
    "links-unknown",
)
_HARMLESS += ("channel-", "restart-waiting", "would-restart", "clique-differs")
_LEAST_TELLING = ("peer-down", "peer-unreachable")
_CAUSES = digest.PEER_CAUSES | {
    "peer-absent": "the pod on {} was deleted or ended, and IMEX with it"
}
# When IMEX stops, the kernel disables the jobs that share memory through it. So does a lost GPU.
_ENDS_JOBS = {"imex-exited", "imex-hung", "imex-lost", "shutdown", "peer-absent", "fabric-failed"}
_ENDS_JOBS |= {"nodes-changed", "slot-lost", "clique-changed", "recovery-skipped", "fabric-lost"}
# A job may outlast a lost link. But a node that lost power, or its IMEX, looks the same.
_MAY_END_JOBS = {"cut-off", "imex-silent", "gpu-recovery", "fabric-degraded", *digest.PEER_CAUSES}


@dataclass
class _Line:
    at: float
    ends: list[float]  # as each node tells it; infinite while it goes on
    code: str
    cause: str  # empty for what peers saw, which is worded once its nodes are all known
    count: int
    nodes: set[str]
    seen_by: set[str] = field(default_factory=set)

    @property
    def until(self) -> float:
        """When it ended. For what peers saw, half of them decide: a dead one never reports it."""
        over = [end for end in self.ends if end < math.inf]
        needed = len(self.ends) / 2 if self.seen_by else len(self.ends)
        return max(over) if len(over) >= needed else math.inf

    def is_near(self, other: "_Line") -> bool:
        codes = {self.code, other.code}
        if codes == {"peer-absent"}:  # a node that joins later notices the absence later
            return other.at <= self.until and self.at <= other.until
        if "peer-absent" in codes and "peer-down" not in codes:
            return False  # losing a pod takes IMEX down, and explains nothing else
        return abs(self.at - other.at) <= _SAME_WITHIN

    def take(self, other: "_Line") -> None:
        self.at, self.count = min(self.at, other.at), max(self.count, other.count)
        self.nodes |= other.nodes
        self.seen_by |= other.seen_by
        if other.code == self.code:
            self.ends += other.ends
        elif self.code in _LEAST_TELLING and other.code != "peer-down":
            self.code, self.cause, self.ends = other.code, other.cause, other.ends


def of_nodes(nodes: Sequence[PlacedNode], since: float, job: Sequence[str] = ()) -> Json:
    """The timeline of these nodes, or what of it concerns the nodes of `job`."""
    known, by_clique = by_name(nodes, {}), defaultdict[Place, list[tuple[str, Incident]]](list)
    for node in nodes:
        for each in node.incidents:
            # On bare metal, peers call a node by its line in the nodes file.
            peers = [known[s][0].name if (s := spelling(n)) in known else n for n in each["nodes"]]
            by_clique[node.place].append((node.name, {**each, "nodes": peers}))
    lines = [
        place.as_json() | line
        for place, incidents in by_clique.items()
        for line in merge(incidents, since)
        if not job or _concerns(line, job)
    ]
    cut = [
        n.name for n in nodes if n.incidents_since > max(since, 0) and n.name in (job or [n.name])
    ]
    return {"incidents": _causes_first(lines), "incidents_cut_short": sorted(cut)}


def _concerns(line: Json, job: Sequence[str]) -> bool:
    is_one_link = line["code"] in _CAUSES and not line["seen_by"]
    return (all if is_one_link else any)(name in job for name in line["nodes"])


def _causes_first(lines: list[Json]) -> list[Json]:
    """By time, but importers often log their errors before the cause of them is noticed."""
    errors = [line for line in lines if line["code"] == "import-failed"]

    def order(line: Json) -> tuple[float, bool, float]:
        times = [line["at"]]
        if line["ends_jobs"] is not False:
            near = (each["at"] for each in errors if each["clique"] == line["clique"])
            times += [at for at in near if at >= line["at"] - _SAME_WITHIN]
        return min(times), line["ends_jobs"] is False, line["at"]

    return sorted(lines, key=order)


def merge(incidents: Iterable[tuple[str, Incident]], since: float) -> list[Json]:
    """`incidents` are those of one clique, each with the node that keeps it."""
    own, witnessed = [], []
    for node, each in sorted(incidents, key=lambda pair: (pair[1]["at"], pair[0])):
        until = math.inf if each["ended_at"] is None else each["ended_at"]
        line = _Line(each["at"], [until], each["code"], each["cause"], each["count"], {node})
        if each["nodes"] and line.code in digest.PEER_CAUSES:
            witnessed += [
                replace(line, ends=[until], cause="", nodes={peer}, seen_by={node})
                for peer in each["nodes"]
            ]
        else:
            own.append(line)
    cuts = [line for line in own if line.code == "cut-off"]
    witnessed = [line for line in witnessed if not any(_is_part(line, cut) for cut in cuts)]
    of_peers = _pair_up(_fold(witnessed))
    of_peers = [line for line in of_peers if not _joins_its_cause(line, own)]
    lines = sorted(_together(_fold(own) + of_peers), key=lambda line: line.at)
    return [_describe(line) for line in lines if line.until >= since]


def _is_part(line: _Line, cut: _Line) -> bool:
    """A node that is cut off misses everybody, which says nothing about them."""
    within = cut.at - _SAME_WITHIN <= line.at <= cut.until
    return within and line.seen_by == cut.nodes and line.code != "peer-absent"


def _fold(lines: list[_Line]) -> list[_Line]:
    """Join what several peers say of one node, or several nodes of themselves, at one time."""
    kinds: dict[object, list[_Line]] = {}
    for line in lines:
        # Each node's import error quotes a handle of its own.
        fault = line.code, "" if line.code == "import-failed" else line.cause
        same = kinds.setdefault(frozenset(line.nodes) if line.seen_by else fault, [])
        if first := next(filter(line.is_near, reversed(same)), None):
            first.take(line)
        else:
            same.append(line)
    return [line for same in kinds.values() for line in same]


def _pair_up(lines: list[_Line]) -> list[_Line]:
    """Two nodes that miss only each other have one fault."""
    kept: list[_Line] = []
    for line in lines:
        mirrored = (k for k in kept if (k.nodes, k.seen_by) == (line.seen_by, line.nodes))
        if first := next(filter(line.is_near, mirrored), None):
            first.take(line)
            first.seen_by = set()
            first.cause = "there is no link between them"
        else:
            kept.append(line)
    return kept


def _joins_its_cause(line: _Line, own: list[_Line]) -> bool:
    """Add the peers that lost a node to that node's own incident, if it has one that fits."""
    causes = (each for each in own if each.nodes == line.nodes and each.is_near(line))
    cause = next((each for each in causes if not each.code.startswith(_HARMLESS)), None)
    if cause and line.code in _LEAST_TELLING:
        cause.seen_by |= line.seen_by
        cause.at = min(cause.at, line.at)  # a node may learn of it only when it is back
        return True
    return False


def _together(lines: list[_Line]) -> list[_Line]:
    """Nodes that the same witnesses lost, and got back, at the same time."""
    kept: list[_Line] = []
    for line in lines:
        alike = (k for k in kept if k.seen_by and (k.code, k.seen_by) == (line.code, line.seen_by))
        ends = (
            k for k in alike if k.until == line.until or abs(k.until - line.until) <= _SAME_WITHIN
        )
        if first := next((k for k in ends if abs(k.at - line.at) <= _SAME_WITHIN), None):
            first.take(line)
        else:
            kept.append(line)
    return kept


def _describe(line: _Line) -> Json:
    nodes = sorted(line.nodes)
    return {
        "at": line.at,
        "ended_at": line.until if line.until < math.inf else None,
        "code": line.code,
        "cause": line.cause or _CAUSES.get(line.code, "").format(listed(nodes)),
        "count": line.count,
        "nodes": nodes,
        "seen_by": sorted(line.seen_by - line.nodes),
        "ends_jobs": line.code in _ENDS_JOBS or (None if line.code in _MAY_END_JOBS else False),
    }
