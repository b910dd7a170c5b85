"""The pod that this supervisor runs in. The peer source and the publisher share it."""

from collections.abc import Callable

from imexd.common.problem import ImexdError
from imexd.common.records import Json, field
from imexd.common.settings import Settings
from imexd.kube.api import Api, ApiError, path_of
from imexd.kube.mirror import version_of
from imexd.peers.model import CLIQUE_LABEL


class OwnPod:
    def __init__(self, api: Api, settings: Settings) -> None:
        self.namespace, self.name = settings.pod_namespace, settings.pod_name
        self.uid = settings.pod_uid
        self.latest: Json = {}  # the answer to the last patch
        self.gone = False  # a patch has found it deleted or replaced
        self.ending = False  # it is being deleted
        self.watched = False
        # Some of NVIDIA's Roles allow no patch, so under its driver only `enter` sets this.
        self.writable = settings.peers == "pods"
        self.listeners: list[Callable[[Json], None]] = []
        self._api, self._settings = api, settings

    @property
    def node(self) -> str:
        return field(self.latest, "spec.nodeName", "") or self._settings.node_name

    @property
    def version(self) -> int:
        return version_of(self.latest)

    def label(self, key: str) -> str:
        return field(self.latest, ("metadata", "labels", key), "")

    def saw(self, pod: Json) -> None:
        """Give it every pod that a watch brings: it picks out its own."""
        if field(pod, "metadata.uid", "") == self.uid:
            self.watched = True
            self._take(pod)

    def patch(self, **metadata: Json) -> Json:
        """With no arguments it stores nothing, and reads the pod without the right to `get`."""
        # With the UID, a patch cannot land on a successor of the same name.
        body = {"metadata": {**metadata, **({"uid": self.uid} if self.uid else {})}}
        try:
            pod = self._api.request("PATCH", path_of("pods", self.namespace, self.name), body)
        except ApiError as error:
            replaced = error.status in (409, 422) and "uid" in error.problem.cause.lower()
            self.gone |= bool(self.latest) and (error.status == 404 or replaced)
            raise
        self.latest, self.uid = pod, field(pod, "metadata.uid", "") or self.uid
        self._take(pod)
        return pod

    def _take(self, pod: Json) -> None:
        self.gone, self.ending = False, bool(field(pod, "metadata.deletionTimestamp", ""))
        for listener in self.listeners:
            listener(pod)

    def enter(self, clique: str) -> dict[str, str]:
        """Label the pod with its clique. Returns the labels of all members: domain, then clique."""
        key, given = self._settings.domain_label, self._settings.domain
        self.patch(labels={CLIQUE_LABEL: clique})
        self.writable = True
        if given and not self.label(key):
            self.patch(labels={key: given})  # peers select on it
        if not self.label(key):
            raise ImexdError(
                "no-domain",
                f"pod {self.name} has no label {key}",
                "add it to the pod template, or set COMPUTE_DOMAIN_UUID or IMEXD_DOMAIN_LABEL",
            )
        if given not in ("", self.label(key)):
            raise ImexdError(
                "no-domain",
                f"COMPUTE_DOMAIN_UUID is {given}, but the pod's label {key} is {self.label(key)}",
                "make them agree, or unset the variable",
            )
        return {key: self.label(key), CLIQUE_LABEL: clique}

    def reference(self) -> Json:
        return {"apiVersion": "v1", "kind": "Pod", "name": self.name, "uid": self.uid}
