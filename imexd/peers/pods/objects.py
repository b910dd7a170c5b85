"""Reads pods and Leases, which anybody may have edited, and writes imexd's annotations."""

import hashlib
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from imexd.common.records import Json, compact, field, versioned
from imexd.common.settings import MAX_SLOTS
from imexd.common.text import one_line
from imexd.kube.mirror import version_of
from imexd.peers.model import CLIQUE_LABEL, IPS, NAMES, clean_address

FORMAT = 1
SLOT_ANNOTATION = "imexd/slot"
STATUS_ANNOTATION = "imexd/status"
LEASE_ANNOTATION = "imexd/lease"
_REFUSALS = ("no-free-slot", "terms-differ", "names-unsupported")


class Layout(NamedTuple):
    """What all members must share, or their nodes files would differ."""

    slots: int
    addressing: str

    def __str__(self) -> str:
        return f"{self.slots} slots addressed by {self.addressing}"


class Claim(NamedTuple):
    slot: int
    slots: int
    addressing: str
    since: float

    @property
    def layout(self) -> Layout:
        return Layout(self.slots, self.addressing)

    def annotation(self, clique: str, **more: object) -> str:
        fields = {"clique": clique, "slot": self.slot, **self.layout._asdict()}
        return compact({"v": FORMAT, **fields, "since_ms": round(self.since * 1000), **more})


class Pod(NamedTuple):
    name: str
    uid: str
    node: str
    address: str
    created: float
    claim: Claim | None = None
    deadline: float | None = None  # set once it is being deleted
    finished: bool = False
    ready: bool | None = None  # its Ready condition, if it has one
    defect: str = ""  # why it cannot be a member
    serving: bool | None = None
    version: str = ""
    nodes_digest: str = ""
    refuses: bool = False  # it says itself that it cannot be a member
    ticket: int = (
        0  # its resourceVersion while it has no claim, which orders those that seek a slot
    )

    def ended(self, now: float) -> bool:
        return self.finished or (self.deadline is not None and self.deadline <= now)

    @property
    def serving_but_unready(self) -> bool:
        """As when its node has died: its last report stays, and Kubernetes marks it unready."""
        return bool(self.serving) and self.ready is False

    @property
    def recency(self) -> tuple[float, bool, str]:
        # Creation times are whole seconds, so a quick replacement can tie.
        return self.created, self.deadline is None, self.uid

    @property
    def seniority(self) -> tuple[float, str]:
        """Least is oldest. A claim cannot be older than its pod, whose time the server has set."""
        since = self.claim.since if self.claim else 0
        return since if since >= self.created else self.created + 1, self.node


class Lease(NamedTuple):
    slot: int
    owner: str  # a node
    address: str = ""
    pod_uid: str = ""
    acquired: float = 0
    version: str = ""  # empty for one that was deleted and is only remembered
    damaged: bool = False  # its annotation is unreadable, or its labels hide it from the watch
    proven: bool = False  # retaken from us; for a peer's slot, unchallenged for a while


def timestamp(text: str) -> float | None:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return None


def annotation(resource: Json, key: str) -> str:
    return field(resource, ("metadata", "annotations", key), "")


def parse_claim(text: str) -> Claim | None:
    record = versioned(text, FORMAT)
    slot, slots = field(record, "slot", -1), field(record, "slots", 0)
    addressing, since = field(record, "addressing", ""), field(record, "since_ms", -1)
    if 0 <= slot < slots <= MAX_SLOTS and addressing in (NAMES, IPS) and 0 <= since < 2**53:
        return Claim(slot, slots, addressing, since / 1000)
    return None


def parse_pod(pod: Json) -> Pod:
    given_address, given_claim = field(pod, "status.podIP", ""), annotation(pod, SLOT_ANNOTATION)
    clique = field(pod, ("metadata", "labels", CLIQUE_LABEL), "")
    if field(versioned(given_claim, FORMAT), "clique", clique) != clique:
        given_claim = ""  # made in the clique that the pod has just left
    address, claim = clean_address(given_address), parse_claim(given_claim)
    report = versioned(annotation(pod, STATUS_ANNOTATION), FORMAT)
    refuses = not claim and field(report, "reason.code", "") in _REFUSALS
    defect = ""
    if given_claim and not claim:
        defect = f"its {SLOT_ANNOTATION} annotation is unreadable: {one_line(given_claim, 60)!r}"
    elif given_address and not address:
        defect = f"its address {one_line(given_address, 60)!r} is unusable"
    elif refuses:
        defect = f"it says: {one_line(field(report, 'reason.cause', ''), 200)}"
    serving = field(report, "daemon", "") == "READY" if report else None
    conditions = field(pod, "status.conditions", [])
    ready = next((each for each in conditions if field(each, "type", "") == "Ready"), None)
    return Pod(
        one_line(field(pod, "metadata.name", "")),
        one_line(field(pod, "metadata.uid", "")),
        one_line(field(pod, "spec.nodeName", "")),
        address,
        timestamp(field(pod, "metadata.creationTimestamp", "")) or 0,
        claim,
        timestamp(field(pod, "metadata.deletionTimestamp", "")),
        field(pod, "status.phase", "") in ("Failed", "Succeeded"),
        field(ready, "status", "") == "True" if ready else None,
        defect,
        serving,
        one_line(field(report, "version", ""), 40),
        one_line(field(report, "nodes_digest", ""), 16),
        refuses,
        0 if claim else version_of(pod),
    )


def parse_lease(lease: Json, labels: Mapping[str, str] | None = None) -> Lease:
    """`labels` are those that it should have."""
    name, slot = field(lease, "metadata.name", "").rpartition("-")[::2]
    record = versioned(annotation(lease, LEASE_ANNOTATION), FORMAT)
    labelled = field(lease, "metadata.labels", {}).items() >= (labels or {}).items()
    address = clean_address(field(record, "address", ""))
    return Lease(
        int(slot) if name.startswith("imexd-") and slot.isdecimal() else -1,
        one_line(field(lease, "spec.holderIdentity", "")),
        address,
        one_line(field(record, "pod_uid", "")),
        timestamp(field(lease, "spec.acquireTime", "")) or 0,
        field(lease, "metadata.resourceVersion", ""),
        not labelled or not record or bool(field(record, "address", "") and not address),
    )


def lease_body(lease: Lease, metadata: Json) -> Json:
    record = {"v": FORMAT, "address": lease.address, "pod_uid": lease.pod_uid}
    metadata = {**metadata, "annotations": {LEASE_ANNOTATION: compact(record)}}
    if lease.version:
        metadata["resourceVersion"] = lease.version
    acquired = time.strftime("%Y-%m-%dT%H:%M:%S.000000Z", time.gmtime(lease.acquired))
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": metadata,
        "spec": {"holderIdentity": lease.owner, "acquireTime": acquired},
    }


def slot_name_prefix(domain: str, clique: str) -> str:
    """Differs between cliques, so that a reused address cannot lead into the wrong one."""
    return "imexd-" + hashlib.sha256(f"{domain}/{clique}".encode()).hexdigest()[:12]


def slot_name(prefix: str, slot: int) -> str:
    return f"{prefix}-{slot:04d}"
