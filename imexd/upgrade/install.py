"""One install's DaemonSet and pods in the API server. Only a supervisor's image is ever changed."""

import copy
import time

from imexd.common.problem import ImexdError, SettingError
from imexd.common.records import Json, compact, field
from imexd.common.text import listed
from imexd.kube.api import Api, ApiError, path_of
from imexd.peers.model import CLIQUE_LABEL
from imexd.upgrade.pods import ANNOTATION, SUPERVISOR, Pod, image_in, judged

_REVISION = "controller-revision-hash"
_RETRY_AFTER = 1, 2, 4, 8, 15, 30


def _apps(resource: str, namespace: str) -> str:
    return f"/apis/apps/v1/{namespace and f'namespaces/{namespace}/'}{resource}"


def _apart_from_image(template: Json) -> list[Json]:
    template, image = copy.deepcopy(template), image_in(template)
    for container in template["spec"].get("initContainers", []) + template["spec"]["containers"]:
        if container["image"] == image:
            container["image"] = container["imagePullPolicy"] = ""
    return [template["metadata"], template["spec"]]


class Install:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        """Without a namespace or name, there must be just one to find."""
        try:
            everything = api.request("GET", _apps("daemonsets", namespace))
        except ApiError as error:
            if namespace or error.status != 403:
                raise
            everything = api.request("GET", _apps("daemonsets", api.default_namespace()))
        found = {
            "{namespace}/{name}".format(**each["metadata"]): each
            for each in everything["items"]
            if image_in(each["spec"]["template"]) and name in ("", each["metadata"]["name"])
        }
        if not found:
            cause = f"found no DaemonSet {name and name + ' '}with a container named {SUPERVISOR}"
            raise ImexdError("api-not-found", cause, "check --namespace and --context")
        if len(found) > 1:
            cause = f"there are several installs: {listed(sorted(found))}"
            raise SettingError(cause, "choose one with --namespace and --daemonset")
        ((self.name, daemon_set),) = found.items()
        self._api, self.namespace = api, daemon_set["metadata"]["namespace"]
        self.template = daemon_set["spec"]["template"]
        self.image = image_in(self.template)
        labels = field(daemon_set, "spec.selector.matchLabels", {})
        self._selector = [f"{key}={value}" for key, value in labels.items()]
        self._uid = daemon_set["metadata"]["uid"]

    def pods(self, cliques: set[str] | None = None) -> dict[str, Pod]:
        """Of at least those cliques, or of all."""
        only = [f"{CLIQUE_LABEL} in ({','.join(cliques)})"] if cliques and all(cliques) else []
        return judged(self._owned(path_of("pods", self.namespace), *only))

    def outdated(self, pods: list[Pod]) -> list[Pod]:
        """Those that were made from a template that differs from today's in more than the image."""
        current = {
            revision["metadata"]["labels"][_REVISION]
            for revision in self._owned(_apps("controllerrevisions", self.namespace))
            if _apart_from_image(revision["data"]["spec"]["template"])
            == _apart_from_image(self.template)
        }
        return [p for p in pods if p.resource["metadata"]["labels"].get(_REVISION) not in current]

    def set_image(self, pod: Pod, image: str, note: Json) -> str:
        """Returns the image that the pod then has, which an admission webhook may have changed."""
        index = [each["name"] for each in pod.resource["spec"]["containers"]].index(SUPERVISOR)
        key = f"/metadata/annotations/{ANNOTATION.replace('/', '~1')}"
        has_annotations = "annotations" in pod.resource["metadata"]
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": pod.resource["metadata"]["uid"]},
            {"op": "replace", "path": f"/spec/containers/{index}/image", "value": image},
            *(
                []
                if has_annotations
                else [{"op": "add", "path": "/metadata/annotations", "value": {}}]
            ),
            {"op": "add", "path": key, "value": compact(note)},
        ]
        patched = self._request("PATCH", path_of("pods", self.namespace, pod.name), patch)
        return image_in(patched)

    def forget(self, name: str) -> None:
        patch = {"metadata": {"annotations": {ANNOTATION: None}}}
        self._request("PATCH", path_of("pods", self.namespace, name), patch)

    def _owned(self, path: str, *more: str) -> list[Json]:
        query = {"labelSelector": ",".join([*self._selector, *more])}
        return [
            each
            for each in self._request("GET", path, query=query)["items"]
            if any(o["uid"] == self._uid for o in field(each, "metadata.ownerReferences", []))
        ]

    def _request(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        query: dict[str, str] | None = None,
    ) -> Json:
        """Rides out a minute without the API server. Every request here can safely be repeated."""
        for delay in _RETRY_AFTER:
            try:
                return self._api.request(method, path, body, query)
            except ApiError as error:
                if 0 < error.status < 500 and error.status != 429:
                    raise
                time.sleep(max(delay, error.retry_after))
        return self._api.request(method, path, body, query)
