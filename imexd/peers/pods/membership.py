"""Membership from pods and Leases: watches them, and carries out what `slots` plans."""

import functools
from collections.abc import Callable

from imexd.common.records import Json, field
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.kube.api import Api, path_of
from imexd.kube.mirror import Mirror, with_labels
from imexd.peers.membership import Step
from imexd.peers.model import CLIQUE_LABEL, Candidate, Roster, View
from imexd.peers.own_pod import OwnPod
from imexd.peers.pods import objects, slots
from imexd.peers.pods.ledger import UNCHALLENGED, Ledger
from imexd.peers.pods.objects import Lease

_LOOK_AGAIN = 30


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
        self._ledger = Ledger()
        self._last_lease = ""
        self._established = True  # if it comes with a roster, as an adopted IMEX does
        self._relabelled_at = 0.0

        selector = with_labels(self._labels)
        pods, leases = path_of("pods", pod.namespace), path_of("leases", pod.namespace)
        self._pods = Mirror(api, runtime, pods, selector, self._read_pod, changed, pod.version)
        self._leases = Mirror(api, runtime, leases, selector, self._read_lease, changed)
        self.mirrors = (self._pods, self._leases)

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        now, pods = self._runtime.wall(), self._pods.items()
        self._established = bool(held) and (self._established or bool(serving))
        self._ledger.update(
            self._leases.items(), held.me.slot if held else None, self._runtime.now()
        )
        view, write = slots.plan(
            self._me, pods, self._ledger.leases, held, running, now, established=self._established
        )
        if all(pod.uid != self._pod.uid for pod in pods):
            return self._while_unlisted(view, held)
        action: Callable[[], object] | None = None
        if isinstance(write, Lease):
            action = functools.partial(self._write_lease, write)
        elif write:
            action = functools.partial(self._write_claim, write.claim)
        deadlines = [pod.deadline - now for pod in pods if pod.deadline and not pod.ended(now)]
        if self._ledger.awaits_proof():
            deadlines.append(UNCHALLENGED)
        # The wall clock may step meanwhile.
        return Step(view, action, min(*deadlines, _LOOK_AGAIN) if deadlines else None)

    def _read_pod(self, resource: Json) -> objects.Pod:
        self._pod.saw(resource)
        return objects.parse_pod(resource)

    def _read_lease(self, resource: Json) -> Lease:
        lease = objects.parse_lease(resource, self._labels)
        ours = field(resource, "metadata.name", "") == objects.slot_name(
            self._me.prefix, lease.slot
        )
        return lease if ours else lease._replace(slot=-1)

    def _while_unlisted(self, dropped: View, held: Roster | None) -> Step:
        """Our pod has left the watch. Writing its labels shows whether it still exists."""
        if not self._pod.gone:
            return Step(View(held), self._relabel)
        rest = self._relabelled_at + _LOOK_AGAIN - self._runtime.now()
        return Step(dropped, look_again_in=rest) if rest > 0 else Step(dropped, self._relabel)

    def pause_after_conflict(self, write_took: float) -> float:
        return self._runtime.random.uniform(0, write_took)  # each goes on to another Lease anyway

    def catch_up(self) -> None:
        if self._last_lease:
            self._leases.refresh(self._last_lease)

    def leave(self) -> None:
        """The claim stays: a restarted container wants it back, and no other clique counts it."""

    def _relabel(self) -> None:
        self._relabelled_at = self._runtime.now()
        self._pods.store(self._pod.patch(labels=self._labels))

    def _write_claim(self, claim: objects.Claim | None) -> None:
        annotations = {
            objects.SLOT_ANNOTATION: claim.annotation(self._me.candidate.clique) if claim else None
        }
        # With the labels, or the answer could keep a pod in the mirror that has left the watch.
        self._pods.store(self._pod.patch(labels=self._labels, annotations=annotations))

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
        self._ledger.wrote(lease, self._runtime.now())
