"""Membership from pods and Leases: watches them, and carries out what `slots` plans."""

import functools
from collections.abc import Callable

from imexd.kube.api import Api, path_of
from imexd.kube.mirror import Mirror, with_labels
from imexd.peers.membership import Step
from imexd.peers.model import CLIQUE_LABEL, Candidate, Roster
from imexd.peers.own_pod import OwnPod
from imexd.peers.pods import objects, slots
from imexd.peers.pods.objects import Lease
from imexd.records import field
from imexd.runtime import Runtime
from imexd.settings import Settings


class PodMembership:
    def __init__(
        self,
        api: Api,
        settings: Settings,
        pod: OwnPod,
        runtime: Runtime,
        candidate: Candidate,
        changed: Callable[[], None],
    ) -> None:
        self._api, self._pod, self._runtime = api, pod, runtime
        domain = pod.enter(candidate.clique)
        self._labels = {settings.domain_label: domain, CLIQUE_LABEL: candidate.clique}
        prefix = objects.slot_name_prefix(domain, candidate.clique)
        self._me = slots.Claimant(
            pod.node,
            pod.uid,
            settings.pod_ip,
            settings.slots,
            settings.addressing,
            prefix,
            candidate,
        )
        self._known_leases: dict[int, Lease] = {}
        self._last_lease = ""

        selector = with_labels(self._labels)
        self._pods = Mirror(
            api,
            runtime,
            path_of("pods", pod.namespace),
            selector,
            objects.parse_pod,
            changed,
            pod.version,
        )
        self._leases = Mirror(
            api, runtime, path_of("leases", pod.namespace), selector, objects.parse_lease, changed
        )
        self.mirrors = (self._pods, self._leases)

    def step(self, held: Roster | None, *, serving: bool | None) -> Step:
        now, pods = self._runtime.wall(), self._pods.items()
        remembered = {slot: at._replace(version="") for slot, at in self._known_leases.items()}
        self._known_leases = remembered | {lease.slot: lease for lease in self._leases.items()}
        view, write = slots.plan(self._me, pods, self._known_leases, held, now)
        deadlines = [pod.deadline - now for pod in pods if pod.deadline and not pod.ended(now)]
        action: Callable[[], object] | None = None
        if not self._pod.gone and all(pod.uid != self._pod.uid for pod in pods):
            action = self._relabel
        elif isinstance(write, Lease):
            action = functools.partial(self._write_lease, write)
        elif write:
            action = functools.partial(self._write_claim, write.claim)
        return Step(view, action, min(deadlines, default=None))

    def pause_after_conflict(self, write_took: float) -> float:
        return self._runtime.random.uniform(0, write_took)  # each goes on to another Lease anyway

    def catch_up(self) -> None:
        if self._last_lease:
            self._leases.refresh(self._last_lease)

    def leave(self) -> None:
        """The claim stays: a restarted container wants it back, and no other clique counts it."""

    def _relabel(self) -> None:
        """Our pod has left the watch: it was deleted, or somebody took a label off."""
        self._pods.store(self._pod.patch(labels=self._labels))

    def _write_claim(self, claim: objects.Claim | None) -> None:
        annotations = {
            objects.SLOT_ANNOTATION: claim.annotation(self._me.candidate.clique) if claim else None
        }
        self._pods.store(self._pod.patch(annotations=annotations))

    def _write_lease(self, lease: Lease) -> None:
        name = self._last_lease = objects.slot_name(self._me.prefix, lease.slot)
        # The pod's owner owns it, so it outlives the pod and goes with the DaemonSet.
        owners = [
            {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")}
            for owner in field(self._pod.latest, "metadata.ownerReferences", [])
        ]
        metadata = {"name": name, "labels": self._labels, "ownerReferences": owners}
        method, target = ("PUT", name) if lease.version else ("POST", "")
        path = path_of("leases", self._pod.namespace, target)
        self._leases.store(self._api.request(method, path, objects.lease_body(lease, metadata)))
