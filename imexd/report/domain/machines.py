"""What Kubernetes' Nodes add to the pods: which are out of service, and which should have a pod."""

from collections.abc import Iterable
from typing import NamedTuple

from imexd.common.records import Json, field
from imexd.report.domain.pods import Place, PlacedNode

MAINTENANCE_LABEL, _CLIQUE_LABEL = "imexd/maintenance", "nvidia.com/gpu.clique"


class Machine(NamedTuple):
    cordoned: bool = False
    maintenance: bool = False
    belongs_in: Place | None = None  # where it should have a pod; the clique is "" if unknown


def read(
    nodes: Iterable[Json], pods: list[PlacedNode], daemon_sets: list[Json], domain_label: str
) -> dict[str, Machine]:
    """By name. Empty if most pods are on no listed Node, since the list then proves nothing."""
    templates = {}
    for each in daemon_sets:
        if domain := field(each, "spec.template.metadata.labels", {}).get(domain_label):
            place = Place(field(each, "metadata.namespace", ""), domain)
            templates[place] = field(each, "spec.template.spec", {})
    for pod in pods:
        # For a user who may not read the DaemonSet. Its pods keep its selector, not its affinity.
        selector = pod.node_selector or (pod.pod.claim and {_CLIQUE_LABEL: pod.place.clique})
        if selector and (whole := pod.place._replace(clique="")) not in templates:
            spec = {"nodeSelector": selector, "tolerations": [{"operator": "Exists"}]}
            templates[whole if pod.node_selector else pod.place] = spec
    found = {}
    for node in nodes:
        labels = field(node, "metadata.labels", {})
        home = next((place for place, spec in templates.items() if _runs_on(spec, node)), None)
        found[field(node, "metadata.name", "")] = Machine(
            field(node, "spec.unschedulable", False),
            MAINTENANCE_LABEL in labels,
            home and home._replace(clique=labels.get(_CLIQUE_LABEL, "")),
        )
    return found if 2 * sum(pod.name in found for pod in pods) > len(pods) else {}


def _runs_on(spec: Json, node: Json) -> bool:
    """Whether the DaemonSet controller would put a pod with this spec on the Node."""
    labels = field(node, "metadata.labels", {})
    if not field(spec, "nodeSelector", {}).items() <= labels.items():
        return False
    required = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution"
    fields = {"metadata.name": field(node, "metadata.name", "")}
    return any(
        all(_matches(each, labels) for each in field(term, "matchExpressions", []))
        and all(_matches(each, fields) for each in field(term, "matchFields", []))
        for term in field(spec, f"{required}.nodeSelectorTerms", [{}])
    ) and all(_tolerates(spec, taint) for taint in field(node, "spec.taints", []))


def _matches(requirement: Json, labels: Json) -> bool:
    value, values = labels.get(requirement["key"]), field(requirement, "values", [])
    by_operator = {"In": value in values, "NotIn": value not in values}
    by_operator |= {"Exists": value is not None, "DoesNotExist": value is None}
    return by_operator.get(requirement["operator"], False)  # Gt and Lt: rather name no node


def _tolerates(spec: Json, taint: Json) -> bool:
    # The controller adds tolerations for Kubernetes' own taints.
    if taint["effect"] == "PreferNoSchedule" or taint["key"].startswith("node.kubernetes.io/"):
        return True
    return any(
        all(each.get(key) in (None, "", taint[key]) for key in ("key", "effect"))
        and (each.get("operator") == "Exists" or each.get("value") == taint.get("value"))
        for each in field(spec, "tolerations", [])
    )
