"""Checks of the API server, and of each permission that `run` uses."""

from collections.abc import Iterator

from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.common.problem import ImexdError
from imexd.common.records import field
from imexd.common.settings import Settings, require_pod_identity
from imexd.kube.api import Api, path_of

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_NVIDIA = "resource.nvidia.com"
# For each source of peers: (API group, resource) -> the verbs that this or an earlier imexd uses.
PERMISSIONS = {
    "pods": {
        ("", "pods"): ("list", "watch", "patch"),
        ("coordination.k8s.io", "leases"): ("get", "list", "watch", "create", "update"),
        ("", "events"): ("create",),
    },
    "clique": {
        ("", "pods"): ("list", "watch", "patch"),
        (_NVIDIA, "computedomaincliques"): ("get", "list", "watch", "create", "update", "patch"),
    },
    "domain": {
        ("", "pods"): ("list", "watch", "patch"),
        (_NVIDIA, "computedomains"): ("get", "list", "watch", "patch"),
        (_NVIDIA, "computedomains/status"): ("update", "patch"),
    },
}


def examine(settings: Settings) -> Iterator[Check]:
    api = Api()
    try:
        require_pod_identity(settings)
        server = field(api.request("GET", "/version"), "gitVersion", "")
        yield Check("API server", PASS, f"Kubernetes {server}")
        checks = [_permission(api, *each) for each in _needs(settings)]
        yield from checks
        if all(check.result != FAIL for check in checks):
            if settings.may_patch_pod:
                yield _own_pod(api, settings)
            if settings.rows_in_domain:
                yield _own_domain(api, settings)
    except ImexdError as error:
        yield of_problem("API server", FAIL, error.problem)


def _needs(settings: Settings) -> Iterator[tuple[str, str, str, str]]:
    """Each permission that `run` needs, as namespace, API group, resource and verb."""
    rules = PERMISSIONS["domain" if settings.rows_in_domain else settings.peers]
    for (group, resource), verbs in rules.items():
        in_domain = resource.startswith("computedomains")
        namespace = settings.domain_namespace if in_domain else settings.pod_namespace
        for verb in verbs:
            if settings.may_patch_pod or (verb, resource) != ("patch", "pods"):
                yield namespace, group, resource, verb
    if settings.label_node:
        yield from (("", "", "nodes", verb) for verb in ("list", "watch", "patch"))


def _permission(api: Api, namespace: str, group: str, resource: str, verb: str) -> Check:
    attributes = {"namespace": namespace, "group": group, "verb": verb}
    attributes["resource"], _, attributes["subresource"] = resource.partition("/")
    review = api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
    name, where = f"RBAC {verb} {resource}", namespace or "the cluster"
    if field(review, "status.allowed", False):
        return Check(name, PASS, f"allowed in {where}")
    fix = f"add the verb {verb} on {resource} to the Role of this pod's service account"
    if resource == "events":
        return Check(name, WARN, "not allowed, so imexd posts no Events", fix)
    return Check(name, FAIL, f"not allowed in {where}", fix)


def _own_pod(api: Api, settings: Settings) -> Check:
    # A dry run goes through admission as a real patch would, and stores nothing.
    path = path_of("pods", settings.pod_namespace, settings.pod_name)
    pod = api.request("PATCH", path, {"metadata": {}}, {"dryRun": "All"})
    domain = field(pod, ("metadata", "labels", settings.domain_label), "") or settings.domain
    if not domain or settings.domain not in ("", domain):
        fix = "put it in the pod template, with the value of COMPUTE_DOMAIN_UUID if that is set"
        return Check("own pod", FAIL, f"its label {settings.domain_label} is missing or wrong", fix)
    if settings.peers == "clique" and not settings.rows_in_domain:
        api.request(
            "GET", path_of("computedomaincliques", settings.pod_namespace), query={"limit": "1"}
        )
    return Check("own pod", PASS, f"{settings.pod_name} is in domain {domain}")


def _own_domain(api: Api, settings: Settings) -> Check:
    namespace, name = settings.domain_namespace, settings.domain_name
    domain = api.request("GET", path_of("computedomains", namespace, name))
    if field(domain, "metadata.uid", "") != settings.domain:
        detail = f"{namespace}/{name} is not the one that this pod was made for"
        return Check("ComputeDomain", FAIL, detail, "delete this pod and its DaemonSet")
    return Check("ComputeDomain", PASS, f"the rows are in the status of {namespace}/{name}")
