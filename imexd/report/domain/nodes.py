"""What one pod tells of its node."""

from dataclasses import dataclass, field
from typing import NamedTuple

from imexd.common import records
from imexd.common.problem import Problem
from imexd.common.records import Json
from imexd.common.text import one_line
from imexd.nvidia.imex.links import Link
from imexd.peers.model import CLIQUE_LABEL
from imexd.peers.pods import objects
from imexd.status import published
from imexd.status.model import Phase

NO_REPORT = "no-report"
# The names of the containers in the chart's pod and in NVIDIA's.
_HOLDER, _SUPERVISORS = "imex", ("imexd", "compute-domain-daemon")


class Place(NamedTuple):
    namespace: str
    domain: str
    clique: str


class Finding(NamedTuple):
    nodes: list[str]
    problem: Problem


@dataclass
class NodeState:
    pod: objects.Pod
    place: Place
    phase: str
    ready: bool  # its own word, or its pod's
    usable: bool = False  # a job can run on it, for all that anybody says
    slot: int | None = None
    restarts: int | None = None
    owner: str = ""
    report: Json = field(default_factory=dict)  # empty if it is not to be believed
    history: Json = field(default_factory=dict)
    links: dict[int, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def name(self) -> str:
        return one_line(self.pod.node or self.pod.name)

    @property
    def reported_at(self) -> int:
        return records.field(self.report, "at", 0)

    def said(self, key: str) -> dict[str, str]:
        """A map of texts in its report."""
        pairs = records.field(self.report, key, {}).items()
        return {one_line(k, 60): one_line(v) for k, v in pairs if isinstance(v, str)}

    def take_report(self, report: Json) -> None:
        self.report = report
        self.phase = one_line(records.field(report, "phase", "unknown"), 40)
        self.ready = records.field(report, "ready", False)
        if (slot := records.field(report, "slot", -1)) >= 0:
            self.slot = slot
        known = set(map(str, Link))
        self.links = {n: link for n, link in published.links_of(report).items() if link in known}
        self.problems += [] if self.ready else [_problem(report.get("reason"))]
        self.problems += map(_problem, records.field(report, "warnings", []))
        # The first release does not say whether it is usable.
        sound = not any(each.code.startswith(("fabric-", "smi-")) for each in self.problems)
        self.usable = self.phase == Phase.READY and records.field(report, "usable", sound)

    def disbelieve(self, phase: str, problem: Problem) -> None:
        self.phase, self.ready, self.usable, self.links, self.report = phase, False, False, {}, {}
        self.problems.append(problem)


def _problem(record: object) -> Problem:
    code, cause, fix = (records.field(record, key, "") for key in ("code", "cause", "fix"))
    return Problem(one_line(code, 40), cause, fix)


def read_pod(resource: Json, domain_label: str) -> NodeState:
    pod, labels = objects.parse_pod(resource), records.field(resource, "metadata.labels", {})
    namespace = records.field(resource, "metadata.namespace", "")
    conditions = records.field(resource, "status.conditions", [])
    ready = next((each["status"] == "True" for each in conditions if each["type"] == "Ready"), None)
    place = Place(namespace, labels.get(domain_label, ""), labels.get(CLIQUE_LABEL, ""))
    # NVIDIA's daemon publishes nothing, but sets an empty label where there is no fabric.
    phase = Phase.NO_FABRIC.value if labels.get(CLIQUE_LABEL) == "" else NO_REPORT
    node = NodeState(pod, place, phase, bool(ready), bool(ready) and phase == NO_REPORT)
    owners = records.field(resource, "metadata.ownerReferences", [])
    node.owner = " ".join(records.field(each, "uid", "") for each in owners)

    supervisors, holder = _containers(resource)
    text = objects.annotation(resource, objects.STATUS_ANNOTATION)
    last = records.versioned(text, objects.FORMAT) or {}
    slot = pod.claim.slot if pod.claim else records.field(last, "slot", -1)
    node.slot = slot if slot >= 0 else None
    node.history = records.field(last, published.PASSENGER, {})
    node.restarts = records.field(last, "restarts", 0)
    if "imexd" not in last:  # whatever runs there forgets the IMEX that ended with its container
        ends = [records.field(each, "restartCount", 0) for each in holder or supervisors]
        node.restarts += max(ends, default=0)

    kubectl = f"kubectl -n {namespace}"
    logs = f"see `{kubectl} describe pod {pod.name}` and its log"
    if stopped := _why_not_running(resource, supervisors):
        if last.get("daemon") == "READY" and _has_run_since(holder, last):
            cause = f"its supervisor is down ({stopped}), but IMEX runs on, and jobs with it"
            fix = f"see `{kubectl} logs {pod.name} -c imexd -p`; deleting the pod would end IMEX"
            node.disbelieve("unsupervised", Problem("supervisor-down", cause, fix))
        else:
            cause = f"imexd is not running: {stopped}"
            node.disbelieve("not-running", Problem("pod-not-running", cause, logs))
    elif stopped := _why_not_running(resource, holder):
        cause = f"the container that holds IMEX is not running: {stopped}"
        node.disbelieve("not-running", Problem("pod-not-running", cause, logs))
    elif last and records.field(last, "at", 0) >= _started_at(supervisors):
        node.take_report(last)
        if node.ready and ready is False:
            cause = "its last report says ready, but its pod is not Ready"
            fix = f"check that the node is up; {logs}"
            node.disbelieve("outdated", Problem("pod-not-ready", cause, fix))
    elif not ready:
        cause = "its pod is not Ready and has no report"
        node.problems.append(Problem("pod-not-ready", cause, logs))
    if pod.defect and node.ready:
        node.problems.append(Problem("misfit", f"it is left out: {pod.defect}", "replace its pod"))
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


def _has_run_since(holder: list[Json], report: Json) -> bool:
    return 0 < _started_at(holder) <= records.field(report, "at", 0)


def _why_not_running(resource: Json, containers: list[Json]) -> str:
    if any(records.field(each, "state.running", {}) for each in containers):
        return ""  # a sidecar may be down, but that is not for us to judge
    for each in containers:
        paths = ["state.terminated", "lastState.terminated", "state.waiting"]
        if "Image" in records.field(each, "state.waiting.reason", ""):
            paths.reverse()  # an image that cannot be pulled says more than the exit before it
        for path in paths:
            if state := records.field(each, path, {}):
                return one_line(str(state.get("message") or state.get("reason") or path), 800)
    phase = records.field(resource, "status.phase", "")
    return f"its pod has {phase}" if phase in ("Failed", "Succeeded") else ""
