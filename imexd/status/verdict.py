"""Whether a job can run on some nodes, and what keeps it off them. No I/O, and no clock."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from imexd.common.problem import Problem
from imexd.common.text import listed
from imexd.nvidia.imex import links
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import Link
from imexd.status.model import Phase, Status
from imexd.status.nodes import NO_READING, NodeState, from_status

UNCHECKED = "unchecked"  # the code of what could not be looked at, which blocks nothing
# If the two ends of a link give different causes, the one that is first here says most.
_FAULTS = Link.VERSION, Link.AUTHENTICATION, Link.NODES_FILE, Link.UNREACHABLE, Link.DOWN

Pair = tuple[str, str]


def judge(nodes: Sequence[NodeState]) -> list[Problem]:
    """All that is wrong for a job on these nodes. It can run if no problem `blocks`."""
    found = [replace(each, nodes=(node.name,)) for node in nodes for each in node.problems]
    found += _splits(nodes)
    broken: dict[Pair, Link] = {}
    by_terms, unseen = set[str](), set[str]()
    for one, other in combinations([node for node in nodes if node.imex_up], 2):
        if _are_apart(one, other) or (link := _link(one, other)) is Link.CONNECTED:
            continue
        if link is None:
            unseen |= {each.name for each in (one, other) if not each.unchecked}
        elif differing := {k for k, v in one.terms.items() if other.terms.get(k, v) != v}:
            by_terms |= differing
        else:
            broken[one.name, other.name] = link
    found += _differing_terms(nodes, by_terms)
    found += _blame({node.name: node for node in nodes}, broken)
    return [*found, *_unchecked(nodes, unseen)]


def is_usable(status: Status, *, was_usable: bool = True) -> bool:
    """Whether to send jobs to this node: nothing blocks it, and it reaches half of its live peers.

    A link that IMEX may still reconnect keeps a node usable, but does not make it so.
    """
    peers = status["peers"]
    if peers and all(peer["link"] == Link.UNKNOWN for peer in peers):
        return False
    live = [peer for peer in peers if peer["serving"] or peer["state"] == READY]
    unlinked = [peer for peer in live if peer["link"] != Link.CONNECTED]
    lost = sum(not (was_usable and peer["reconnecting"]) for peer in unlinked)
    return _can_take_jobs(from_status({**status, "incidents": []}), lost, len(live))


def _can_take_jobs(node: NodeState, lost: int, live_peers: int) -> bool:
    blocked = any(problem.blocks for problem in node.problems)
    return node.ready and node.phase != Phase.NO_FABRIC and not blocked and 2 * lost <= live_peers


def usable(nodes: Sequence[NodeState]) -> tuple[list[str], list[Pair]]:
    """`is_usable` for all members of a clique at once; and the pairs that no job can span."""
    live = [node for node in nodes if node.imex_up]
    gaps, lost = [], Counter[str]()
    for one, other in combinations(live, 2):
        link = Link.UNREACHABLE if _are_apart(one, other) else _link(one, other)
        if link not in (Link.CONNECTED, None):
            gaps.append(pair := (one.name, other.name))
            lost.update(pair if link is not Link.UNKNOWN else ())  # it may be reconnecting
    return [n.name for n in live if _can_take_jobs(n, lost[n.name], len(live) - 1)], gaps


def _link(one: NodeState, other: NodeState) -> Link | None:
    """A link works if one end says so, and the other does not deny it."""
    said = one.link_to(other), other.link_to(one)
    if said[0] is said[1]:
        return said[0]
    return next((link for link in (*_FAULTS, Link.CONNECTED, Link.UNKNOWN) if link in said), None)


def _are_apart(one: NodeState, other: NodeState) -> bool:
    """IMEX links nodes over TCP, so a link does not show that they share an NVLink fabric."""
    if one.clique is None or other.clique is None:
        return "" in (one.clique, other.clique)
    return not one.clique or (one.clique, one.domain) != (other.clique, other.domain)


def _minorities(
    nodes: Sequence[NodeState], value_of: Callable[[NodeState], str | None]
) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """For each value but the commonest: its nodes, the value, and "USUAL on those others"."""
    camps = defaultdict(list)
    for node in nodes:
        if value := value_of(node):
            camps[value].append(node.name)
    by_size = sorted(camps, key=lambda value: -len(camps[value]))
    for value in by_size[1:]:
        yield tuple(camps[value]), value, f"{by_size[0]} on {listed(camps[by_size[0]])}"


def _splits(nodes: Sequence[NodeState]) -> Iterator[Problem]:
    if nodes[1:] and (alone := tuple(node.name for node in nodes if node.clique == "")):
        cause = "there is no multi-node NVLink fabric there, and the job has other nodes"
        yield Problem("clique-split", cause, "run the job on nodes of one clique", alone, True)
    for names, clique, usual in _minorities(nodes, lambda node: node.clique):
        cause = f"the NVLink clique is {clique} there, but {usual}"
        fix = "keep a job and a nodes file within one rack; if this is one, check its partitions"
        yield Problem("clique-split", cause, fix, names, True)
    for names, domain, usual in _minorities(nodes, lambda node: node.domain):
        cause = f"the domain is {domain} there, but {usual}"
        yield Problem("domain-split", cause, "give their pods the same domain label", names, True)


def _differing_terms(nodes: Sequence[NodeState], breaking_links: set[str]) -> Iterator[Problem]:
    for key in sorted({key for node in nodes for key in node.terms}):

        def setting(node: NodeState, key: str = key) -> str | None:
            return (node.terms[key] or "empty") if key in node.terms else None

        for names, value, usual in _minorities(nodes, setting):
            cause = f"{key} is {value} there, but {usual}"
            fix = f"give the whole clique one {key}; restarting IMEX for it ends the jobs there"
            yield Problem("setting-differs", cause, fix, names, key in breaking_links)


def _blame(nodes: dict[str, NodeState], broken: dict[Pair, Link]) -> Iterator[Problem]:
    """One problem for the node that many broken links have in common, not one for each link."""
    for link in sorted(set(broken.values())):
        missed: dict[str, set[str]] = defaultdict(set)
        for one, other in (pair for pair, fault in broken.items() if fault is link):
            missed[one].add(other)
            missed[other].add(one)
        while any(missed.values()):
            culprit = max(sorted(missed), key=lambda n: (len(missed[n]), bool(nodes[n].unchecked)))
            others = sorted(missed.pop(culprit))
            for name in others:
                missed[name].remove(culprit)
            yield _link_problem(link, nodes[culprit], [nodes[name] for name in others])


def _link_problem(link: Link, culprit: NodeState, others: list[NodeState]) -> Problem:
    name, them = culprit.name, listed([node.name for node in others])
    versions = listed(sorted({node.version or "unknown" for node in others}))
    cause = {
        Link.UNREACHABLE: f"{name} has no link to {them}, although both sides are READY",
        Link.VERSION: f"{name} runs IMEX {culprit.version or 'of another version'}, "
        f"and is refused by {them} ({versions})",
        Link.NODES_FILE: f"{name} holds another nodes file than {them}",
        Link.AUTHENTICATION: f"authentication fails between {name} and {them}",
        Link.DOWN: f"IMEX does not answer between {name} and {them}",
        Link.UNKNOWN: f"no fresh reading shows a link between {name} and {them}",
    }[link]
    blamed = (name,) if others[1:] else tuple(sorted([name, others[0].name]))
    return replace(links.fault(link, [name]) or NO_READING, cause=cause, nodes=blamed, blocks=True)


def _unchecked(nodes: Sequence[NodeState], unseen_links: set[str]) -> Iterator[Problem]:
    by_cause = defaultdict(list)
    for node in nodes:
        if node.unchecked and node.imex_up:
            what = "GPUs and channel" if node.clique else "clique, GPUs and channel"
            by_cause[f"{what} are unchecked: {node.unchecked}"].append(node.name)
        elif node.name in unseen_links:
            by_cause["some links are unchecked: neither end reports them"].append(node.name)
    for cause, names in by_cause.items():
        yield Problem(UNCHECKED, cause, "", tuple(names))
