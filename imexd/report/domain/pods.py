"""A node's state from its pod, whose report is checked against its containers and its peers."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from imexd.common import records
from imexd.common.problem import Problem
from imexd.common.records import Json
from imexd.common.text import counted, one_line
from imexd.nvidia.imex.links import Link
from imexd.peers.model import CLIQUE_LABEL
from imexd.peers.pods import objects
from imexd.status import digest, nodes, published
from imexd.status.model import Phase
from imexd.status.nodes import NO_READING, SILENT, NodeState

UNSUPERVISED = "unsupervised"
# The names of the containers in the chart's pod and in NVIDIA's.
_HOLDER, _SUPERVISORS = "imex", ("imexd", "compute-domain-daemon")
_NO_FAULT = None, Link.CONNECTED, Link.UNKNOWN
_NOT_YET_LINKED = Problem(
    "too-few-links",
    "IMEX is READY, but not yet linked to most of its peers",
    "if this lasts, run `imexd status` there",
)


class Place(NamedTuple):
    namespace: str = ""
    domain: str = ""
    clique: str = ""

    def as_json(self) -> Json:
        return {**self._asdict(), "clique": self.clique or None}


@dataclass
class PlacedNode(NodeState):
    """A node with the clique in which it is listed, and its pod. On bare metal that is empty."""

    place: Place = field(default_factory=Place)
    pod: objects.Pod = field(default_factory=lambda: objects.Pod("", "", "", "", 0))
    owner: str = ""  # the UID of the pod's DaemonSet
    node_selector: Json = field(default_factory=dict)
    report: Json = field(default_factory=dict)  # empty if it is not to be believed
    incidents_since: int = 0  # earlier ones did not fit into the annotation

    @property
    def reported_at(self) -> int:
        return records.field(self.report, "at", 0)


def read_pod(resource: Json, domain_label: str) -> PlacedNode:
    pod, labels = objects.parse_pod(resource), records.field(resource, "metadata.labels", {})
    namespace = records.field(resource, "metadata.namespace", "")
    place = Place(namespace, labels.get(domain_label, ""), labels.get(CLIQUE_LABEL, ""))
    text = objects.annotation(resource, objects.STATUS_ANNOTATION)
    report = records.versioned(text, objects.FORMAT) or {}
    state = _state(resource, pod, report)
    node = PlacedNode(**vars(state), place=place, pod=pod, report=report if state.imexd else {})
    node.clique = "" if node.phase == Phase.NO_FABRIC else place.clique or None
    node.domain = f"{namespace}/{place.domain}"
    node.address, node.version = pod.address, pod.version
    if node.slot is None:
        node.slot = pod.claim.slot if pod.claim else nodes.slot_of(report)
    owners = records.field(resource, "metadata.ownerReferences", [])
    node.owner = " ".join(records.field(each, "uid", "") for each in owners)
    node.node_selector = records.field(resource, "spec.nodeSelector", {})
    history = records.field(report, published.HISTORY, {})
    node.incidents = digest.unpack(history)
    node.incidents_since = records.field(history, "whole_since", 0)
    node.restarts = records.field(report, "restarts", 0)
    if "imexd" not in report:  # neither 0.1 nor NVIDIA's daemon counts its container's restarts
        supervisors, holder = _containers(resource)
        ends = [records.field(each, "restartCount", 0) for each in holder or supervisors]
        node.restarts += max(ends, default=0)
    if pod.defect and node.ready:
        cause = f"it is left out: {pod.defect}"
        node.problems.append(Problem("misfit", cause, "replace its pod", blocks=True))
    return node


def _state(resource: Json, pod: objects.Pod, report: Json) -> NodeState:
    name, (supervisors, holder) = pod.node or pod.name, _containers(resource)
    conditions = records.field(resource, "status.conditions", [])
    ready = next((each["status"] == "True" for each in conditions if each["type"] == "Ready"), None)
    kubectl = f"kubectl -n {records.field(resource, 'metadata.namespace', '')}"
    logs = f"see `{kubectl} describe pod {pod.name}` and its log"
    reported_at = records.field(report, "at", 0)

    def down(phase: str, code: str, cause: str, fix: str = logs) -> NodeState:
        return NodeState(name, phase, problems=[Problem(code, cause, fix, blocks=True)])

    if stopped := _why_not_running(resource, supervisors):
        if pod.serving and 0 < _started_at(holder) <= reported_at:
            fix = f"see `{kubectl} logs {pod.name} -c imexd -p`; deleting the pod would end IMEX"
            return down(UNSUPERVISED, "supervisor-down", f"its supervisor is down ({stopped})", fix)
        return down("not-running", "pod-not-running", f"imexd is not running: {stopped}")
    if stopped := _why_not_running(resource, holder):
        cause = f"the container that holds IMEX is not running: {stopped}"
        return down("not-running", "pod-not-running", cause)
    if report and reported_at >= _started_at(supervisors):
        if report.get("ready") is True and ready is False:
            cause = "its last report says ready, but its pod is not Ready"
            return down("outdated", "pod-not-ready", cause, f"check that the node is up; {logs}")
        return _believe(name, report)
    # NVIDIA's daemon publishes nothing, but sets an empty label where there is no fabric.
    no_fabric = records.field(resource, "metadata.labels", {}).get(CLIQUE_LABEL) == ""
    phase = Phase.NO_FABRIC.value if no_fabric else nodes.NO_REPORT
    if not ready:
        return down(phase, "pod-not-ready", "its pod is not Ready and has no report")
    why = "" if no_fabric else "the pod is Ready, but has no report of imexd's"
    return NodeState(name, phase, ready=True, imex_up=True, unchecked=why)


def _believe(name: str, report: Json) -> NodeState:
    """A node that calls itself unusable is so, even if the rest of its report does not say why."""
    node = nodes.from_annotation(name, report)
    explained = any(each.blocks for each in node.problems) or {*node.links.values()} - {*_NO_FAULT}
    if node.phase == Phase.READY and report.get("usable") is False and not explained:
        why = next((p for p in node.problems if p.code == NO_READING.code), _NOT_YET_LINKED)
        node.problems = [replace(why, blocks=True), *(p for p in node.problems if p is not why)]
    return node


def _containers(resource: Json) -> tuple[list[Json], list[Json]]:
    """The supervisor's, or all if none has its name; and the holder's, if it has its own."""
    plain = records.field(resource, "status.containerStatuses", [])
    if not (named := [each for each in plain if each.get("name") in _SUPERVISORS]):
        return plain, []
    both = plain + records.field(resource, "status.initContainerStatuses", [])
    return named, [each for each in both if each.get("name") == _HOLDER]


def _started_at(containers: list[Json]) -> float:
    starts = [records.field(each, "state.running.startedAt", "") for each in containers]
    return min((objects.timestamp(start) or 0 for start in starts), default=0)


def _why_not_running(resource: Json, containers: list[Json]) -> str:
    if any(records.field(each, "state.running", {}) for each in containers):
        return ""  # one that is down beside it is somebody else's sidecar
    for each in containers:
        paths = ["state.terminated", "lastState.terminated", "state.waiting"]
        if "Image" in records.field(each, "state.waiting.reason", ""):
            paths.reverse()  # an image that cannot be pulled says more than the exit before it
        for path in paths:
            if state := records.field(each, path, {}):
                return one_line(str(state.get("message") or state.get("reason") or path), 800)
    phase = records.field(resource, "status.phase", "")
    return f"its pod has {phase}" if phase in ("Failed", "Succeeded") else ""


def cross_checked(members: list[PlacedNode]) -> list[PlacedNode]:
    """Copies of a clique's members, corrected where their peers' reports show more than theirs."""
    members = [replace(n, links=dict(n.links), problems=list(n.problems)) for n in members]
    _mark_silent(members)
    by_slot = {node.slot: node for node in members}
    for node in members:
        if node.phase == UNSUPERVISED and node.pod.name:
            _ask_peers_about_imex(node, members)
        for slot, link in list(node.links.items()):
            peer = by_slot.get(slot)
            # The peer's IMEX has come back since this report, so only its own word is current.
            if link is Link.DOWN and peer and peer.imex_up and peer.pod.serving:
                fine = peer.link_to(node) in _NO_FAULT
                node.links[slot] = Link.UNKNOWN if fine else Link.UNREACHABLE
    return members


def _mark_silent(members: list[PlacedNode]) -> None:
    """Reports are written only on a change, so a dead node's says ready for ever.

    It is taken for dead if most peers have lost it since, and it does not know of that.
    """
    by_slot = {node.slot: node for node in members if node.ready and node.report}
    lost_by: dict[int, int] = defaultdict(int)
    for node in members:
        for slot, link in node.links.items():
            peer = by_slot.get(slot) if link in (Link.UNREACHABLE, Link.DOWN) else None
            if peer and peer.link_to(node) in _NO_FAULT and peer.reported_at < node.reported_at:
                lost_by[slot] += 1
    witnesses = sum(bool(node.links) and node.slot not in lost_by for node in members)
    for slot, peers in lost_by.items():
        if 2 * peers > witnesses:
            node = by_slot[slot]
            at = time.localtime(min(max(node.reported_at, 0), 2**37))
            cause = (
                f"it is silent: {counted(peers, 'peer')} lost the link to it, and its own "
                f"report is older than that, from {time.strftime('%Y-%m-%d %H:%M:%S %Z', at)}"
            )
            fix = "check that the node has power and network; its pod's status may be out of date"
            node.phase, node.imex_up, node.links = SILENT, False, {}
            node.problems.append(Problem("node-silent", cause, fix, blocks=True))


def _ask_peers_about_imex(node: PlacedNode, members: list[PlacedNode]) -> None:
    """The holder's container runs on when IMEX ends, so only peers with a supervisor can tell."""
    said = [peer.links[node.slot] for peer in members if node.slot in peer.links]
    if not said:
        imex = "and no peer can tell whether IMEX still runs"
    elif 2 * said.count(Link.CONNECTED) < len(said):
        imex = "and its peers have lost their links to its IMEX"
    else:
        imex = "but IMEX runs on: its peers are linked to it"
    node.problems[0] = replace(node.problems[0], cause=f"{node.problems[0].cause}, {imex}")
