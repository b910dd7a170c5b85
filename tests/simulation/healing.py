"""What must hold some time after the faults. Each function returns a complaint, or nothing."""

import json

from tests.simulation import truth

CLIQUE_LABEL = "resource.nvidia.com/computeDomain.cliqueID"


def _codes(status):
    return {each["code"] for each in (status["reason"], *status["warnings"])} if status else set()


def bug_met(rack):
    for pod in rack.pods():
        if "internal" in _codes(status := pod.holder.status()):
            return f"{pod} met a bug: {status}"
    return None


def fault_untold(rack):
    for pod in rack.pods():
        codes, resource = _codes(pod.holder.status()), rack.server.get("pods", pod.name)
        ending = not resource or "deletionTimestamp" in resource["metadata"]
        if pod.stuck and ending and not codes & {"pod-dropped", "pod-superseded", "api-not-found"}:
            return f"{pod} is being deleted, and says only {sorted(codes)}"
        differs = pod.imex and pod.imex.log_level not in (pod.node.log_level, "spoilt")
        if differs and "config-differs" not in codes:
            return f"{pod} runs with another config than it has, and does not say so"
    return None


def job_cannot_run(rack):
    for node in rack.nodes:
        if len(node.pods) != 1:
            return f"{node} has {len(node.pods)} pods"
        if not node.imex or not node.imex.serves:
            status = node.pods[0].holder.status()
            return f"{node} has no IMEX, and says {status and status['reason']}"
    if not truth.can_run(rack.nodes):
        files = [(imex.id, list(map(imex.resolve, imex.nodes))) for imex in rack.daemons()]
        return f"a link is missing; the lines and files are {files}"
    return None


def not_all_green(rack):
    return job_cannot_run(rack) or next(filter(None, map(_not_green, rack.pods())), None)


def _not_green(pod):
    rack, status = pod.rack, pod.holder.status()
    if not (pod.holder.probe("readiness") and pod.holder.ready_file_passes() and status["usable"]):
        return f"{pod} is not ready or not usable: {status and status['reason']}"
    said = sorted((peer["address"], peer["link"]) for peer in status["peers"])
    if said != sorted((each.address, "connected") for each in rack.pods() if each is not pod):
        return f"{pod} says that its peers are {said}"
    if status["clique"] != pod.node.clique:
        return f"{pod} says that its clique is {status['clique']}"
    if warnings := [each for each in status["warnings"] if each["code"] != "config-differs"]:
        return f"{pod} still warns: {warnings}"
    if pod.node.given is None and (stale := _stale_in_cluster(pod)):
        return f"{pod} has not put back its {stale}"
    return None


def _stale_in_cluster(pod):
    rack = pod.rack
    if not (resource := rack.server.get("pods", pod.name)):
        return "pod"
    if resource["metadata"]["labels"].get(CLIQUE_LABEL) != pod.node.clique:
        return "label"
    report = resource["metadata"].get("annotations", {}).get("imexd/status", "")
    if not report.startswith('{"v":1') or not json.loads(report)["ready"]:
        return "report"
    if rack.setup.label_node and not rack.is_labelled(pod.node):
        return "Node's label"
    if rack.under_driver:
        rows = [(row["ipAddress"], row["status"]) for _, _, some, _ in rack.rows() for row in some]
        return "" if (pod.address, "Ready") in rows else "row"
    owners = [lease["spec"]["holderIdentity"] for lease in rack.server.all("leases")]
    return "" if pod.node.name in owners else "Lease"
