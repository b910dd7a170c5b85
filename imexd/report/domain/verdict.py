"""The document that `imexd domain --json` prints."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.text import one_line
from imexd.report.domain import absences, links
from imexd.report.domain.absences import Seat
from imexd.report.domain.nodes import Finding, NodeState, Place
from imexd.status.model import Phase

# For when no other problem explains why a ready node cannot run a job.
_UNLINKED = Problem(
    "too-few-links",
    "IMEX is READY, but not yet linked to most of its peers",
    "if this lasts, run `imexd status` there",
)


def survey(
    nodes: Iterable[NodeState],
    leases: list[Seat] | None = None,
    domain_names: Mapping[str, str] | None = None,
) -> Json:
    """Cliques with problems come first. The Leases and the names are for who may list them."""
    newest = {(*n.place[:2], n.name): n for n in sorted(nodes, key=lambda n: n.pod.recency)}
    cliques: dict[Place, list[NodeState]] = {}
    for node in sorted(newest.values(), key=lambda n: (n.place, n.slot is None, n.slot, n.name)):
        cliques.setdefault(node.place, []).append(node)
    names = {n.place.domain: name for n in newest.values() if (name := _text(n, "domain_name"))}
    names |= domain_names or {}

    found: dict[Place, list[Finding]] = defaultdict(list)
    for place, members in cliques.items():
        of_links = links.judge(members)
        found[place] += [*_own_problems(members), *of_links]
    seats = absences.empty_seats(cliques, leases)
    for place, finding in absences.judge(cliques, seats):
        found[place].append(finding)
    for place, members in cliques.items():
        unfit = [node.name for node in members if node.phase == Phase.READY and not node.usable]
        if unfit and not found[place] and len(members) > 1:
            found[place].append(Finding(unfit, _UNLINKED))
    missed = defaultdict(list)
    for seat in seats:
        missed[seat.place].append({"node": seat.node, "slot": seat.slot})

    problems, described = [], []
    for place, findings in sorted(found.items()):
        where = {**place._asdict(), "clique": place.clique or None}
        problems += [{**where, "nodes": each.nodes, **each.problem.as_json()} for each in findings]
        described.append(
            {
                **where,
                "domain_name": names.get(place.domain),
                "healthy": not findings,
                "nodes": list(map(_describe, cliques.get(place, []))),
                "absent": missed[place],
            }
        )
    return {
        "ready": bool(newest) and all(node.ready for node in newest.values()),
        "problems": problems,
        "cliques": sorted(described, key=lambda clique: bool(clique["healthy"])),
    }


def _own_problems(members: list[NodeState]) -> list[Finding]:
    return [Finding([node.name], problem) for node in members for problem in node.problems]


def _text(node: NodeState, key: str) -> str | None:
    return one_line(field(node.report, key, ""), 253) or None


def _describe(node: NodeState) -> Json:
    return {
        "node": node.name,
        "pod": node.pod.name or None,
        "address": node.pod.address or None,
        "slot": node.slot,
        "phase": node.phase,
        "ready": node.ready,
        "usable": node.usable,
        "version": node.pod.version or None,
        # The first release is the one that does not say.
        "imexd": _text(node, "imexd") or ("0.1.0" if node.report else None),
        "restarts": node.restarts,
        "links": {str(slot): link for slot, link in sorted(node.links.items())},
    }
