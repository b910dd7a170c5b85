"""Who has which slot, going by the claims on a clique's pods.

Anybody with the right to patch can write a claim, and a backup can bring an old one back. So a
member that we already know keeps its slot until a proven Lease says otherwise.
"""

from collections import Counter
from collections.abc import Mapping

from imexd.common.problem import Problem
from imexd.peers.model import Member, Rival, Roster, is_loopback, misfit
from imexd.peers.pods.objects import Claim, Layout, Lease, Pod


class Claims:
    def __init__(
        self,
        live: list[Pod],
        leases: Mapping[int, Lease],
        held: Roster | None = None,
        layout: Layout | None = None,
    ) -> None:
        """`held` has the members that we know. With no `layout`, that of most claims is taken."""
        self._leases, self._own_slot = leases, held.me.slot if held else None
        self._known = {member.node: member for member in held.members} if held else {}
        self._occupied = {self._known_slot(pod) for pod in live}
        live = sorted(live, key=lambda pod: pod.recency)
        # One pod for each node. The older one counts until the newer one has made its claim.
        checked = (pod._replace(claim=self._claim_of(pod, layout)) for pod in live)
        by_node = {pod.node: (pod, pod.claim) for pod in checked if pod.claim}
        oldest_first = sorted(by_node.values(), key=lambda each: each[0].seniority)
        voters = [(pod, claim) for pod, claim in oldest_first if self._owns(pod, claim.slot)]
        votes = Counter(claim.layout for _, claim in voters or oldest_first)
        self.layout = layout or (votes.most_common(1)[0][0] if votes else None)  # ties: the oldest
        counted = {pod.uid for pod, _ in oldest_first if pod.address}
        self.left_out = {p.node: p.defect for p in live if p.defect and p.uid not in counted}
        by_slot: dict[int, list[Pod]] = {}
        for pod, claim in oldest_first:
            if claim.layout == self.layout:
                by_slot.setdefault(claim.slot, []).append(pod)
            else:
                self.left_out[pod.node] = f"it has {claim.layout}, and the clique has {self.layout}"
        self.rival: Rival | None = None
        self.pod_in = {slot: self._settle(slot, pods) for slot, pods in by_slot.items()}
        self.slot_of = {pod.node: slot for slot, pod in self.pod_in.items()}

    def members(self, own_address: str) -> list[Member]:
        """Those with a slot and a usable address. The others are added to `left_out`."""
        by_address: dict[str, Member] = {}
        for slot, pod in sorted(self.pod_in.items(), key=lambda e: e[1].recency, reverse=True):
            if pod.address in by_address:  # a dead node's pod lingers, and its address is reused
                newer = by_address[pod.address].node
                self.left_out[pod.node] = f"its address {pod.address} now belongs to {newer}"
            elif is_loopback(pod.address) and not is_loopback(own_address):
                self.left_out[pod.node] = f"its address {pod.address} is a loopback address"
            elif pod.address:
                said = pod.serving, pod.version, pod.nodes_digest
                by_address[pod.address] = Member(slot, pod.node, pod.address, *said)
        return sorted(by_address.values())

    def warnings(self, own_node: str) -> tuple[Problem, ...]:
        fix = "run `imexd status` in its pod; give it the settings of the others, or delete it"
        left_out = sorted(self.left_out.items())
        return tuple(misfit(node, why, fix) for node, why in left_out if node != own_node)

    def _known_slot(self, pod: Pod) -> int | None:
        return self._known[pod.node].slot if pod.node in self._known else None

    def _owns(self, pod: Pod, slot: int) -> bool:
        return slot in self._leases and self._leases[slot].owner == pod.node

    def _claim_of(self, pod: Pod, layout: Layout | None) -> Claim | None:
        """A known member whose annotation was lost, garbled or edited has not moved."""
        known, claim = self._known.get(pod.node), pod.claim
        if not layout or not known or known.address != pod.address or pod.refuses:
            return claim
        lease = self._leases[claim.slot] if claim and self._owns(pod, claim.slot) else None
        has_moved = lease and (lease.proven or lease.slot not in self._occupied)
        if claim and claim.layout == layout and has_moved:
            return claim
        return Claim(known.slot, *layout, claim.since if claim else pod.created)

    def _settle(self, slot: int, oldest_first: list[Pod]) -> Pod:
        """The known member wins, then the Lease's owner, then the oldest claim.

        A proven owner does replace a known peer, if its IMEX serves or its claim is older.
        """
        known = next((pod for pod in oldest_first if self._known_slot(pod) == slot), None)
        owner = next((pod for pod in oldest_first if self._owns(pod, slot)), None)
        winner = known or owner or oldest_first[0]
        proven = owner if owner and self._leases[slot].proven else None
        if slot == self._own_slot:  # we only report the challenger: the supervisor decides
            if other := next((p for p in (owner, *oldest_first) if p and p is not winner), None):
                self.rival = Rival(other.node, other.seniority[0], answered=other is proven)
        elif proven and (proven.serving or proven.seniority < winner.seniority):
            winner = proven
        for pod in oldest_first:
            if pod is not winner:
                self.left_out[pod.node] = f"it claims slot {slot}, which {winner.node} holds"
        return winner
