"""What the rows cannot tell and pods can: who is being deleted, and who had a slot first.

This node's pods are watched. The rest of the clique's are listed only when they are needed, since
a watch by label costs the server work for every pod of the namespace.
"""

import functools
import math
from collections.abc import Callable

from imexd.common.problem import Problem
from imexd.common.records import Json, field, versioned
from imexd.kube.api import path_of
from imexd.kube.mirror import Mirror, from_cache, version_of, with_labels
from imexd.peers.membership import Context
from imexd.peers.model import CLIQUE_LABEL, Rival, Roster
from imexd.peers.pods.objects import FORMAT, SLOT_ANNOTATION, Claim, Pod, annotation, parse_pod


class PeerPods:
    def __init__(self, context: Context, clique: str) -> None:
        self._api, settings, pod, self._runtime, wake = context
        self._settings, self._pod = settings, pod
        self.labels = {settings.domain_label: settings.domain, CLIQUE_LABEL: clique}
        if settings.may_patch_pod:
            self.labels = pod.enter(clique)
        self._ticket, self._path = pod.version, path_of("pods", pod.namespace)
        on_node = {"fieldSelector": f"spec.nodeName={pod.node}"}
        self.mirror = Mirror(
            self._api, self._runtime, self._path, on_node, self._read, wake, pod.version
        )
        # Only a pod that may be patched has a clique label, a report or a claim to list.
        self.listed_at = -math.inf if settings.may_patch_pod else math.inf
        self.digests: list[str] = []  # of the nodes files that the other members say they run
        self.ahead: list[str] = []  # the nodes that labelled their pods before this one, in order
        self._claims: dict[str, tuple[Claim, list[object]]] = {}  # with the claims each has seen

    def list_clique(self) -> None:
        ticket, self._ticket = self._ticket, 0  # a restored server may never reach that version
        query = with_labels(self.labels) | from_cache(ticket)
        pods = field(self._api.request("GET", self._path, query=query), "items", [])
        self.digests, self.ahead, self._claims = [], [], {}
        for resource in sorted(pods, key=version_of):
            if (pod := parse_pod(resource)).node == self._pod.node or not _is_live(pod):
                continue
            if version_of(resource) < ticket:
                self.ahead.append(pod.node)
            if pod.nodes_digest:
                self.digests.append(pod.nodes_digest)
            if pod.claim:
                record = versioned(annotation(resource, SLOT_ANNOTATION), FORMAT)
                self._claims[pod.node] = pod.claim, field(record, "answers_ms", [])
        self.listed_at = self._runtime.now()

    def why_row_is_not_ours(self, row_address: str, *, joining: bool) -> Problem | None:
        """This pod is being deleted, or another pod of this node has the row and runs IMEX."""
        if not (own := self._own()) or field(own, "metadata.deletionTimestamp", ""):
            state = "is being deleted" if own else "has been deleted"
            fix = "if it stays, check this node's kubelet and the pod's finalizers"
            return Problem("pod-superseded", f"this pod {state}, so its row is not kept up", fix)
        key = self._settings.domain_label
        for resource in self.mirror.items():
            pod, labels = parse_pod(resource), field(resource, "metadata.labels", {})
            if pod.name == self._pod.name or labels.get(key) != self.labels[key]:
                continue
            has_row = row_address not in ("", self._settings.pod_ip) and (
                # A new pod can write its row before the kubelet has published its address.
                pod.address == row_address or not (pod.address or joining)
            )
            if _is_live(pod) and (has_row or (joining and pod.ready)):
                cause = f"pod {pod.name} also runs on this node, and has its place in the clique"
                return Problem("pod-overlap", cause, "delete the pod that runs no job's IMEX")
        return None

    def rival(self, node: str, held: Roster) -> Rival:
        """That node's claim to our slot. NVIDIA's daemon makes none, and so never answers."""
        claim, seen = self._claims.get(node, (None, []))
        if claim and claim.slot == held.me.slot:
            return Rival(node, claim.since, answered=round(held.since * 1000) in seen)
        return Rival(node, math.inf, answered=False)

    def repair(self, contested: Roster | None) -> Callable[[], None] | None:
        """The write that our pod needs, if any. It has a claim only while its slot is contested."""
        if not (own := self._own()) or not self._settings.may_patch_pod:
            return None
        claim = self._claim(contested) if contested else ""
        is_labelled = self.labels.items() <= field(own, "metadata.labels", {}).items()
        is_right = is_labelled and annotation(own, SLOT_ANNOTATION) == claim
        return None if is_right else functools.partial(self._patch, claim)

    def _claim(self, held: Roster) -> str:
        claim = Claim(held.me.slot, self._settings.slots, held.addressing, held.since)
        seen = (other.since for other, _ in self._claims.values() if other.slot == claim.slot)
        return claim.annotation(held.clique, answers_ms=sorted(round(at * 1000) for at in seen))

    def _patch(self, claim: str) -> None:
        annotations = {SLOT_ANNOTATION: claim or None}
        self.mirror.store(self._pod.patch(labels=self.labels, annotations=annotations))

    def _read(self, pod: Json) -> Json:
        self._pod.saw(pod)
        return pod

    def _own(self) -> Json | None:
        for pod in self.mirror.items():
            name, uid = field(pod, "metadata.name", ""), field(pod, "metadata.uid", "")
            if name == self._pod.name and self._pod.uid in ("", uid):  # v25.8 gives no POD_UID
                return pod
        return None


def _is_live(pod: Pod) -> bool:
    return not pod.finished and pod.deadline is None
