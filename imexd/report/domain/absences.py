"""What should be in a clique and is not: nodes without a pod, and nodes that went astray."""

import os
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
from imexd.report.domain.machines import MAINTENANCE_LABEL, Machine
from imexd.report.domain.pods import Place, PlacedNode
from imexd.status.model import Phase
from imexd.status.nodes import texts

Cliques = Mapping[Place, list[PlacedNode]]
_MOST_IN_A_COMMAND = 40


class KeptSlot(NamedTuple):
    """A slot that is kept for a node, whether it has a pod or not."""

    place: Place
    slot: int | None  # None for a node that has never had one
    node: str


def read_lease(resource: Json, domain_label: str) -> KeptSlot:
    lease, labels = objects.parse_lease(resource), records.field(resource, "metadata.labels", {})
    namespace = records.field(resource, "metadata.namespace", "")
    place = Place(namespace, labels.get(domain_label, ""), labels.get(CLIQUE_LABEL, ""))
    return KeptSlot(place, lease.slot, lease.owner)


def without_pod(cliques: Cliques, leases: list[KeptSlot] | None) -> list[KeptSlot]:
    """From the Leases, or else from what the member that reported last says of them."""
    if leases is None:
        leases = []
        for place, members in cliques.items():
            able = [n for n in members if "imexd" in n.report and n.report.get("slot") is not None]
            if latest := max(able, key=lambda node: node.reported_at, default=None):
                said = texts(latest.report, "absent").items()
                leases += [KeptSlot(place, int(n), name) for n, name in said if n.isdecimal()]
    present = {(place, node.name) for place, members in cliques.items() for node in members}
    anywhere = {(place.namespace, name) for place, name in present}
    absent = {
        (kept.place, kept.node): kept
        for kept in leases
        if kept.node and kept.slot in range(MAX_SLOTS) and (kept.place, kept.node) not in present
        # A clique that all its nodes have left for another misses nobody.
        if kept.place in cliques or (kept.place.namespace, kept.node) not in anywhere
    }
    return sorted(absent.values())


def common_prefix(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071 (these are no paths)


def never_joined(
    cliques: Cliques, kept: list[KeptSlot], machines: Mapping[str, Machine]
) -> list[KeptSlot]:
    """The Nodes that should have a pod, and have neither one nor a slot."""
    known = {node.name for members in cliques.values() for node in members}
    known |= {each.node for each in kept}
    stems = {
        place: common_prefix([node.name for node in members]).rstrip("0123456789")
        for place, members in cliques.items()
    }
    found = []
    for name, machine in sorted(machines.items()):
        if name not in known and (home := machine.belongs_in):
            # A tray whose GPUs never came up has no clique label, but is named like its rack.
            alike = [
                at for at, stem in stems.items() if at[:2] == home[:2] and name.startswith(stem)
            ]
            found.append(KeptSlot(home if home.clique or len(alike) != 1 else alike[0], None, name))
    return found


def judge(cliques: Cliques, absent: list[KeptSlot]) -> Iterator[tuple[Place, Problem]]:
    by_name = defaultdict(list)
    for members in cliques.values():
        for node in members:
            by_name[node.place.namespace, node.name].append(node)
    gone, moved, unseen = defaultdict(list), defaultdict(list), defaultdict(list)
    for kept in absent:
        pods = by_name[kept.place.namespace, kept.node]
        now = max(pods, key=lambda each: each.place.domain == kept.place.domain, default=None)
        if kept.slot is None:
            unseen[kept.place].append(kept.node)
        elif not now:
            gone[kept.place].append(kept)
        elif now.place.clique or now.phase == Phase.NO_FABRIC:  # or else it says why it waits
            moved[kept.place, now.place].append(kept)
    for home, names in unseen.items():
        fix = "see `kubectl describe` of the DaemonSet and the Node; if it is in repair, label it "
        cause = "absent: the Node should have a pod, and has none"
        yield home, Problem("node-absent", cause, f"{fix}{MAINTENANCE_LABEL}=true", tuple(names))
    for home, left in gone.items():
        cause = f"absent: a slot is kept in clique {home.clique}, but there is no pod"
        fix = "check the Node, its labels and the DaemonSet. If it is gone for good, "
        names = [kept.node for kept in left]
        yield home, Problem("node-absent", cause, fix + _forget(left, cliques), tuple(names))
    for (home, place), left in moved.items():
        way_out = f". If it is meant, {_forget(left, cliques)}"
        yield home, _split(cliques, home, place, [kept.node for kept in left], way_out)
    told = {place for _, place in moved}
    for place, members in cliques.items():
        if place not in told and (likely := _likely_home(cliques, place)):
            yield likely, _split(cliques, likely, place, [node.name for node in members], "")


def _forget(absent: list[KeptSlot], cliques: Cliques) -> str:
    """The command that frees these slots. Deleting a Lease would not: the members put it back."""
    place = absent[0].place
    prefix = objects.slot_name_prefix(place.domain, place.clique)
    slots = ",".join(f"{kept.slot:04d}" for kept in absent[:_MOST_IN_A_COMMAND])
    names = f"{prefix}-{{{slots}}}" if absent[1:] else f"{prefix}-{slots}"
    claims = [node.pod.claim for node in cliques.get(place, []) if node.pod.claim]
    when = " between jobs" * any(claim.addressing == IPS for claim in claims)
    patch = '{"spec":{"holderIdentity":""}}'
    return f"forget it{when}: `kubectl -n {place.namespace} patch lease {names} -p '{patch}'`"


def _likely_home(cliques: Cliques, place: Place) -> Place | None:
    """Where these nodes belong, if the pods alone show that it is elsewhere.

    One domain may span racks, and one rack may have several of NVIDIA's ComputeDomains. So it
    takes more: a lone node with a rack's ClusterUUID, or the smaller part of one install.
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


def _split(cliques: Cliques, home: Place, place: Place, names: list[str], more: str) -> Problem:
    peers = sorted(node.name for node in cliques.get(home, []))
    if place.domain != home.domain:
        code, fix = "domain-split", "give their pods the same domain label"
        cause = f"the clique is split: the domain is {place.domain} there, but {home.domain} on "
        cause += listed(peers)
    else:
        code = "clique-split"
        fix = "check the NVLink partition in the fabric manager, then reset the GPUs"
        where = f"in clique {place.clique}" if place.clique else "without a fabric"
        cause = f"the rack is split: now {where}, apart from {counted(len(peers), 'node')} "
        cause += f"in clique {home.clique}"
    # A node that is alone there has nobody to share memory with.
    return Problem(code, cause, fix + more, tuple(names), blocks=len(cliques[place]) == 1)
