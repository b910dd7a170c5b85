"""The whole cluster's state, from nothing but its daemon pods."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from imexd import records
from imexd.nvidia.imex import links
from imexd.nvidia.imex.links import Link
from imexd.peers.model import CLIQUE_LABEL
from imexd.peers.pods import objects
from imexd.problem import Problem
from imexd.records import Json
from imexd.status import published
from imexd.text import listed, one_line

_NO_REPORT = "no-report"
_BY_TELLING: list[str] = [
    Link.VERSION,
    Link.AUTHENTICATION,
    Link.NODES_FILE,
    Link.UNREACHABLE,
    Link.DOWN,
]


@dataclass
class NodeState:
    pod: objects.Pod
    namespace: str
    domain: str
    clique: str
    phase: str
    ready: bool
    slot: int | None = None
    restarts: int = 0
    links: dict[int, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def name(self) -> str:
        return one_line(self.pod.node or self.pod.name)


def read_pod(resource: Json, domain_label: str) -> NodeState:
    pod, labels = objects.parse_pod(resource), records.field(resource, "metadata.labels", {})
    namespace = records.field(resource, "metadata.namespace", "")
    conditions = records.field(resource, "status.conditions", [])
    ready = next((each["status"] == "True" for each in conditions if each["type"] == "Ready"), None)
    domain, clique = labels.get(domain_label, ""), labels.get(CLIQUE_LABEL, "")
    # A node without a fabric publishes nothing, and neither does NVIDIA's daemon.
    node = NodeState(pod, namespace, domain, clique, _NO_REPORT, bool(ready))
    node.slot = pod.claim.slot if pod.claim else None
    logs = f"see `kubectl -n {namespace} describe pod {pod.name}` and its log"
    containers = records.field(resource, "status.containerStatuses", [])
    report = _current_report(resource, containers)
    if stopped := _why_not_running(resource, containers):
        node.phase, node.ready = "not-running", False
        node.problems.append(Problem("pod-not-running", f"imexd is not running: {stopped}", logs))
    elif report:
        _take_report(node, report)
        if node.ready and ready is False:
            node.phase, node.ready, node.links = "outdated", False, {}
            cause = "its last report says ready, but its pod is not Ready"
            node.problems.append(
                Problem("pod-not-ready", cause, f"check that the node is up; {logs}")
            )
    elif not ready:
        node.problems.append(
            Problem("pod-not-ready", "its pod is not Ready and has no report", logs)
        )
    if pod.defect and node.ready:
        node.problems.append(Problem("misfit", f"it is left out: {pod.defect}", "replace its pod"))
    return node


def _current_report(resource: Json, containers: list[Json]) -> Json | None:
    text = objects.annotation(resource, objects.STATUS_ANNOTATION)
    report = records.versioned(text, objects.FORMAT)
    starts = [records.field(each, "state.running.startedAt", "") for each in containers]
    started = min((objects.timestamp(start) or 0 for start in starts), default=0)
    return report if records.field(report, "at", 0) >= started else None


def _why_not_running(resource: Json, containers: list[Json]) -> str:
    if any(records.field(each, "state.running", {}) for each in containers):
        return ""  # a sidecar may be down, but that is not for us to judge
    for each in containers:
        for path in ("state.terminated", "lastState.terminated", "state.waiting"):
            if state := records.field(each, path, {}):
                return str(state.get("message") or state.get("reason") or path)
    phase = records.field(resource, "status.phase", "")
    return f"its pod has {phase}" if phase in ("Failed", "Succeeded") else ""


def _problem(record: object) -> Problem:
    code, cause, fix = (records.field(record, key, "") for key in ("code", "cause", "fix"))
    return Problem(one_line(code, 40), cause, fix)


def _take_report(node: NodeState, report: Json) -> None:
    node.phase = one_line(records.field(report, "phase", "unknown"), 40)
    node.ready = records.field(report, "ready", False)
    node.restarts = records.field(report, "restarts", 0)
    if (slot := records.field(report, "slot", -1)) >= 0:
        node.slot = slot
    known = set(map(str, Link))
    node.links = {n: link for n, link in published.links_of(report).items() if link in known}
    node.problems += [] if node.ready else [_problem(report.get("reason"))]
    node.problems += map(_problem, records.field(report, "warnings", []))


def survey(nodes: Iterable[NodeState]) -> Json:
    """The document that `imexd domain --json` prints. Cliques with problems come first."""
    newest = {
        (n.namespace, n.domain, n.name): n for n in sorted(nodes, key=lambda n: n.pod.recency)
    }
    groups = defaultdict(list)
    for node in newest.values():
        groups[node.namespace, node.domain, node.clique].append(node)
    cliques, problems = [], []
    for (namespace, domain, clique), members in sorted(groups.items()):
        members.sort(key=lambda node: (node.slot is None, node.slot, node.name))
        place = {"namespace": namespace, "domain": domain, "clique": clique or None}
        found = [([node.name], problem) for node in members for problem in node.problems]
        found += _link_problems(members)
        problems += [{**place, "nodes": names, **problem.as_json()} for names, problem in found]
        cliques.append({**place, "healthy": not found, "nodes": list(map(_describe, members))})
    return {
        "ready": bool(newest) and all(node.ready for node in newest.values()),
        "problems": problems,
        "cliques": sorted(cliques, key=lambda clique: bool(clique["healthy"])),
    }


def _broken_pairs(members: list[NodeState]) -> dict[str, set[frozenset[str]]]:
    """Each pair of nodes without a link, once, under the most telling cause that either gives."""
    by_slot = {node.slot: node for node in members}
    causes: dict[frozenset[str], list[str]] = defaultdict(list)
    for node in members:
        for slot, link in node.links.items():
            peer = by_slot.get(slot)
            # A node that says it is down has its own sentence, which explains every link to it.
            if link in _BY_TELLING and peer and peer is not node and (peer.ready or peer.links):
                outdated = link == Link.DOWN and peer.pod.serving
                if outdated and (node.slot is None or peer.links.get(node.slot) not in _BY_TELLING):
                    continue  # the peer has come back since, and misses nothing itself
                pair = frozenset((node.name, peer.name))
                causes[pair].append(Link.UNREACHABLE if outdated else link)
    broken = defaultdict(set)
    for pair, said in causes.items():
        broken[min(said, key=_BY_TELLING.index)].add(pair)
    return broken


def _link_problems(members: list[NodeState]) -> list[tuple[list[str], Problem]]:
    by_name = {node.name: node for node in members}
    found = []
    for link, pairs in sorted(_broken_pairs(members).items()):
        while pairs:
            # Blame the node that most broken links have in common; on a tie, a silent one.
            counts = Counter(sorted(name for pair in pairs for name in pair))
            culprit = max(counts, key=lambda n: (counts[n], by_name[n].phase == _NO_REPORT))
            others = sorted(name for pair in pairs if culprit in pair for name in pair - {culprit})
            pairs = {pair for pair in pairs if culprit not in pair}
            if problem := _link_problem(Link(link), by_name[culprit], [by_name[n] for n in others]):
                found.append(([culprit] if others[1:] else [culprit, *others], problem))
    return found


def _link_problem(link: Link, culprit: NodeState, others: list[NodeState]) -> Problem | None:
    if not (fault := links.fault(link, [culprit.name])):
        return None
    them = listed([node.name for node in others])
    versions = listed(sorted({node.pod.version or "unknown" for node in others}))
    cause = {
        Link.UNREACHABLE: f"{culprit.name} has no link to {them}, although both sides are READY",
        Link.VERSION: f"{culprit.name} runs IMEX {culprit.pod.version or 'of another version'}, "
        f"and is refused by {them} ({versions})",
        Link.NODES_FILE: f"{culprit.name} holds another nodes file than {them}",
        Link.AUTHENTICATION: f"authentication fails between {culprit.name} and {them}",
        Link.DOWN: f"IMEX does not answer between {culprit.name} and {them}",
    }[link]
    return Problem(fault.code, cause, fault.fix)


def _describe(node: NodeState) -> Json:
    return {
        "node": node.name,
        "pod": node.pod.name,
        "address": node.pod.address or None,
        "slot": node.slot,
        "phase": node.phase,
        "ready": node.ready,
        "version": node.pod.version or None,
        "restarts": node.restarts,
        "links": {str(slot): link for slot, link in sorted(node.links.items())},
    }
