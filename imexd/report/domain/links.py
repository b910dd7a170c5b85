"""From every node's links to a few findings, each about the node that is to blame."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from imexd.common.problem import Problem
from imexd.common.text import counted, listed
from imexd.nvidia.imex import links
from imexd.nvidia.imex.links import Link
from imexd.report.domain.nodes import NO_REPORT, Finding, NodeState

_BY_TELLING: list[str] = [
    Link.VERSION,
    Link.AUTHENTICATION,
    Link.NODES_FILE,
    Link.UNREACHABLE,
    Link.DOWN,
]
_Pairs = dict[frozenset[str], str]  # two nodes -> what is wrong between them


def judge(members: list[NodeState]) -> list[Finding]:
    """Also corrects what the members say of themselves, where their peers know better."""
    found = list(_silent(members))
    _check_unsupervised(members)
    pairs = _broken_pairs(members)
    by_name = {node.name: node for node in members}
    linked = sum(node.ready or bool(node.links) for node in members if node.phase != "silent") - 1
    for name, lost in Counter(name for pair in pairs for name in pair).items():
        by_name[name].usable &= 2 * lost <= linked
    found += _differing_terms(members)
    explained = [pair for pair in pairs if _terms_differ(*map(by_name.__getitem__, pair))]
    found += _blame(by_name, {pair: pairs[pair] for pair in pairs.keys() - set(explained)})
    for name in {name for finding in found for name in finding.nodes}:
        # Its own sentence would tell of the same fault again.
        by_name[name].problems = [each for each in by_name[name].problems if each.code != "cut-off"]
    return found


def _silent(members: list[NodeState]) -> Iterator[Finding]:
    """Nothing is written on a timer, so a dead node shows only in not knowing what its peers do."""
    by_slot = {node.slot: node for node in members if node.ready and node.report}
    missed_by = defaultdict(list)
    for node in members:
        for slot, link in node.links.items():
            if link in (Link.UNREACHABLE, Link.DOWN) and (peer := by_slot.get(slot)):
                unaware = node.slot is None or peer.links.get(node.slot) not in _BY_TELLING
                if unaware and peer.reported_at < node.reported_at:
                    missed_by[slot].append(node)
    witnesses = sum(bool(node.links) and node.slot not in missed_by for node in members)
    for slot, peers in missed_by.items():
        if 2 * len(peers) > witnesses:
            node = by_slot[slot]
            at = time.localtime(min(max(node.reported_at, 0), 2**37))
            node.phase, node.usable, node.links = "silent", False, {}
            problem = Problem(
                "node-silent",
                f"it is silent: {counted(len(peers), 'peer')} lost the link to it, and its own "
                f"report is older than that, from {time.strftime('%Y-%m-%d %H:%M:%S %Z', at)}",
                "check that the node has power and network; its pod's status may be out of date",
            )
            yield Finding([node.name], problem)


def _check_unsupervised(members: list[NodeState]) -> None:
    """Nobody restarts an IMEX that ends while its supervisor is down, and only its peers know."""
    for node in members:
        if node.phase == "unsupervised" and node.pod.name and node.slot is not None:
            said = [peer.links[node.slot] for peer in members if node.slot in peer.links]
            if 2 * said.count(Link.CONNECTED) < len(said):
                cause = "its supervisor is down, and its peers have lost their links to its IMEX"
                node.problems[0] = Problem("supervisor-down", cause, node.problems[0].fix)


def _broken_pairs(members: list[NodeState]) -> _Pairs:
    """Each pair of nodes without a link, once, under the most telling cause that either gives."""
    # A node that is down has its own sentence, which explains every link to it.
    by_slot = {n.slot: n for n in members if (n.ready or n.links) and n.phase != "silent"}
    causes: dict[frozenset[str], list[str]] = defaultdict(list)
    for node in members:
        for slot, link in node.links.items():
            if link in _BY_TELLING and (peer := by_slot.get(slot)) and peer is not node:
                outdated = link == Link.DOWN and peer.pod.serving
                if outdated and (node.slot is None or peer.links.get(node.slot) not in _BY_TELLING):
                    continue  # the peer has come back since, and misses nothing itself
                pair = frozenset((node.name, peer.name))
                causes[pair].append(Link.UNREACHABLE if outdated else link)
    return {pair: min(said, key=_BY_TELLING.index) for pair, said in causes.items()}


def _terms_differ(one: NodeState, other: NodeState) -> bool:
    ours, theirs = (node.report.get("terms") for node in (one, other))
    if ours == theirs:
        return False
    theirs = other.said("terms")
    return any(theirs.get(key, value) != value for key, value in one.said("terms").items())


def _differing_terms(members: list[NodeState]) -> Iterator[Finding]:
    camps: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in members:
        for key, value in node.said("terms").items():
            camps[key][value].append(node.name)
    for key, by_value in camps.items():
        (usual, most), *others = sorted(by_value.items(), key=lambda camp: -len(camp[1]))
        for value, names in others:
            problem = Problem(
                "setting-differs",
                f"{key} is {value} there, but {usual} on {listed(sorted(most))}",
                f"give the whole clique one {key}, and restart IMEX where it changes",
            )
            yield Finding(sorted(names), problem)


def _blame(by_name: dict[str, NodeState], broken: _Pairs) -> Iterator[Finding]:
    for link in sorted(set(broken.values())):
        missed: dict[str, set[str]] = defaultdict(set)
        for one, other in (pair for pair, said in broken.items() if said == link):
            missed[one].add(other)
            missed[other].add(one)
        while any(missed.values()):
            # The node that most broken links have in common; on a tie, one without a report.
            culprit = max(
                sorted(missed), key=lambda n: (len(missed[n]), by_name[n].phase == NO_REPORT)
            )
            others = sorted(missed.pop(culprit))
            for name in others:
                missed[name].remove(culprit)
            if problem := _link_problem(Link(link), by_name[culprit], [by_name[n] for n in others]):
                yield Finding([culprit] if others[1:] else [culprit, *others], problem)


def _link_problem(link: Link, culprit: NodeState, others: list[NodeState]) -> Problem | None:
    if not (fault := links.fault(link, [culprit.name])):
        return None
    them = listed([node.name for node in others])
    versions = listed(sorted({node.pod.version or "unknown" for node in others}))
    cause = {
        Link.UNREACHABLE: f"{culprit.name} has no link to {them}, although both sides are READY",
        Link.VERSION: f"{culprit.name} runs IMEX {culprit.pod.version or 'of another version'}, "
        f"and is refused by {them} ({versions})",
        Link.NODES_FILE: f"{culprit.name} holds another nodes file than {them}",
        Link.AUTHENTICATION: f"authentication fails between {culprit.name} and {them}",
        Link.DOWN: f"IMEX does not answer between {culprit.name} and {them}",
    }[link]
    return Problem(fault.code, cause, fault.fix)
