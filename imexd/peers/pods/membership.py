"""Watches the clique's pods and Leases, and makes the writes that slots.py plans."""

import functools
from collections.abc import Sequence
from typing import Any

from imexd.common.records import Json, field
from imexd.kube.api import path_of
from imexd.kube.mirror import Mirror, with_labels
from imexd.peers.membership import Context, Step
from imexd.peers.model import Candidate, Roster, View
from imexd.peers.pods import objects, slots
from imexd.peers.pods.lease_history import UNCHALLENGED, LeaseHistory
from imexd.peers.pods.objects import Claim, Lease, slot_name

_LOOK_AGAIN = 30


class PodMembership:
    def __init__(self, context: Context, candidate: Candidate) -> None:
        api, self._settings, pod, runtime, wake = context
        self._pod, self._runtime, self._candidate = pod, runtime, candidate
        self._labels = pod.enter(candidate.clique)
        self._prefix = objects.slot_name_prefix(*self._labels.values())
        self._history = LeaseHistory()
        self._has_served = True  # if it comes with a roster, as an adopted IMEX does
        self._relabel_at = 0.0
        selector = with_labels(self._labels)
        pods, leases = path_of("pods", pod.namespace), path_of("leases", pod.namespace)
        self._pods = Mirror(api, runtime, pods, selector, self._read_pod, wake, pod.version)
        self._leases = Mirror(api, runtime, leases, selector, self._read_lease, wake)
        self.mirrors: Sequence[Mirror[Any]] = self._pods, self._leases

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        now, pods, history = self._runtime.wall(), self._pods.items(), self._history
        self._has_served = bool(held) and (self._has_served or bool(serving))
        history.update(self._leases.items(), held.me.slot if held else None, self._runtime.now())
        live = [pod for pod in pods if pod.node and not pod.ended(now)]
        others = [pod for pod in live if pod.node != self._pod.node]
        here = [pod for pod in live if pod.node == self._pod.node]
        mine = next((pod for pod in here if pod.uid == self._pod.uid), None)
        # No watch tells when a deletion deadline passes. The wall clock may step meanwhile.
        timers = [min(pod.deadline - now, _LOOK_AGAIN) for pod in live if pod.deadline]
        rest = min([*timers, UNCHALLENGED] if history.may_change else timers, default=None)

        if not mine or mine.deadline is not None or any(p.recency > mine.recency for p in here):
            view = slots.while_leaving(
                others, history.leases, held, self._settings.slots, ended=not mine
            )
            is_watched = any(pod.uid == self._pod.uid for pod in pods)
            return Step(view, None, rest) if is_watched else self._while_unwatched(view, held)
        view, write = slots.Planner(
            self._settings,
            self._candidate,
            self._prefix,
            mine,
            others,
            history.leases,
            running,
            [pod.claim.slot for pod in here if pod.claim],
            self._has_served,
            now,
        ).plan(held)
        return Step(view, functools.partial(self._write, write, held) if write else None, rest)

    def leave(self) -> None:
        """The claim stays: a restarted container wants it back, and no other clique counts it."""

    def _read_pod(self, resource: Json) -> objects.Pod:
        self._pod.saw(resource)
        return objects.parse_pod(resource)

    def _read_lease(self, resource: Json) -> Lease:
        lease = objects.parse_lease(resource, self._labels)
        is_slot_lease = field(resource, "metadata.name", "") == slot_name(self._prefix, lease.slot)
        return lease if is_slot_lease else lease._replace(slot=-1)

    def _while_unwatched(self, dropped: View, held: Roster | None) -> Step:
        """Our pod was deleted, or has lost its labels. Writing them again shows which."""
        if not self._pod.gone:
            return Step(View(held), self._patch_pod)
        rest = self._relabel_at - self._runtime.now()
        return Step(dropped, look_again_in=rest) if rest > 0 else Step(dropped, self._patch_pod)

    def _patch_pod(self, **metadata: Json) -> None:
        # Always with the labels, or the answer could put a pod in the mirror that no watch follows.
        self._relabel_at = self._runtime.now() + _LOOK_AGAIN
        self._pods.store(self._pod.patch(labels=self._labels, **metadata))

    def _write(self, what: Lease | Claim | str, held: Roster | None) -> None:
        if not isinstance(what, Lease):
            text = what.annotation(self._candidate.clique) if isinstance(what, Claim) else None
            self._patch_pod(annotations={objects.SLOT_ANNOTATION: text})
            return
        # With the pod's ownerReferences, a Lease outlives the pod and goes with the DaemonSet.
        references = [
            {key: each[key] for key in ("apiVersion", "kind", "name", "uid")}
            for each in field(self._pod.latest, "metadata.ownerReferences", [])
        ]
        name = slot_name(self._prefix, what.slot)
        metadata = {"name": name, "labels": self._labels, "ownerReferences": references}
        self._leases.write(
            "PUT" if what.version else "POST", name, objects.lease_body(what, metadata)
        )
        if held and held.me.slot == what.slot:
            self._history.wrote(what, self._runtime.now())
