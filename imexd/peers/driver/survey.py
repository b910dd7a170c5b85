"""What the rows cannot tell and the pods can: who is being deleted, and who was here first.

Pods are listed when the rows raise a question, and this node's once a minute. A watch would cost
the server more.
"""

import functools
import json
import math
from collections.abc import Hashable, Iterator

from imexd.common.problem import Problem
from imexd.common.records import Json, compact, field, versioned
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.kube.api import Api, path_of
from imexd.kube.mirror import from_cache, version_of, with_labels
from imexd.peers.membership import Step
from imexd.peers.model import CLIQUE_LABEL, IPS, Rival, Roster, View
from imexd.peers.own_pod import OwnPod
from imexd.peers.pods.objects import FORMAT, SLOT_ANNOTATION, Claim, Pod, annotation, parse_pod

ROUTINE = 60
_SOONEST, _LATEST = 1, 15  # between lists while a dispute lasts


class PodSurvey:
    def __init__(
        self, api: Api, runtime: Runtime, settings: Settings, pod: OwnPod, labels: dict[str, str]
    ) -> None:
        self._api, self._runtime, self._settings = api, runtime, settings
        self._pod, self._labels, self._ticket = pod, labels, pod.version
        self._own: Json | None = pod.latest  # None: it is gone
        self._siblings: list[Json] = []  # this domain's other pods on this node
        self.digests: list[str] = []  # of the nodes files that the other members say they run
        self._members: list[Json] = []  # the clique's pods on other nodes
        self.ahead: list[str] = []  # the nodes that labelled their pods before this one, in order
        self._question: Hashable = None
        self._asked_at, self._listed_at = -math.inf, runtime.now()

    @property
    def has_listed(self) -> bool:
        return self._asked_at > -math.inf

    def is_answered(self, question: Hashable) -> bool:
        """Whether the pods were listed after the rows raised this. None is no question."""
        if question is None:
            self._question = None
        return question == self._question

    def upkeep(
        self, view: View, question: Hashable, contested: Roster | None, *, disputed: bool
    ) -> Step:
        """The step for when the row needs nothing: put our pod's metadata back, or list again."""
        if repairs := self._repairs(contested):
            return Step(view, functools.partial(self._repair, repairs))
        pause = min(max((self._listed_at - self._asked_at) / 2, _SOONEST), _LATEST)
        if (rest := self._listed_at + (pause if disputed else ROUTINE) - self._runtime.now()) > 0:
            return Step(view, look_again_in=rest)
        # A node that waits, or whose order of addresses may be wrong, needs what the others run.
        curious = not view.roster or view.roster.addressing == IPS
        whole_clique = bool(contested) or (curious and bool(self._labels[CLIQUE_LABEL]))
        return Step(view, functools.partial(self.read, question, whole_clique=whole_clique))

    def read(self, question: Hashable, *, whole_clique: bool) -> None:
        # Only a pod that may be patched has a clique label, a report or a claim.
        if not (whole_clique and self._settings.may_patch_pod and self._read_clique()):
            on_node = {"fieldSelector": f"spec.nodeName={self._pod.node}"}
            self._note_node(self._list(on_node | from_cache(0)))
        self._listed_at = self._runtime.now()
        if question != self._question or not self.has_listed:
            self._question, self._asked_at = question, self._listed_at

    def ending(self) -> Problem | None:
        if self._own is not None and not field(self._own, "metadata.deletionTimestamp", ""):
            return None
        state = "has been deleted" if self._own is None else "is being deleted"
        fix = "if it stays, check this node's kubelet and the pod's finalizers"
        return Problem("pod-superseded", f"this pod {state}, so its row is not kept up", fix)

    def overlap(self, row_address: str, *, joining: bool) -> Problem | None:
        """Why the row is another pod's. Only one pod of a node can run IMEX, so it stays there."""
        for resource in self._siblings:
            pod = parse_pod(resource)
            has_row = row_address not in ("", self._settings.pod_ip) and (
                # A new pod can write its row before the kubelet has published its address.
                pod.address == row_address or not (pod.address or joining)
            )
            if _is_live(pod) and (has_row or (joining and _is_ready(resource))):
                cause = f"pod {pod.name} also runs on this node, and has its place in the clique"
                return Problem("pod-overlap", cause, "delete the pod that runs no job's IMEX")
        return None

    def rival(self, node: str, held: Roster) -> Rival:
        """That node's claim to our slot. NVIDIA's daemon makes none, and so never answers."""
        for claimant, since, answered in self._claims_on(held.me.slot):
            if claimant == node:
                return Rival(node, since / 1000, _milliseconds(held.since) in answered)
        return Rival(node, math.inf, answered=False)

    def _claims_on(self, slot: int) -> Iterator[tuple[str, int, list[object]]]:
        """The node, its claim's time, and the times of the claims that it has seen."""
        for resource in self._members:
            if (pod := parse_pod(resource)).claim and pod.claim.slot == slot:
                record = versioned(annotation(resource, SLOT_ANNOTATION), FORMAT)
                yield pod.node, _milliseconds(pod.claim.since), field(record, "answers_ms", [])

    def _claim(self, held: Roster) -> str:
        claim = Claim(held.me.slot, self._settings.slots, held.addressing, held.since)
        seen = sorted(since for _, since, _ in self._claims_on(held.me.slot))
        return compact(json.loads(claim.annotation(held.clique)) | {"answers_ms": seen})

    def _repairs(self, contested: Roster | None) -> Json:
        """What our pod's metadata lacks. It carries a claim only while another has our slot."""
        if not self._own or not self._settings.may_patch_pod:
            return {}
        wanted = self._claim(contested) if contested else ""
        repairs: Json = {}
        if annotation(self._own, SLOT_ANNOTATION) != wanted:
            repairs["annotations"] = {SLOT_ANNOTATION: wanted or None}
        if not self._labels.items() <= field(self._own, "metadata.labels", {}).items():
            repairs["labels"] = self._labels
        return repairs

    def _repair(self, metadata: Json) -> None:
        self._own = self._pod.patch(**metadata)

    def _read_clique(self) -> bool:
        """False if our own pod is not among the clique's."""
        ticket, self._ticket = self._ticket, 0  # a restored server may never reach it
        pods = self._list(with_labels(self._labels) | from_cache(ticket))
        others = [pod for pod in pods if field(pod, "spec.nodeName", "") != self._pod.node]
        self._members = [pod for pod in others if _is_live(parse_pod(pod))]
        self.digests = list(filter(None, (parse_pod(pod).nodes_digest for pod in self._members)))
        earlier = sorted((pod for pod in others if version_of(pod) < ticket), key=version_of)
        self.ahead = [field(pod, "spec.nodeName", "") for pod in earlier]
        if not any(map(self._is_own, pods)):
            return False
        self._note_node([pod for pod in pods if field(pod, "spec.nodeName", "") == self._pod.node])
        return True

    def _note_node(self, pods: list[Json]) -> None:
        key = self._settings.domain_label
        self._own = next(filter(self._is_own, pods), None)
        if self._own:
            self._pod.saw(self._own)
        self._siblings = [
            pod
            for pod in pods
            if pod is not self._own
            and field(pod, ("metadata", "labels", key), "") == self._labels[key]
        ]

    def _is_own(self, pod: Json) -> bool:
        name, uid = field(pod, "metadata.name", ""), field(pod, "metadata.uid", "")
        return name == self._pod.name and self._pod.uid in ("", uid)

    def _list(self, query: dict[str, str]) -> list[Json]:
        answer = self._api.request("GET", path_of("pods", self._pod.namespace), query=query)
        return field(answer, "items", [])


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _is_live(pod: Pod) -> bool:
    return not pod.finished and pod.deadline is None


def _is_ready(pod: Json) -> bool:
    return any(
        (field(condition, "type", ""), field(condition, "status", "")) == ("Ready", "True")
        for condition in field(pod, "status.conditions", [])
    )
