"""What an upgrade knows of each pod, which pods go together, and how it judges them. No I/O."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from imexd.common.records import Json, field, versioned
from imexd.common.settings import Settings
from imexd.common.text import one_line
from imexd.report import domain
from imexd.status.nodes import NO_REPORT, SILENT

SUPERVISOR, HOLDER = "imexd", "imex"  # the chart's containers
# Holds a pod's earlier image and health while its wave runs, so that another run can finish it.
# It is not under imexd/, because the pod's own account may write those and so pick an image.
ANNOTATION, FORMAT = "upgrade.imexd/before", 1
_CANNOT_PULL = "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"
_GROUP_WITHOUT_CLIQUE = 18


def _named(containers: list[Json], name: str) -> Json:
    return next((each for each in containers if each["name"] == name), {})


def image_in(pod: Json) -> str:
    """The supervisor's, in a pod or a pod template."""
    return field(_named(pod["spec"]["containers"], SUPERVISOR), "image", "")


def has_holder(pod: Json) -> bool:
    """Without one, as in imexd 0.1, IMEX is in the supervisor's container and ends with it."""
    holder = _named(pod["spec"].get("initContainers", []) + pod["spec"]["containers"], HOLDER)
    return bool(image_in(pod)) and "hold" in holder.get("command", []) + holder.get("args", [])


@dataclass
class Pod:
    resource: Json
    clique: str
    rack: str  # the name that people know the clique by
    verdict: Json  # its node in `imexd domain --json`
    blockers: dict[str, str]  # the problems that keep jobs off its node: code to cause

    @property
    def name(self) -> str:
        return field(self.resource, "metadata.name", "")

    @property
    def image(self) -> str:
        return image_in(self.resource)

    def container(self, name: str) -> Json:
        kinds = "status.containerStatuses", "status.initContainerStatuses"
        return _named([each for kind in kinds for each in field(self.resource, kind, [])], name)

    @property
    def is_running(self) -> bool:
        """False if it is starting or ending, or its node has stopped reporting."""
        conditions = field(self.resource, "status.conditions", [])
        ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
        # For a lost node, the control plane clears the pod's condition and leaves the rest.
        statuses = field(self.resource, "status.containerStatuses", [])
        lost = self.verdict["phase"] == SILENT or (not ready and all(c["ready"] for c in statuses))
        ending = "deletionTimestamp" in self.resource["metadata"]
        return "running" in field(self.container(HOLDER), "state", {}) and not lost and not ending

    @property
    def unfinished(self) -> Json | None:
        """What an interrupted run noted, unless somebody has changed the image since."""
        noted = versioned(field(self.resource, ("metadata", "annotations", ANNOTATION), ""), FORMAT)
        return noted if field(noted, "to", "") == self.image else None

    def note(self, image: str) -> Json:
        """What to remember before it gets that image."""
        if (earlier := self.unfinished) and self.image == image:
            return earlier
        before = earlier or {
            "v": FORMAT,
            "from": self.image,
            "ready": self.verdict["ready"],
            "usable": self.verdict["usable"],
            "reports": self.verdict["phase"] != NO_REPORT,
            "blockers": sorted(self.blockers),
            "imex": self._imex,
        }
        supervisor = self.container(SUPERVISOR)
        return before | {
            "to": image,
            "restarts": field(supervisor, "restartCount", 0),
            "was_running": "running" in field(supervisor, "state", {}),
        }

    @property
    def _imex(self) -> list[object]:
        """Changes when IMEX is restarted, by the kubelet or by a supervisor."""
        return [field(self.container(HOLDER), "restartCount", 0), self.verdict["restarts"]]

    def failure(self, before: Json, *, may_retry_pull: bool) -> str:
        """A fault that no waiting will mend, or ""."""
        supervisor = self.container(SUPERVISOR)
        if before["ready"] and before["imex"] != self._imex:
            return "IMEX was restarted"
        if not before["was_running"]:
            return ""  # the container's status may still be about the image before
        if field(supervisor, "restartCount", 0) > before["restarts"] + 1:
            said = field(supervisor, "lastState.terminated.message", "") or "see its log"
            return f"the new supervisor exited: {one_line(said)}"
        waiting = field(supervisor, "state.waiting", {})
        if waiting.get("reason") in _CANNOT_PULL and not may_retry_pull:
            return f"the image cannot be pulled: {one_line(waiting.get('message', ''))}"
        return ""

    def shortfall(self, before: Json) -> str:
        """In what way it is less healthy than before, or ""."""
        verdict, causes = self.verdict, list(self.blockers.values())
        if new := [
            cause for code, cause in self.blockers.items() if code not in before["blockers"]
        ]:
            return new[0]
        if "running" not in field(self.container(SUPERVISOR), "state", {}):
            return "its supervisor does not run"
        if before["reports"] and not verdict["imexd"]:
            return "its supervisor has not reported"
        for quality in ("ready", "usable"):
            if before[quality] and not verdict[quality]:
                return next(iter(causes), f"it is no longer {quality}")
        return ""

    def has_new_supervisor(self, before: Json) -> bool:
        return bool(field(self.container(SUPERVISOR), "restartCount", 0) > before["restarts"])


def judged(resources: list[Json]) -> dict[str, Pod]:
    """By name, the newest pod of each node, with the verdict of `imexd domain` on it."""
    survey = domain.survey([domain.read_pod(each, Settings.domain_label) for each in resources])
    blockers: dict[str, dict[str, str]] = defaultdict(dict)
    for problem in survey["problems"]:
        for node in problem["nodes"] if problem["blocks"] else ():
            blockers[node][problem["code"]] = problem["cause"]
    by_name = {each["metadata"]["name"]: each for each in resources}
    return {
        node["pod"]: Pod(
            by_name[node["pod"]], rack["clique"] or "", rack["name"], node, blockers[node["node"]]
        )
        for rack in survey["cliques"]
        for node in rack["nodes"]
    }


def waves(pods: list[Pod]) -> Iterator[list[Pod]]:
    """What an interrupted run left; then one pod, the rest of its rack, and 2, 4, 8... racks."""
    if unfinished := [pod for pod in pods if pod.unfinished]:
        yield unfinished
    racks: dict[tuple[str, int], list[Pod]] = defaultdict(list)
    # A healthy pod goes first, since it has the most to lose to a bad image.
    waiting = sorted(pods, key=lambda pod: (not pod.verdict["usable"], pod.clique, pod.name))
    for index, pod in enumerate(pod for pod in waiting if not pod.unfinished):
        racks[pod.clique, 0 if pod.clique else index // _GROUP_WITHOUT_CLIQUE].append(pod)
    if not racks:
        return
    (first, *its_rack), *others = racks.values()
    yield from filter(None, [[first], its_rack])
    size = 2
    while others:
        yield [pod for rack in others[:size] for pod in rack]
        others, size = others[size:], 2 * size
