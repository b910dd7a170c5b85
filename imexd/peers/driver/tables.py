"""The two objects in which NVIDIA's daemons keep their rows, and how each is written."""

from abc import ABC, abstractmethod

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.kube.api import ApiError, path_of
from imexd.kube.mirror import Mirror, named
from imexd.peers.driver.names import FORM_ANNOTATION
from imexd.peers.membership import Context


class Table(ABC):
    kind: str
    key: str  # the field that names a row's node
    _list: tuple[str, ...]  # where the rows are
    _subresource = ""

    def __init__(self, context: Context, namespace: str, name: str) -> None:
        self.name, path = name, path_of(f"{self.kind.lower()}s", namespace)
        self.mirror = Mirror(context.api, context.runtime, path, named(name), dict, context.wake)

    def resource(self) -> Json:
        return next(iter(self.mirror.items()), {})

    def rows(self, resource: Json) -> list[Json]:
        return field(resource, self._list, [])

    def row_of(self, resource: Json, node: str) -> Json:
        return next((row for row in self.rows(resource) if field(row, self.key, "") == node), {})

    def rows_in(self, resource: Json, clique: str) -> list[Json]:
        """The rows that share the clique's indices."""
        return self.rows(resource)

    def absence(self, resource: Json) -> Problem | None:
        """Why no row can be written."""
        return None

    def has_our_metadata(self, resource: Json) -> bool:
        """Whether the labels and the ownerReference that a member adds are there."""
        return True

    @abstractmethod
    def write(self, resource: Json, rows: list[Json], form: str | None) -> None:
        """Replace the rows against the object's version, and record `form` if there is one."""

    def set_status(self, node: str, address: str, status: str) -> None:
        self._patch_row(node, address, {"op": "add", "path": "/status", "value": status})

    def remove(self, node: str, address: str) -> None:
        self._patch_row(node, address, {"op": "remove", "path": ""})

    def _patch_row(self, node: str, address: str, change: Json, *more: Json) -> None:
        """Change our row alone, so that writes to other rows cannot conflict with it."""
        resource = self.resource()
        if field(own := self.row_of(resource, node), "ipAddress", "") != address:
            return
        row = "/".join(["", *self._list, str(self.rows(resource).index(own))])
        patch = [
            {"op": "test", "path": f"{row}/{self.key}", "value": node},
            {"op": "test", "path": f"{row}/ipAddress", "value": address},
            {**change, "path": row + change["path"]},
            *more,
        ]
        self.mirror.write("PATCH", self.name, patch, self._subresource)


class CliqueTable(Table):
    """From v25.12: an object for each clique, which its members make and own."""

    kind, key, _list = "ComputeDomainClique", "nodeName", ("daemons",)

    def __init__(self, context: Context, labels: dict[str, str]) -> None:
        """`labels` has the domain, then the clique."""
        self._pod, self._labels = context.pod, labels
        super().__init__(context, context.pod.namespace, ".".join(labels.values()))

    def has_our_metadata(self, resource: Json) -> bool:
        labelled = self._labels.items() <= field(resource, "metadata.labels", {}).items()
        return labelled and self._is_owner(resource)

    def write(self, resource: Json, rows: list[Json], form: str | None) -> None:
        metadata = {"name": self.name, **field(resource, "metadata", {})}
        metadata["labels"] = field(metadata, "labels", {}) | self._labels
        if not self._is_owner(resource):
            owners = field(metadata, "ownerReferences", [])
            metadata["ownerReferences"] = [*owners, self._pod.reference()]
        if form:
            metadata["annotations"] = field(metadata, "annotations", {}) | {FORM_ANNOTATION: form}
        kind = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": self.kind}
        body = {**kind, **resource, "metadata": metadata, "daemons": rows}
        self.mirror.write("PUT" if resource else "POST", self.name, body)

    def _is_owner(self, resource: Json) -> bool:
        owners = field(resource, "metadata.ownerReferences", [])
        return any(field(owner, "uid", "") == self._pod.uid for owner in owners)


class DomainTable(Table):
    """In v25.8, or with the feature gate ComputeDomainCliques off: one list for all of a domain."""

    kind, key, _list, _subresource = "ComputeDomain", "name", ("status", "nodes"), "/status"

    def __init__(self, context: Context) -> None:
        self._settings = settings = context.settings
        super().__init__(context, settings.domain_namespace, settings.domain_name)

    def resource(self) -> Json:
        resource = super().resource()  # a later domain may have our domain's name
        return resource if field(resource, "metadata.uid", "") == self._settings.domain else {}

    def rows_in(self, resource: Json, clique: str) -> list[Json]:
        return [row for row in self.rows(resource) if field(row, "cliqueID", "") == clique]

    def absence(self, resource: Json) -> Problem | None:
        if resource:
            return None
        name, uid = f"{self._settings.domain_namespace}/{self.name}", self._settings.domain
        cause = f"there is no ComputeDomain {name} with the UID {uid}"
        return Problem("no-domain", cause, "if it was deleted, delete this pod and its DaemonSet")

    def write(self, resource: Json, rows: list[Json], form: str | None) -> None:
        if form:
            resource = self._record_form(resource, form)
        status = {"status": "NotReady", **field(resource, "status", {}), "nodes": rows}
        self.mirror.write("PUT", self.name, {**resource, "status": status}, self._subresource)

    def remove(self, node: str, address: str) -> None:
        resource, more = self.resource(), []
        too_few = len(self.rows(resource)) <= field(resource, "spec.numNodes", 0)
        if too_few and not self._settings.may_patch_pod:  # after v25.8 the controller does this
            more.append({"op": "add", "path": "/status/status", "value": "NotReady"})
        self._patch_row(node, address, {"op": "remove", "path": ""}, *more)

    def _record_form(self, resource: Json, form: str) -> Json:
        version = field(resource, "metadata.resourceVersion", "")
        metadata = {"resourceVersion": version, "annotations": {FORM_ANNOTATION: form}}
        try:
            return self.mirror.write("PATCH", self.name, {"metadata": metadata})
        except ApiError as error:
            if error.status not in (400, 403, 422):  # a policy may guard the user's object
                raise
        return resource
