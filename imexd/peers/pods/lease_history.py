"""Who has owned each slot's Lease, and whether that owner can be believed.

An edit or a restored backup can give a Lease to a node that is long gone. So a Lease is `proven`
only by what happens next. For our own slot: we took the Lease back, and its owner took it again.
For another slot: no member has taken it back for a while.
"""

from collections.abc import Iterable

from imexd.peers.pods.objects import Lease

UNCHALLENGED = 15  # seconds, ample for a running member to take its Lease back
_ANSWER_COUNTS_FOR = 120


class LeaseHistory:
    def __init__(self) -> None:
        self.leases: dict[int, Lease] = {}  # deleted ones too, so that they can be put back
        self.may_change = False  # whether time alone can prove an owner, or end a proof
        self._owned_since: dict[int, float] = {}
        self._taken, self._taken_at = Lease(-1, ""), 0.0  # as it was before we took it back

    def update(self, seen: Iterable[Lease], own_slot: int | None, now: float) -> None:
        known = {slot: lease._replace(version="") for slot, lease in self.leases.items()}
        self.may_change = False
        for lease in seen:
            before = known.get(lease.slot)
            if not before or before.owner != lease.owner:
                self._owned_since[lease.slot] = now
            elif lease.damaged:  # what it has lost is unknown, not changed
                lease = lease._replace(address=before.address, pod_uid=before.pod_uid)
            if lease.slot == own_slot:
                retaken = lease[:2] == self._taken[:2] and lease.version != self._taken.version
                proven = retaken and now < self._taken_at + _ANSWER_COUNTS_FOR
            else:
                proven = now >= self._owned_since[lease.slot] + UNCHALLENGED
            self.may_change |= proven if lease.slot == own_slot else not proven
            known[lease.slot] = lease._replace(proven=proven)
        self.leases = known

    def wrote(self, lease: Lease, now: float) -> None:
        """Call it for a write of our own slot's Lease."""
        if (before := self.leases.get(lease.slot)) and before.owner != lease.owner:
            self._taken, self._taken_at = before, now
