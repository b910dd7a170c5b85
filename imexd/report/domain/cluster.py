"""Read a cluster. Only its pods must be readable: Leases, Nodes and the rest add detail."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.kube.api import Api, ApiError, path_of
from imexd.report.domain import absences, machines
from imexd.report.domain.machines import Machine
from imexd.report.domain.pods import Place, PlacedNode, read_pod

_PAGE = 1000
_UID_LENGTH = 36


class Cluster(NamedTuple):
    """The arguments of `survey`."""

    nodes: list[PlacedNode]
    leases: list[absences.KeptSlot] | None = None
    domain_names: Mapping[str, str] = {}  # of NVIDIA's ComputeDomains, by UID
    machines: Mapping[str, Machine] = {}
    complaints: Mapping[Place, Problem] = {}


def items(api: Api, resource: str, namespace: str, **query: str) -> Iterator[Json]:
    query["limit"] = str(_PAGE)
    while True:
        page = api.request("GET", path_of(resource, namespace), query=query)
        yield from field(page, "items", [])
        if not (more := field(page, "metadata.continue", "")):
            return
        query["continue"] = more


def _visible(api: Api, resource: str, namespace: str, **query: str) -> list[Json]:
    """With no namespace: those of all namespaces, or if that is forbidden, of the user's own."""
    try:
        return list(items(api, resource, namespace, **query))
    except ApiError as error:
        if namespace or error.status != 403:
            raise
    return list(items(api, resource, api.default_namespace(), **query))


def read_pods(api: Api, namespace: str, label: str) -> list[PlacedNode]:
    return [read_pod(pod, label) for pod in _visible(api, "pods", namespace, labelSelector=label)]


def read(api: Api, namespace: str, label: str) -> Cluster:
    nodes = read_pods(api, namespace, label)
    found, daemon_sets = Cluster(nodes), []
    with contextlib.suppress(ApiError):
        leases = [
            absences.read_lease(lease, label)
            for each in {node.place.namespace for node in nodes}
            for lease in items(api, "leases", each, labelSelector=label)
        ]
        found = found._replace(leases=leases)
    with contextlib.suppress(ApiError):
        if any(len(node.place.domain) == _UID_LENGTH for node in nodes):
            known = [field(each, "metadata", {}) for each in items(api, "computedomains", "")]
            found = found._replace(domain_names={each["uid"]: each["name"] for each in known})
    with contextlib.suppress(ApiError):
        daemon_sets = _visible(api, "daemonsets", namespace)
    with contextlib.suppress(ApiError):
        listed = items(api, "nodes", "")
        found = found._replace(machines=machines.read(listed, nodes, daemon_sets, label))
    complaints = (_complaint(api, each, label, any_pod=bool(nodes)) for each in daemon_sets)
    return found._replace(complaints=dict(filter(None, complaints)))


def _complaint(api: Api, owner: Json, label: str, *, any_pod: bool) -> tuple[Place, Problem] | None:
    """Why a DaemonSet of imexd's lacks pods. Helm reports success even if they are all refused."""
    namespace, name = field(owner, "metadata.namespace", ""), field(owner, "metadata.name", "")
    labels = field(owner, "spec.template.metadata.labels", {})
    containers = [each["name"] for each in field(owner, "spec.template.spec.containers", [])]
    wanted, made = (field(owner, f"status.{n}NumberScheduled", 0) for n in ("desired", "current"))
    if (label not in labels and "imexd" not in containers) or (
        wanted <= made and (made or any_pod)
    ):
        return None
    events: list[Json] = []
    with contextlib.suppress(ApiError):
        about = f"involvedObject.uid={field(owner, 'metadata.uid', '')},reason=FailedCreate"
        events += items(api, "events", namespace, fieldSelector=about)
    fix = f"see `kubectl -n {namespace} describe daemonset {name}`"
    if events:
        latest = max(events, key=lambda event: field(event, "lastTimestamp", ""))
        cause = f"cannot create its pods: {field(latest, 'message', '')}"
        fix = (
            f"for Pod Security, `kubectl label namespace {namespace} --overwrite "
            "pod-security.kubernetes.io/enforce=privileged`; for a quota on the priority class, "
            "as on GKE, add a ResourceQuota for it or set another priorityClassName"
        )
    elif wanted:
        cause = f"has {made} of its {wanted} pods"
    else:
        cause, fix = "has no node to run on", f"{fix}, and compare its nodeSelector with the Nodes"
    problem = Problem("pods-missing", f"the DaemonSet {namespace}/{name} {cause}", fix)
    return Place(namespace, labels.get(label, "")), problem
