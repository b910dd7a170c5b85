"""Membership through NVIDIA's ComputeDomainClique, side by side with its Go daemon."""

import contextlib
import functools
from collections.abc import Callable

from imexd import files
from imexd.kube.api import Api, ApiError, path_of
from imexd.kube.mirror import Mirror
from imexd.peers.driver import rows
from imexd.peers.driver.join_queue import JoinQueue
from imexd.peers.membership import Step
from imexd.peers.model import (
    CLIQUE_LABEL,
    NAMES,
    Candidate,
    Member,
    Roster,
    View,
    names_unsupported,
)
from imexd.peers.own_pod import OwnPod
from imexd.peers.pods.objects import annotation
from imexd.problem import ImexdError, Problem
from imexd.records import Json, field
from imexd.runtime import Runtime
from imexd.settings import Settings
from imexd.text import decode

FORM_ANNOTATION = "imexd/slot-names"
_RESOURCE = "computedomaincliques"
_LONGEST_PAUSE = 2
_ADDING_ROW = Problem("joining", "adding this node's row to the ComputeDomainClique")


class CliqueMembership:
    def __init__(
        self,
        api: Api,
        settings: Settings,
        pod: OwnPod,
        runtime: Runtime,
        candidate: Candidate,
        changed: Callable[[], None],
        earlier: Roster | None,
    ) -> None:
        """`earlier` is the last roster of an imexd on this node, in this pod or one before."""
        self._api, self._settings, self._pod, self._candidate = api, settings, pod, candidate
        self._runtime = runtime
        self._domain = pod.enter(candidate.clique)
        self._name = f"{self._domain}.{candidate.clique}"
        self._path = path_of(_RESOURCE, pod.namespace, self._name)
        self._earlier_index = earlier.me.slot if earlier else None
        left = self._form_left_behind()
        ours = rows.form_of(earlier.nodes[0], self._domain) if earlier else None
        self._form = left or rows.PLAIN
        # What we know better than the clique's annotation does, until we have written it there.
        self._news = settings.slot_names if settings.slot_names != "auto" else None
        if not self._news and left != ours:
            self._news = left
        self._superseded = False
        self._labels = {settings.domain_label: self._domain, CLIQUE_LABEL: candidate.clique}
        self._queue = JoinQueue(api, pod, runtime, self._labels)
        self._mirror = Mirror(
            api,
            runtime,
            path_of(_RESOURCE, pod.namespace),
            {"fieldSelector": f"metadata.name={self._name}"},
            lambda resource: resource,
            changed,
        )
        self.mirrors = (self._mirror,)

    def step(self, held: Roster | None, *, serving: bool | None) -> Step:
        if self._candidate.names_work is False:
            return Step(View(wait=names_unsupported("NVIDIA's driver addresses nodes by names")))
        clique, node, slots = self._clique(), self._pod.node, self._settings.slots
        seen = rows.read(field(clique, "daemons", []), self._candidate.clique, slots, node)
        running = held.me.slot if held else None
        index = rows.choose_index(seen, node, slots, running, self._earlier_index)
        kept = held if index == running else None
        if self._superseded:
            wait = Problem("pod-superseded", "this pod is being deleted", "wait for its successor")
            return Step(View(kept, wait))
        if index is None:
            return Step(View(wait=rows.no_free_index(seen, slots)))

        me = Member(index, node, self._settings.pod_ip)
        listed = seen.members.get(index)
        if serving is None and listed:
            serving = listed.serving
        status = "Ready" if serving and kept else "NotReady"
        if not listed or listed[:3] != me[:3] or not self._is_complete(clique):
            if not held and slots - len(seen.taken) > 1 and (step := self._queue.wait(seen)):
                return step._replace(view=View(wait=_ADDING_ROW))
            write = functools.partial(self._write_row, clique, index, status, again=bool(held))
            return Step(View(kept, _ADDING_ROW), write)
        if self._settings.slot_names != "auto":
            self._form = self._settings.slot_names
        elif rows.is_form(recorded := annotation(clique, FORM_ANNOTATION)):
            self._form = recorded
        nodes = rows.slot_names(self._form, self._domain, slots)
        # A dead node's row may linger with our address, and IMEX would take that line for its own.
        peers = tuple(
            each for _, each in sorted(seen.members.items()) if each.address != me.address
        )
        view = View(Roster(self._candidate.clique, NAMES, nodes, me, peers), warnings=seen.misfits)
        if listed.serving != (status == "Ready"):
            change = {"op": "add", "path": "/status", "value": status}
            return Step(view, functools.partial(self._patch_row, change))
        return Step(view)

    def pause_after_conflict(self, write_took: float) -> float:
        # All write to one object, so leave room for each of those who may still be trying.
        missing = self._settings.slots - len(field(self._clique(), "daemons", []))
        return self._runtime.random.uniform(
            0, min(_LONGEST_PAUSE, 2 * write_took * max(missing, 2))
        )

    def catch_up(self) -> None:
        self._mirror.refresh(self._name)

    def leave(self) -> None:
        for attempts_left in reversed(range(20)):
            try:
                return self._patch_row({"op": "remove", "path": ""})
            except ApiError as error:
                if error.status not in (404, 409) or not attempts_left:
                    raise
            self.catch_up()
        return None

    def _clique(self) -> Json:
        return next(iter(self._mirror.items()), {})

    def _form_left_behind(self) -> str | None:
        """The driver's folder for this domain outlives its pods, with their last nodes file."""
        with contextlib.suppress(ImexdError):
            if path := self._settings.nodes_file:
                text = decode(files.read_limited(path, files.MIB, "nodes file", ""))
                return rows.form_of(text.strip().partition("\n")[0], self._domain)
        return None

    def _is_owner(self, clique: Json) -> bool:
        owners = field(clique, "metadata.ownerReferences", [])
        return any(field(owner, "uid", "") == self._pod.uid for owner in owners)

    def _is_complete(self, clique: Json) -> bool:
        if self._news == annotation(clique, FORM_ANNOTATION):
            self._news = None
        return self._is_owner(clique) and not self._news

    def _write_row(self, clique: Json, index: int, status: str, *, again: bool) -> None:
        """Write the whole object against its version, changing only what is ours."""
        if again and self._pod_is_ending():
            self._superseded = True
            return
        daemons = list(field(clique, "daemons", []))
        if (position := self._position(clique)) is None:
            position = len(daemons)
            daemons.append({"nodeName": self._pod.node})
        daemons[position] = {
            **daemons[position],
            "ipAddress": self._settings.pod_ip,
            "cliqueID": self._candidate.clique,
            "index": index,
            "status": status,
        }
        metadata = {"name": self._name, **field(clique, "metadata", {})}
        metadata["labels"] = field(metadata, "labels", {}) | self._labels
        if not self._is_owner(clique):
            owners = field(metadata, "ownerReferences", [])
            metadata["ownerReferences"] = [*owners, self._pod.reference()]
        if self._news:
            metadata["annotations"] = field(metadata, "annotations", {}) | {
                FORM_ANNOTATION: self._news
            }
        kind = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomainClique"}
        body = {**kind, **clique, "metadata": metadata, "daemons": daemons}
        method, path = ("PUT", self._path) if clique else ("POST", self._path.rpartition("/")[0])
        self._mirror.store(self._api.request(method, path, body))
        self._news = None

    def _position(self, clique: Json) -> int | None:
        nodes = [field(row, "nodeName", "") for row in field(clique, "daemons", [])]
        return nodes.index(self._pod.node) if self._pod.node in nodes else None

    def _patch_row(self, change: Json) -> None:
        """Change our row alone, so that writes to other rows cannot conflict with it."""
        clique, address = self._clique(), self._settings.pod_ip
        position = self._position(clique)
        if position is None or clique["daemons"][position].get("ipAddress") != address:
            return
        row = f"/daemons/{position}"
        patch = [
            {"op": "test", "path": f"{row}/nodeName", "value": self._pod.node},
            {"op": "test", "path": f"{row}/ipAddress", "value": address},
            {**change, "path": row + change["path"]},
        ]
        try:
            self._mirror.store(self._api.request("PATCH", self._path, patch))
        except ApiError as error:
            error.status = 409 if error.status == 422 else error.status  # how a failed test shows
            raise

    def _pod_is_ending(self) -> bool:
        """If it is, the row was pruned or taken for a reason, and must not be fought over."""
        try:
            pod = self._api.request("GET", path_of("pods", self._pod.namespace, self._pod.name))
        except ApiError as error:
            if error.status != 404:
                raise
            return True
        replaced = field(pod, "metadata.uid", "") != self._pod.uid
        return replaced or bool(field(pod, "metadata.deletionTimestamp", ""))
