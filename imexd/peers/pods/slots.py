"""Who gets which slot among pods: a pure function from what is seen to the next write.

A node first holds a slot's Lease, which is atomic, and then claims the slot on its own pod.
Claims decide membership. Leases remember a node's slot and address while it has no pod.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.text import listed
from imexd.peers.model import IPS, NAMES, Candidate, Member, Roster, View, names_unsupported
from imexd.peers.pods.census import Census, Terms, majority_terms, terms_of
from imexd.peers.pods.objects import Claim, Lease, Pod, slot_name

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


class Claimant(NamedTuple):
    node: str
    pod_uid: str
    address: str  # POD_IP, which can be known before the pod's status shows it
    slots: int
    addressing: str  # as set, so possibly "auto"
    prefix: str
    candidate: Candidate


class SetClaim(NamedTuple):
    claim: Claim | None


class Plan(NamedTuple):
    view: View
    write: SetClaim | Lease | None = None


def plan(
    me: Claimant,
    pods: Iterable[Pod],
    leases: Mapping[int, Lease],
    held: Roster | None,
    running: Roster | None,
    now: float,
    *,
    established: bool = False,
) -> Plan:
    """`held` is the roster of the last plan: what a running IMEX may rely on.

    Nodes that start together may set out on different terms, so the majority can overrule a
    member until it is `established`, which is once its IMEX has served.
    """
    live = [pod for pod in pods if pod.node and not pod.ended(now)]
    mine = next((pod for pod in live if pod.uid == me.pod_uid), None)
    others = [pod for pod in live if pod.node != me.node]
    newest = max((pod.recency for pod in live if pod.node == me.node), default=None)
    claim = _own_claim(me, mine, held, leases)
    pinned = terms_of(claim) if claim and held else None
    if not mine or mine.deadline is not None or mine.recency != newest:
        return Plan(_leaving(Census(others, leases, held, pinned), held, dropped=not mine))

    everyone = [*others, mine._replace(claim=claim)]
    census = Census(everyone, leases, held, pinned)
    if claim and me.node in census.slot_of:
        view, write = _as_member(me, mine, claim, census, leases, held, running, now)
        if pinned and not established and (most := majority_terms(everyone, leases)) != pinned:
            cause = f"most of the clique has {most}, and this node started with {pinned}"
            view = view._replace(outvoted=Problem("terms-differ", cause))
        beaten = held and census.rival and census.rival.outranks(held)
        if claim.addressing == NAMES:
            return Plan(view._replace(rival=census.rival), None if beaten else write)
        # With addresses a slot only orders the file, so the loser moves while its IMEX runs.
        if held and beaten and (slot := _choose_slot(me, census, leases, [])) is not None:
            moved = dataclasses.replace(held, me=held.me._replace(slot=slot), since=round(now, 3))
            return plan(me, live, leases, moved, running, now, established=established)
        return Plan(view, None if beaten else write)
    earlier = [pod.claim.slot for pod in live if pod.node == me.node and pod.claim]
    seeking = _seek(me, mine, Census(others, leases), leases, earlier, now)
    # A claim that lost must not stand while its owner looks for another slot.
    return seeking._replace(write=SetClaim(None)) if mine.claim else seeking


def _leaving(census: Census, held: Roster | None, *, dropped: bool) -> View:
    """This pod is on its way out. It writes nothing, and only its end stops its IMEX."""
    wait = _DROPPED if dropped else _SUPERSEDED
    if not held:
        return View(wait=wait)
    peers = tuple(
        member
        for member in census.members(held.me.address)
        if member.slot != held.me.slot and member.address != held.me.address
    )
    return View(dataclasses.replace(held, peers=peers), wait, (wait,), stale=True)


def _own_claim(
    me: Claimant, mine: Pod | None, held: Roster | None, leases: Mapping[int, Lease]
) -> Claim | None:
    if held:  # an edited annotation must not move a running daemon
        slots = len(held.nodes) if held.addressing == NAMES else me.slots
        return Claim(held.me.slot, slots, held.addressing, held.since)
    if not mine or not mine.claim or _misfit(me, terms_of(mine.claim)):
        return None
    lease = leases.get(mine.claim.slot)  # the claim may have been edited while nothing ran
    return None if lease and lease.holder not in ("", me.node) else mine.claim


def _misfit(me: Claimant, terms: Terms) -> Problem | None:
    if terms.slots != me.slots or me.addressing not in ("auto", terms.addressing):
        return Problem(
            "terms-differ",
            f"the clique has {terms}, and this node is set to {Terms(me.slots, me.addressing)}",
            "give it the same MAX_NODES_PER_IMEX_DOMAIN and IMEXD_ADDRESSING, "
            "or drain the rack and replace all of its pods",
        )
    if terms.addressing == NAMES and me.candidate.names_work is False:
        return names_unsupported("the clique is addressed by names")
    return None


def _seek(
    me: Claimant,
    mine: Pod,
    census: Census,
    leases: Mapping[int, Lease],
    earlier: list[int],
    now: float,
) -> Plan:
    by_version = NAMES if me.candidate.names_work else IPS
    terms = census.terms or Terms(
        me.slots, by_version if me.addressing == "auto" else me.addressing
    )
    if problem := _misfit(me, terms):
        return Plan(View(wait=problem))
    slot = _choose_slot(me, census, leases, earlier)
    if slot is None:
        return Plan(View(wait=_no_free_slot(me, census, leases)))
    claim = SetClaim(Claim(slot, *terms, round(max(now, mine.created), 3)))
    # With a Lease that is the node's already, the claim can go first: peers are waiting for it.
    # Not with addresses: should the pod end now, its line would fall back to the Lease's old one.
    known = leases.get(slot)
    ours = known and known.holder == me.node and known.version and terms.addressing == NAMES
    lease = None if ours else _lease_write(me, mine, slot, leases, now)
    return Plan(View(wait=_CLAIMING), lease or claim)


def _choose_slot(
    me: Claimant, census: Census, leases: Mapping[int, Lease], earlier: list[int]
) -> int | None:
    present = {pod.node for pod in census.live}

    def rank(slot: int) -> tuple[int, float] | None:
        lease = leases.get(slot)
        if lease and lease.holder == me.node:
            return (0 if slot in earlier else 1), -lease.acquired
        if not lease or not lease.holder or census.slot_of.get(lease.holder, slot) != slot:
            return (0 if slot in earlier else 2), 0
        return None if lease.holder in present else (3, 0)

    def preference(slot: int) -> bytes:
        # Each node has an order of its own, so nodes that start together seldom collide.
        return (
            b""
            if slot == me.candidate.tray
            else hashlib.sha256(f"{me.node}/{slot}".encode()).digest()
        )

    ranked = [(rank(slot), slot) for slot in range(me.slots) if slot not in census.holders]
    choices = [(order, preference(slot), slot) for order, slot in ranked if order]
    return min(choices)[2] if choices else None


def _no_free_slot(me: Claimant, census: Census, leases: Mapping[int, Lease]) -> Problem:
    by_node = {pod.node: pod for pod in census.live}
    holders = {slot: by_node[at.holder] for slot, at in leases.items() if at.holder in by_node}
    holders |= census.holders
    suspects = (
        [slot for slot, pod in holders.items() if pod.deadline is not None or pod.lost]
        or [slot for slot in holders if slot == me.candidate.tray]
        or list(holders)
    )
    named = [f"{holders[n].node} holds slot {n} (pod {holders[n].name})" for n in sorted(suspects)]
    pod = holders[suspects[0]].name if len(suspects) == 1 else "POD"
    return Problem(
        "no-free-slot",
        f"all {me.slots} slots are taken: {listed(named)}",
        f"if that node is gone, run `kubectl delete pod {pod} --force` or delete its Node; "
        "if the clique really is larger, raise MAX_NODES_PER_IMEX_DOMAIN on all of it",
    )


def _lease_write(
    me: Claimant, mine: Pod, slot: int, leases: Mapping[int, Lease], now: float
) -> Lease | None:
    known = leases.get(slot, Lease(slot, ""))
    address = me.address or mine.address or known.address
    wanted = known._replace(holder=me.node, address=address, pod_uid=me.pod_uid, damaged=False)
    return None if wanted == known and known.version else wanted._replace(acquired=now)


def _as_member(
    me: Claimant,
    mine: Pod,
    claim: Claim,
    census: Census,
    leases: Mapping[int, Lease],
    held: Roster | None,
    running: Roster | None,
    now: float,
) -> Plan:
    # Slots that only a Lease speaks for. A lost one is put back, so its node keeps the slot.
    absent = [
        lease
        for slot, lease in sorted(leases.items())
        if 0 <= slot < me.slots and slot not in census.holders
        if lease.holder and lease.holder not in census.slot_of
    ]
    write = (
        SetClaim(claim)
        if mine.claim != claim
        else _lease_write(me, mine, claim.slot, leases, now)
        or next((at for at in absent if not at.version or (at.damaged and at.address)), None)
    )
    members = census.members(mine.address)
    myself = next((member for member in members if member.node == me.node), None)
    warnings = census.warnings(me.node)
    if not myself or (held.me.address if held else me.address) not in ("", myself.address):
        why = census.misfits.get(me.node, "its status does not show its address yet")
        wait = Problem("no-address", f"this pod is left out: {why}", "check its status.podIP")
        return Plan(View(held, wait, (*warnings, wait) if held else warnings), write)
    if claim.addressing == IPS:
        nodes = _address_lines(members, [*absent, *_holders_leases(census, leases)])
        nodes = running.nodes if running and _still_serves(running, members) else nodes
    elif held:
        nodes = held.nodes
    else:
        nodes = tuple(slot_name(me.prefix, slot) for slot in range(me.slots))
    peers = tuple(member for member in members if member is not myself)
    roster = Roster(me.candidate.clique, claim.addressing, nodes, myself, peers, claim.since)
    present = {pod.node for pod in census.live}
    missed = tuple(
        Member(at.slot, at.holder, at.address) for at in absent if at.holder not in present
    )
    return Plan(View(roster, warnings=warnings, absent=missed), write)


def _still_serves(held: Roster, members: list[Member]) -> bool:
    """Only a member that lacks a line, or runs with other lines, is worth a restart."""
    lines = set(held.nodes)
    return all(
        member.address in lines
        and (member.node == held.me.node or member.nodes_digest in ("", held.digest))
        for member in members
    )


def _holders_leases(census: Census, leases: Mapping[int, Lease]) -> list[Lease]:
    return [leases[slot] for slot in sorted(census.holders) if slot in leases]


def _address_lines(members: list[Member], remembered: list[Lease]) -> tuple[str, ...]:
    """A node without an address of its own keeps its line, so its return restarts nobody."""
    lines = {member.slot: member.address for member in members}
    used = {"", *lines.values()}
    for lease in remembered:
        if lease.slot not in lines and lease.address not in used:
            lines[lease.slot] = lease.address
            used.add(lease.address)
    return tuple(address for _, address in sorted(lines.items()))
