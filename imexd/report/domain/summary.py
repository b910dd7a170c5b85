"""The document that `imexd domain --json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from imexd.common.problem import Problem
from imexd.common.records import Json
from imexd.report.domain import absences, fit, pods
from imexd.report.domain.absences import KeptSlot
from imexd.report.domain.pods import Place, PlacedNode
from imexd.status import verdict
from imexd.status.nodes import text


def by_clique(nodes: Iterable[PlacedNode]) -> dict[Place, list[PlacedNode]]:
    """Of two pods of one node and domain, the newer counts."""
    newest = {(*n.place[:2], n.name): n for n in sorted(nodes, key=lambda n: n.pod.recency)}
    cliques = defaultdict(list)
    for node in sorted(newest.values(), key=lambda n: (n.place, n.slot is None, n.slot, n.name)):
        cliques[node.place].append(node)
    return {place: pods.cross_checked(members) for place, members in cliques.items()}


def survey(
    nodes: Iterable[PlacedNode],
    leases: list[KeptSlot] | None = None,
    domain_names: Mapping[str, str] | None = None,
) -> Json:
    """Cliques with problems come first. The Leases and the names are for who may list them."""
    cliques = by_clique(nodes)
    everyone = [node for members in cliques.values() for node in members]
    names = {n.place.domain: name for n in everyone if (name := text(n.report, "domain_name"))}
    names |= domain_names or {}
    found: dict[Place, list[Problem]] = defaultdict(list)
    for place, members in cliques.items():
        # No job spans nodes that have no fabric, so each of those is judged alone.
        for group in (
            [n for n in members if n.clique != ""],
            *([n] for n in members if n.clique == ""),
        ):
            found[place] += verdict.judge(group)
    absent, astray = absences.without_pod(cliques, leases), set[str]()
    for place, problem in absences.judge(cliques, absent):
        found[place].append(problem)
        astray.update(problem.nodes if problem.blocks else ())

    problems: list[Json] = []
    unchecked: list[Json] = []
    described = []
    for place, its_problems in sorted(found.items()):
        members = [n for n in cliques.get(place, []) if n.clique != ""]
        usable, gaps = verdict.usable(members)
        usable = [name for name in usable if name not in astray]
        largest, _ = fit.largest_linked(usable, gaps)
        where = {**place._asdict(), "clique": place.clique or None}
        for each in its_problems:
            entry = {**where, "nodes": list(each.nodes), **each.as_json(), "blocks": each.blocks}
            (unchecked if each.code == verdict.UNCHECKED else problems).append(entry)
        described.append(
            {
                **where,
                "domain_name": names.get(place.domain),
                "healthy": all(each.code == verdict.UNCHECKED for each in its_problems),
                "largest_job": largest,
                "nodes": [_describe(n, n.name in usable) for n in cliques.get(place, [])],
                "absent": [{"node": s.node, "slot": s.slot} for s in absent if s.place == place],
            }
        )
    return {
        "ready": bool(everyone) and all(node.ready for node in everyone),
        "problems": problems,
        "unchecked": unchecked,
        "cliques": sorted(described, key=lambda clique: bool(clique["healthy"])),
    }


def _describe(node: PlacedNode, usable: bool) -> Json:
    return {
        "node": node.name,
        "pod": node.pod.name or None,
        "address": node.address or None,
        "slot": node.slot,
        "phase": node.phase,
        "ready": node.ready,
        "usable": usable,
        "version": node.version or None,
        "imexd": node.imexd or None,
        "restarts": node.restarts,
        "links": {str(slot): link.value for slot, link in sorted(node.links.items())},
    }
