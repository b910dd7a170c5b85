"""The document that `imexd domain --json` prints, and its narrower forms."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json
from imexd.common.text import listed, one_line
from imexd.report.domain import absences, fit, pods
from imexd.report.domain.absences import Cliques, KeptSlot
from imexd.report.domain.machines import MAINTENANCE_LABEL, Machine
from imexd.report.domain.pods import Place, PlacedNode
from imexd.status import verdict
from imexd.status.link_check import NOT_A_MEMBER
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
    domain_names: Mapping[str, str] = {},
    machines: Mapping[str, Machine] = {},
    complaints: Mapping[Place, Problem] = {},
) -> Json:
    """The worst clique comes first. With no `machines`, every node counts as in service."""
    everyone = by_clique(nodes)
    kept = absences.without_pod(everyone, leases)
    kept += absences.never_joined(everyone, kept, machines)
    resting = {name for name, machine in machines.items() if machine.maintenance}
    names_in = defaultdict[Place, set[str]](set)
    for place, members in everyone.items():
        names_in[place].update(node.name for node in members)
    for slot in kept:
        names_in[slot.place].update([slot.node] if not machines or slot.node in machines else [])

    def in_service(name: str) -> bool:
        return not machines or (name in machines and name not in resting)

    cliques = {place: [n for n in everyone[place] if in_service(n.name)] for place in everyone}
    cliques = {place: members for place, members in cliques.items() if members}
    absent = [slot for slot in kept if in_service(slot.node)]
    found, astray = _problems(cliques, absent)
    members = [node for place in cliques for node in cliques[place]]
    titles = {n.place.domain: title for n in members if (title := text(n.report, "domain_name"))}
    described = []
    for place, rack_name in _rack_names(names_in).items():
        its_nodes = cliques.get(place, [])
        usable, gaps = verdict.usable([node for node in its_nodes if node.clique != ""])
        usable = [name for name in usable if name not in astray]
        cordoned = [n.name for n in its_nodes if machines.get(n.name, Machine()).cordoned]
        largest, certain = fit.largest_linked([n for n in usable if n not in cordoned], gaps)
        if not certain:
            cause = f"the search was cut short: over {len(largest)} nodes may fit in {rack_name}"
            found[place].append(Problem(verdict.UNCHECKED, cause))
        clique = {
            **place.as_json(),
            "domain_name": domain_names.get(place.domain) or titles.get(place.domain),
            "name": rack_name,
            "healthy": all(each.code == verdict.UNCHECKED for each in found[place]),
            "largest_job": largest,
            "nodes": [_describe(node, node.name in usable) for node in its_nodes],
            "absent": [{"node": s.node, "slot": s.slot} for s in absent if s.place == place],
            "cordoned": cordoned,
            "maintenance": sorted(names_in[place] & resting),
        }
        described.append(clique)
    placed = [(place, each) for place in sorted(found) for each in found[place]]
    return {
        "ready": bool(members) and all(node.ready for node in members),
        **_sort_out([*complaints.items(), *placed]),
        "cliques": sorted(described, key=_worst_first),
    }


def _problems(
    cliques: Cliques, absent: list[KeptSlot]
) -> tuple[dict[Place, list[Problem]], set[str]]:
    """Those of each clique; and the nodes that have strayed into a clique of their own."""
    found, astray = defaultdict[Place, list[Problem]](list), set[str]()
    for place, members in cliques.items():
        # No job spans nodes that have no fabric, so each of those is judged alone.
        alone = [[node] for node in members if node.clique == ""]
        for group in ([node for node in members if node.clique != ""], *alone):
            found[place] += verdict.judge(group)
    for place, problem in absences.judge(cliques, absent):
        found[place].append(problem)
        astray.update(problem.nodes if problem.blocks else ())
    return found, astray


def _sort_out(found: Iterable[tuple[Place, Problem]]) -> Json:
    """What could not be checked is told, but is no problem."""
    lists: Json = {"problems": [], "unchecked": []}
    for place, each in found:
        entry = {**place.as_json(), "nodes": [*each.nodes], **each.as_json(), "blocks": each.blocks}
        lists["unchecked" if each.code == verdict.UNCHECKED else "problems"].append(entry)
    return lists


def _worst_first(clique: Json) -> tuple[bool, int, str]:
    expected = len(clique["nodes"] + clique["absent"]) if clique["clique"] else 0
    return clique["healthy"], len(clique["largest_job"]) - expected, clique["name"]


def _rack_names(nodes_in: Mapping[Place, set[str]]) -> dict[Place, str]:
    """Their nodes' common prefix, as "r12" for r12-t01 and r12-t02; or else "first..last"."""
    nodes = {place: sorted(names) for place, names in sorted(nodes_in.items()) if names}
    prefixes = [re.sub(r"[-_.]*[^-_.]*$", "", absences.common_prefix(n)) for n in nodes.values()]
    uses, names = Counter(prefixes), {}
    for (place, its_nodes), prefix in zip(nodes.items(), prefixes, strict=True):
        span = "..".join(dict.fromkeys([its_nodes[0], its_nodes[-1]]))
        names[place] = prefix if prefix and uses[prefix] == 1 else span
    return names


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


def of_clique(whole: Json, wanted: str) -> Json:
    """Only the clique with this ID or name, or else those whose IDs begin so."""
    cliques = [each for each in whole["cliques"] if wanted in (each["clique"], each["name"])]
    cliques = cliques or [c for c in whole["cliques"] if (c["clique"] or "none").startswith(wanted)]
    if not cliques or not wanted:
        fix = f"give one of {listed([each['name'] for each in whole['cliques']], 8)}"
        raise ImexdError("no-such-clique", f"no clique is called {one_line(wanted, 80)!r}", fix)
    ids, nodes = {each["clique"] for each in cliques}, [n for c in cliques for n in c["nodes"]]
    lists = {key: value for key, value in whole.items() if key in ("problems", "unchecked")}
    return {
        "ready": bool(nodes) and all(node["ready"] for node in nodes),
        **{key: [each for each in value if each["clique"] in ids] for key, value in lists.items()},
        "cliques": cliques,
    }


def fits(whole: Json, size: int) -> list[Json]:
    """The tightest fit comes first, which leaves whole racks for larger jobs."""
    roomy = [c for c in whole["cliques"] if c["clique"] and len(c["largest_job"]) >= size]
    return [
        {"clique": each["clique"], "name": each["name"], "nodes": each["largest_job"][:size]}
        for each in sorted(roomy, key=lambda each: len(each["largest_job"]))
    ]


def of_job(whole: Json, cliques: Cliques, names: Sequence[str]) -> Json:
    """Only the nodes of these names, judged as one job."""
    shown = {node["node"] for clique in whole["cliques"] for node in clique["nodes"]}
    named = [
        [n for n in members if n.name in names and n.name in shown] for members in cliques.values()
    ]
    # A node can be in several of NVIDIA's ComputeDomains. The one with most of the job counts.
    job = {node.name: node for members in sorted(named, key=len) for node in members}
    found = _sort_out(
        (job[each.nodes[0]].place, each)
        for each in verdict.judge([job[n] for n in names if n in job])
    )
    for name in (name for name in names if name not in job):
        problem = Problem(NOT_A_MEMBER, "imexd knows no such node", "check the name", (name,), True)
        if any(name in clique["maintenance"] for clique in whole["cliques"]):
            problem = Problem(
                "node-absent", f"it has the label {MAINTENANCE_LABEL}", "", (name,), True
            )
        told = [each for each in whole["problems"] if name in each["nodes"]]
        entry = [*told, *_sort_out([(Place(), problem)])["problems"]][0]
        found["problems"].append(entry | {"nodes": [name], "blocks": True})
    narrowed = [
        clique
        | {key: [n for n in clique[key] if n["node"] in names] for key in ("nodes", "absent")}
        for clique in whole["cliques"]
    ]
    return {
        "ready": all(name in job and job[name].ready for name in names),
        "job": {"nodes": names, "can_run": not any(each["blocks"] for each in found["problems"])},
        **found,
        "cliques": [clique for clique in narrowed if clique["nodes"] or clique["absent"]],
    }
