"""Checks of the API server, and of each permission that `run` uses."""

from collections.abc import Iterator

from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.kube.api import Api, path_of
from imexd.problem import ImexdError
from imexd.records import field
from imexd.settings import Settings, require_pod_identity

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# Peer source -> (API group, resource) -> verbs.
PERMISSIONS = {
    "pods": {
        ("", "pods"): ("list", "watch", "patch"),
        ("coordination.k8s.io", "leases"): ("get", "list", "watch", "create", "update"),
        ("", "events"): ("create",),
    },
    "clique": {
        ("", "pods"): ("get", "list", "patch"),
        ("resource.nvidia.com", "computedomaincliques"): (
            "get",
            "list",
            "watch",
            "create",
            "update",
            "patch",
        ),
    },
}


def examine(settings: Settings) -> Iterator[Check]:
    api = Api()
    try:
        require_pod_identity(settings)
        server = field(api.request("GET", "/version"), "gitVersion", "")
        yield Check("API server", PASS, f"Kubernetes {server}")
        allowed = True
        for (group, resource), verbs in PERMISSIONS[settings.peers].items():
            for verb in verbs:
                check = _permission(api, settings.pod_namespace, group, resource, verb)
                allowed &= check.result != FAIL
                yield check
        if allowed:
            yield _own_pod(api, settings)
    except ImexdError as error:
        yield of_problem("API server", FAIL, error.problem)


def _permission(api: Api, namespace: str, group: str, resource: str, verb: str) -> Check:
    attributes = {"namespace": namespace, "group": group, "resource": resource, "verb": verb}
    review = api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
    name = f"RBAC {verb} {resource}"
    if field(review, "status.allowed", False):
        return Check(name, PASS, f"allowed in {namespace}")
    fix = f"add the verb {verb} on {resource} to the Role of this pod's service account"
    if resource == "events":
        return Check(name, WARN, "not allowed, so imexd posts no Events", fix)
    return Check(name, FAIL, f"not allowed in {namespace}", fix)


def _own_pod(api: Api, settings: Settings) -> Check:
    # A dry run goes through admission as a real patch would, and stores nothing.
    path = path_of("pods", settings.pod_namespace, settings.pod_name)
    pod = api.request("PATCH", path, {"metadata": {}}, {"dryRun": "All"})
    domain = field(pod, ("metadata", "labels", settings.domain_label), "") or settings.domain
    if not domain or settings.domain not in ("", domain):
        fix = "put it in the pod template, with the value of COMPUTE_DOMAIN_UUID if that is set"
        return Check("own pod", FAIL, f"its label {settings.domain_label} is missing or wrong", fix)
    if settings.peers == "clique":
        api.request(
            "GET", path_of("computedomaincliques", settings.pod_namespace), query={"limit": "1"}
        )
    return Check("own pod", PASS, f"{settings.pod_name} is in domain {domain}")
