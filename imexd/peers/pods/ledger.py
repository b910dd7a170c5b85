"""What this node has seen of its clique's Leases, which is more than they now say."""

from collections.abc import Iterable

from imexd.peers.pods.objects import Lease

UNCHALLENGED = 15  # ample for a running member to take its Lease back
_ANSWER_WITHIN = 120


class Ledger:
    """A restore or an edit can give a Lease to a node that is long gone.

    So its holder is proven only by taking it back from us, or by keeping it from a peer.
    """

    def __init__(self) -> None:
        self.leases: dict[int, Lease] = {}
        self._held_since: dict[int, float] = {}
        self._own_slot: int | None = None
        self._ousted, self._ousted_at = Lease(-1, ""), 0.0

    def update(self, seen: Iterable[Lease], own_slot: int | None, now: float) -> None:
        self._own_slot = own_slot
        known = {slot: lease._replace(version="") for slot, lease in self.leases.items()}
        for lease in seen:
            before = known.get(lease.slot)
            if not before or before.holder != lease.holder:
                self._held_since[lease.slot] = now
            elif lease.damaged:  # what it has lost is unknown, not changed
                lease = lease._replace(address=before.address, pod_uid=before.pod_uid)
            if lease.slot == own_slot:
                answered = (
                    lease.holder == self._ousted.holder and lease.version != self._ousted.version
                )
                proven = answered and now < self._ousted_at + _ANSWER_WITHIN
            else:
                proven = now >= self._held_since[lease.slot] + UNCHALLENGED
            known[lease.slot] = lease._replace(proven=proven)
        self.leases = known

    def awaits_proof(self) -> bool:
        """Whether time alone will prove a holder, or end a proof."""
        return any(at.proven == (slot == self._own_slot) for slot, at in self.leases.items())

    def wrote(self, lease: Lease, now: float) -> None:
        before = self.leases.get(lease.slot)
        if before and before.holder != lease.holder and lease.slot == self._own_slot:
            self._ousted, self._ousted_at = before, now
