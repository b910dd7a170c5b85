"""Which of the claims on a clique's pods stand.

Anybody with the right to patch can write an annotation, so a claim alone never unseats a member.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.peers.model import Member, Rival, Roster, is_loopback
from imexd.peers.pods.objects import Claim, Lease, Pod


class Terms(NamedTuple):
    slots: int
    addressing: str

    def __str__(self) -> str:
        return f"{self.slots} slots addressed by {self.addressing}"


def terms_of(claim: Claim) -> Terms:
    return Terms(claim.slots, claim.addressing)


def seniority(pod: Pod, claim: Claim) -> tuple[float, str]:
    """Least is oldest. A claim cannot be older than its pod, whose time the server has set."""
    return claim.since if claim.since >= pod.created else pod.created + 1, pod.node


def majority_terms(live: list[Pod], leases: Mapping[int, Lease]) -> Terms | None:
    return Census(live, leases).terms


class Census:
    """`held` is who this node has counted on so far, and `terms` those that it cannot give up."""

    def __init__(
        self,
        live: list[Pod],
        leases: Mapping[int, Lease],
        held: Roster | None = None,
        terms: Terms | None = None,
    ) -> None:
        self.live, self._leases = live, leases
        self._seated = {member.node: member for member in held.members} if held else {}
        self._own_slot = held.me.slot if held else None
        self._occupied = {self._seat_of(pod.node) for pod in live}
        by_age = sorted(live, key=lambda pod: pod.recency)
        # A node's older pod speaks for it until the newer one has made its claim.
        speaking = {pod.node: (pod, at) for pod in by_age if (at := self._claim_of(pod, terms))}
        claims = sorted(speaking.values(), key=lambda each: seniority(*each))
        # The terms that most members share; on a tie, those of the oldest claim.
        voters = [each for each in claims if self._has_lease(*each)] or claims
        votes = Counter(terms_of(claim) for _, claim in voters)
        self.terms = terms or (votes.most_common(1)[0][0] if votes else None)
        self.misfits = {
            pod.node: pod.defect
            for pod in by_age
            if pod.defect and not (pod.address and speaking.get(pod.node, [None])[0] is pod)
        }
        rivals: dict[int, list[tuple[Pod, Claim]]] = {}
        for pod, claim in claims:
            if terms_of(claim) == self.terms:
                rivals.setdefault(claim.slot, []).append((pod, claim))
            else:
                self.misfits[pod.node] = (
                    f"it has {terms_of(claim)}, and the clique has {self.terms}"
                )
        self.rival: Rival | None = None
        self.holders = {slot: self._settle(slot, each) for slot, each in rivals.items()}
        self.slot_of = {pod.node: slot for slot, pod in self.holders.items()}

    def _seat_of(self, node: str) -> int | None:
        return self._seated[node].slot if node in self._seated else None

    def _has_lease(self, pod: Pod, claim: Claim) -> bool:
        return claim.slot in self._leases and self._leases[claim.slot].holder == pod.node

    def _claim_of(self, pod: Pod, terms: Terms | None) -> Claim | None:
        """A member whose annotation was lost, garbled or edited has not moved."""
        seat, claim = self._seated.get(pod.node), pod.claim
        if not terms or not seat or seat.address != pod.address or pod.refuses:
            return claim
        if (
            claim
            and terms_of(claim) == terms
            and self._has_lease(pod, claim)
            and (claim.slot not in self._occupied or self._leases[claim.slot].proven)
        ):
            return claim
        return Claim(seat.slot, *terms, claim.since if claim else pod.created)

    def _settle(self, slot: int, oldest_first: list[tuple[Pod, Claim]]) -> Pod:
        """Whoever is seated stays, unless the proven holder of the Lease has more to show."""
        pods = [pod for pod, _ in oldest_first]
        seated = next((pod for pod in pods if self._seat_of(pod.node) == slot), None)
        holder = next((pod for pod, claim in oldest_first if self._has_lease(pod, claim)), None)
        winner = seated or holder or pods[0]
        if seated and slot == self._own_slot:
            others = [each for each in oldest_first if each[0] is not seated]
            for pod, claim in sorted(others, key=lambda each: each[0] is not holder)[:1]:
                answered = pod is holder and self._leases[slot].proven
                self.rival = Rival(pod.node, seniority(pod, claim)[0], answered)
        elif seated and holder and self._leases[slot].proven:
            older = pods.index(holder) < pods.index(seated)
            winner = holder if older or holder.serving else seated
        for pod, _ in oldest_first:
            if pod is not winner:
                self.misfits[pod.node] = f"it claims slot {slot}, which {winner.node} holds"
        return winner

    def members(self, own_address: str) -> list[Member]:
        by_address: dict[str, Member] = {}
        for slot, pod in sorted(self.holders.items(), key=lambda e: e[1].recency, reverse=True):
            if pod.address in by_address:  # a dead node's pod lingers, and its address is reused
                newer = by_address[pod.address].node
                self.misfits[pod.node] = f"its address {pod.address} now belongs to {newer}"
            elif is_loopback(pod.address) and not is_loopback(own_address):
                self.misfits[pod.node] = f"its address {pod.address} is a loopback address"
            elif pod.address:
                said = pod.serving, pod.version, pod.nodes_digest
                by_address[pod.address] = Member(slot, pod.node, pod.address, *said)
        return sorted(by_address.values())

    def warnings(self, own_node: str) -> tuple[Problem, ...]:
        fix = "run `imexd status` in its pod; give it the settings of the others, or delete it"
        return tuple(
            Problem("misfit", f"node {node} is left out: {why}", fix, (node,))
            for node, why in sorted(self.misfits.items())
            if node != own_node
        )
