"""This node's view and next write: a pure function of the clique's pods and Leases."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.peers.model import IPS, NAMES, Candidate, Member, Roster, View, names_unsupported
from imexd.peers.pods.claims import Claims
from imexd.peers.pods.objects import Claim, Layout, Lease, Pod, slot_name

_CLAIMING = Problem("joining", "claiming a slot")
_SUPERSEDED = Problem(
    "pod-superseded",
    "this pod is being deleted, or a newer one is on the same node",
    "delete this pod if it stays",
)
_DROPPED = Problem(
    "pod-dropped",
    "this pod is deleted or past its deletion deadline, so its peers no longer count it",
    "find out what keeps it running, such as a finalizer or a stuck kubelet",
    blocks=True,
)


class Plan(NamedTuple):
    view: View
    write: Claim | Lease | Literal["remove the claim"] | None = None


def while_leaving(
    others: list[Pod], leases: Mapping[int, Lease], held: Roster | None, slots: int, *, ended: bool
) -> View:
    """This pod is on its way out. It writes nothing, and its IMEX runs until the pod stops."""
    wait = _DROPPED if ended else _SUPERSEDED
    if not held:
        return View(wait=wait)
    me, claims = held.me, Claims(others, leases, held, _claim_for(held, slots).layout)
    peers = (m for m in claims.members(me.address) if m.slot != me.slot and m.address != me.address)
    return View(dataclasses.replace(held, peers=tuple(peers)), wait, (wait,), stale=True)


@dataclasses.dataclass(frozen=True)
class Planner:
    settings: Settings
    candidate: Candidate
    prefix: str  # of the slot names
    mine: Pod
    others: list[Pod]  # the live pods of other nodes
    leases: Mapping[int, Lease]
    running: Roster | None
    earlier_slots: list[int]  # that this node's pods have claimed
    has_served: bool  # then this node keeps its layout, even against a majority
    now: float

    def plan(self, held: Roster | None) -> Plan:
        # With a roster our own annotation is not read: an edit must not move a running IMEX.
        claim = _claim_for(held, self.settings.slots) if held else self._claim_on_pod()
        if not claim:
            return self._seek()
        everyone = [*self.others, self.mine._replace(claim=claim)]
        claims = Claims(everyone, self.leases, held, claim.layout if held else None)
        if self.mine.node not in claims.slot_of:
            return self._seek()
        view = self._view(claim, claims, held)._replace(rival=claims.rival)
        if (
            held
            and not self.has_served
            and (most := Claims(everyone, self.leases).layout) != claim.layout
        ):
            cause = f"most of the clique has {most}, and this node started with {claim.layout}"
            view = view._replace(outvoted=Problem("terms-differ", cause))
        if not (held and claims.rival and claims.rival.outranks(held)):
            return Plan(view, self._repair(claim, claims))
        # With addresses a slot only orders the file, so the loser moves while its IMEX runs.
        if claim.addressing == IPS and (slot := self._choose_slot(claims)) is not None:
            me = held.me._replace(slot=slot)
            return self.plan(dataclasses.replace(held, me=me, since=self._new_since()))
        return Plan(view)  # stop fighting over the Lease: the supervisor will stop IMEX

    def _claim_on_pod(self) -> Claim | None:
        """What an earlier container of this pod claimed, unless it has been edited since."""
        if not (claim := self.mine.claim) or self._cannot_run(claim.layout):
            return None
        lease = self.leases.get(claim.slot)
        return None if lease and lease.owner not in ("", self.mine.node) else claim

    def _cannot_run(self, layout: Layout) -> Problem | None:
        own = Layout(self.settings.slots, self.settings.addressing)
        if layout.slots != own.slots or own.addressing not in ("auto", layout.addressing):
            return Problem(
                "terms-differ",
                f"the clique has {layout}, and this node is set to {own}",
                "give it the same MAX_NODES_PER_IMEX_DOMAIN and IMEXD_ADDRESSING, "
                "or drain the rack and replace all of its pods",
            )
        if layout.addressing == NAMES and self.candidate.names_work is False:
            return names_unsupported("the clique is addressed by names")
        return None

    def _seek(self) -> Plan:
        claims, addressing = Claims(self.others, self.leases), self.settings.addressing
        if addressing == "auto":
            addressing = NAMES if self.candidate.names_work else IPS
        layout = claims.layout or Layout(self.settings.slots, addressing)
        problem, slot = self._cannot_run(layout), self._choose_slot(claims)
        view = View(wait=problem or (self._no_free_slot(claims) if slot is None else _CLAIMING))
        if self.mine.claim:  # it has lost, and must not stand while we look for another slot
            return Plan(view, "remove the claim")
        if problem or slot is None:
            return Plan(view)
        claim = Claim(slot, *layout, self._new_since())
        # If the Lease is ours already, the claim goes first, as peers are waiting for it. Not with
        # addresses: should this pod end in between, its line would go back to the Lease's old one.
        lease = self.leases.get(slot)
        if lease and lease.owner == self.mine.node and lease.version and layout.addressing == NAMES:
            return Plan(view, claim)
        return Plan(view, self._own_lease(slot) or claim)

    def _new_since(self) -> float:
        return round(max(self.now, self.mine.created), 3)

    def _choose_slot(self, claims: Claims) -> int | None:
        """The slot that this node had before, else a free one, else an absent node's."""
        present = {pod.node for pod in self.others}
        ranks: dict[int, tuple[int, float]] = {}
        for slot in sorted(set(range(self.settings.slots)) - claims.pod_in.keys()):
            lease, claimed_before = (
                self.leases.get(slot, Lease(slot, "")),
                slot in self.earlier_slots,
            )
            if lease.owner == self.mine.node:
                ranks[slot] = 0 if claimed_before else 1, -lease.acquired
            elif not lease.owner or lease.owner in claims.slot_of:  # or its owner has moved
                ranks[slot] = 0 if claimed_before else 2, 0
            elif lease.owner not in present:
                ranks[slot] = 3, 0
        best_rank = min(ranks.values(), default=None)
        best = [slot for slot, rank in ranks.items() if rank == best_rank]
        if not best or self.candidate.tray in best:
            return self.candidate.tray if best else None
        # Nodes that start together would conflict, so leave a slot for each that came before us.
        owners = {lease.owner for lease in self.leases.values()}
        ahead = [p for p in self.others if 0 < p.ticket < self.mine.ticket and p.node not in owners]
        return best[len(ahead) % len(best)]

    def _no_free_slot(self, claims: Claims) -> Problem:
        by_node = {pod.node: pod for pod in self.others}
        pods = {n: by_node[at.owner] for n, at in self.leases.items() if at.owner in by_node}
        pods |= claims.pod_in
        suspects = (
            [
                slot
                for slot, pod in pods.items()
                if pod.deadline is not None or pod.serving_but_unready
            ]
            or [slot for slot in pods if slot == self.candidate.tray]
            or list(pods)
        )
        named = [f"{pods[n].node} holds slot {n} (pod {pods[n].name})" for n in sorted(suspects)]
        pod = pods[suspects[0]].name if len(suspects) == 1 else "POD"
        return Problem(
            "no-free-slot",
            f"all {self.settings.slots} slots are taken: {listed(named)}",
            f"if that node is gone, run `kubectl delete pod {pod} --force` or delete its Node; "
            "if the clique really is larger, raise MAX_NODES_PER_IMEX_DOMAIN on all of it",
        )

    def _own_lease(self, slot: int) -> Lease | None:
        """The slot's Lease as it should be, unless it is so already."""
        known, mine = self.leases.get(slot, Lease(slot, "")), self.mine
        address = self.settings.pod_ip or mine.address or known.address
        wanted = known._replace(owner=mine.node, address=address, pod_uid=mine.uid, damaged=False)
        return None if wanted == known and known.version else wanted._replace(acquired=self.now)

    def _reserved(self, claims: Claims) -> list[Lease]:
        """The Leases that keep a slot for a node with no claim."""
        return [
            lease
            for slot, lease in sorted(self.leases.items())
            if 0 <= slot < self.settings.slots and slot not in claims.pod_in
            if lease.owner and lease.owner not in claims.slot_of
        ]

    def _repair(self, claim: Claim, claims: Claims) -> Claim | Lease | None:
        """Put back our claim, our Lease, or that of an absent node, which cannot do it itself."""
        if self.mine.claim != claim:
            return claim
        lost = (
            at for at in self._reserved(claims) if not at.version or (at.damaged and at.address)
        )
        return self._own_lease(claim.slot) or next(lost, None)

    def _view(self, claim: Claim, claims: Claims, held: Roster | None) -> View:
        node, members = self.mine.node, claims.members(self.mine.address)
        me = next((member for member in members if member.node == node), None)
        warnings, reserved = claims.warnings(node), self._reserved(claims)
        if not me or (held.me.address if held else self.settings.pod_ip) not in ("", me.address):
            why = claims.left_out.get(node, "its status does not show its address yet")
            wait = Problem("no-address", f"this pod is left out: {why}", "check its status.podIP")
            return View(held, wait, (*warnings, wait) if held else warnings)
        current = self.running or held
        if current and (claim.addressing == NAMES or _still_fits(current, members)):
            nodes = current.nodes
        elif claim.addressing == NAMES:
            nodes = tuple(slot_name(self.prefix, slot) for slot in range(self.settings.slots))
        else:
            claimed = [self.leases[slot] for slot in sorted(claims.pod_in) if slot in self.leases]
            nodes = _address_lines(members, [*reserved, *claimed])
        peers = tuple(member for member in members if member is not me)
        roster = Roster(self.candidate.clique, claim.addressing, nodes, me, peers, claim.since)
        present = {node, *(pod.node for pod in self.others)}
        absent = (
            Member(at.slot, at.owner, at.address) for at in reserved if at.owner not in present
        )
        return View(roster, warnings=warnings, absent=tuple(absent))


def _claim_for(held: Roster, slots: int) -> Claim:
    slots = len(held.nodes) if held.addressing == NAMES else slots
    return Claim(held.me.slot, slots, held.addressing, held.since)


def _still_fits(running: Roster, members: list[Member]) -> bool:
    """Only a member that lacks a line, or runs with other lines, is worth a restart."""
    lines = set(running.nodes)
    return all(
        member.address in lines
        and (member.node == running.me.node or member.nodes_digest in ("", running.digest))
        for member in members
    )


def _address_lines(members: list[Member], leases: list[Lease]) -> tuple[str, ...]:
    """A node with no address now keeps its Lease's, so that its return restarts nobody."""
    lines = {member.slot: member.address for member in members}
    used = {"", *lines.values()}
    for lease in leases:
        if lease.slot not in lines and lease.address not in used:
            lines[lease.slot] = lease.address
            used.add(lease.address)
    return tuple(address for _, address in sorted(lines.items()))
