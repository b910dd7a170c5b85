"""What should be in a clique and is not: nodes without a pod, and nodes that went astray."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from imexd.common import records
from imexd.common.problem import Problem
from imexd.common.records import Json
from imexd.common.settings import MAX_SLOTS
from imexd.common.text import counted, listed
from imexd.peers.model import CLIQUE_LABEL, IPS
from imexd.peers.pods import objects
from imexd.report.domain.nodes import Finding, NodeState, Place
from imexd.status.model import Phase

Cliques = Mapping[Place, list[NodeState]]
_MOST_IN_A_COMMAND = 40


class Seat(NamedTuple):
    """A slot that is kept for a node."""

    place: Place
    slot: int
    node: str


def read_lease(resource: Json, domain_label: str) -> Seat:
    lease, labels = objects.parse_lease(resource), records.field(resource, "metadata.labels", {})
    namespace = records.field(resource, "metadata.namespace", "")
    place = Place(namespace, labels.get(domain_label, ""), labels.get(CLIQUE_LABEL, ""))
    return Seat(place, lease.slot, lease.holder)


def empty_seats(cliques: Cliques, leases: list[Seat] | None) -> list[Seat]:
    """From the Leases, or else from what the member that reported last says of them."""
    if leases is None:
        leases = []
        for place, members in cliques.items():
            able = [n for n in members if "imexd" in n.report and n.report.get("slot") is not None]
            if latest := max(able, key=lambda node: node.reported_at, default=None):
                absent = latest.said("absent").items()
                leases += [Seat(place, int(n), name) for n, name in absent if n.isdecimal()]
    present = {(place, node.name) for place, members in cliques.items() for node in members}
    anywhere = {(place.namespace, name) for place, name in present}
    seats = {
        (seat.place, seat.node): seat
        for seat in leases
        if seat.node and 0 <= seat.slot < MAX_SLOTS and (seat.place, seat.node) not in present
        # A clique that all its nodes have left for another misses nobody.
        if seat.place in cliques or (seat.place.namespace, seat.node) not in anywhere
    }
    return sorted(seats.values())


def judge(cliques: Cliques, seats: list[Seat]) -> Iterator[tuple[Place, Finding]]:
    by_name = defaultdict(list)
    for members in cliques.values():
        for node in members:
            by_name[node.place.namespace, node.name].append(node)
    gone, moved = defaultdict(list), defaultdict(list)
    for seat in seats:
        pods = by_name[seat.place.namespace, seat.node]
        now = max(pods, key=lambda each: each.place.domain == seat.place.domain, default=None)
        if not now:
            gone[seat.place].append(seat)
        elif now.place.clique or now.phase == Phase.NO_FABRIC:  # or else it says why it waits
            moved[seat.place, now.place].append(seat)
    for home, left in gone.items():
        problem = Problem(
            "node-absent",
            f"absent: a slot is kept in clique {home.clique}, but there is no pod",
            "check the Node, its labels and the DaemonSet. If it is gone for good, "
            + _forget(left, cliques),
        )
        yield home, Finding([seat.node for seat in left], problem)
    for (home, place), left in moved.items():
        names = [seat.node for seat in left]
        yield (
            home,
            _split(cliques, home, place, names, f". If it is meant, {_forget(left, cliques)}"),
        )
    told = {place for _, place in moved}
    for place, members in cliques.items():
        if place not in told and (likely := _likely_home(cliques, place)):
            yield likely, _split(cliques, likely, place, [node.name for node in members], "")


def _forget(seats: list[Seat], cliques: Cliques) -> str:
    """Deleting a Lease would not do, because the members put it back."""
    place = seats[0].place
    prefix = objects.slot_name_prefix(place.domain, place.clique)
    slots = ",".join(f"{seat.slot:04d}" for seat in seats[:_MOST_IN_A_COMMAND])
    names = f"{prefix}-{{{slots}}}" if seats[1:] else f"{prefix}-{slots}"
    claims = [node.pod.claim for node in cliques.get(place, []) if node.pod.claim]
    when = " between jobs" * any(claim.addressing == IPS for claim in claims)
    patch = '{"spec":{"holderIdentity":""}}'
    return f"forget it{when}: `kubectl -n {place.namespace} patch lease {names} -p '{patch}'`"


def _likely_home(cliques: Cliques, place: Place) -> Place | None:
    """Where these nodes belong, if the pods alone show that it is elsewhere.

    Racks share a domain, and NVIDIA's domains share a rack, so neither is a fault in itself.
    """
    members = cliques[place]
    alone, claims = len(members) == 1, any(node.pod.claim for node in members)
    if not place.clique or not (alone or claims):
        return None
    homes = []
    for other, others in cliques.items():
        if other.namespace != place.namespace or not other.clique or other == place:
            continue
        if other.clique == place.clique:
            larger = (len(others), place) > (len(members), other)
            fits = claims and larger and (alone or members[0].owner == others[0].owner)
        else:
            same_rack = other.clique.partition(".")[0] == place.clique.partition(".")[0]
            fits = other.domain == place.domain and alone and len(others) > 1 and same_rack
        homes += [other] * fits
    return max(homes, key=lambda home: len(cliques[home]), default=None)


def _split(cliques: Cliques, home: Place, place: Place, names: list[str], more: str) -> Finding:
    peers = cliques[home]
    them = listed(sorted(node.name for node in peers))
    if len(cliques[place]) == 1:
        cliques[place][0].usable = False  # it has nobody to share memory with
    if place.domain != home.domain:
        cause = (
            f"the clique is split: the domain is {place.domain} there, but {home.domain} on {them}"
        )
        problem = Problem("domain-split", cause, f"give their pods the same domain label{more}")
    else:
        where = f"in clique {place.clique}" if place.clique else "without a fabric"
        problem = Problem(
            "clique-split",
            f"the rack is split: now {where}, apart from {counted(len(peers), 'node')} "
            f"in clique {home.clique}",
            f"check the NVLink partition in the fabric manager, then reset the GPUs{more}",
        )
    return Finding(names, problem)
