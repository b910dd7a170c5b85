"""The largest set of nodes that are all linked to each other.

That is a maximum independent set in the graph of missing links. Sets of nodes are bit masks.
"""

from collections.abc import Iterable, Iterator, Sequence

# The problem is NP-hard. After this many steps, the best set that has been found is given.
MOST_STEPS = 1_000_000


def largest_linked(names: Sequence[str], gaps: Iterable[tuple[str, str]]) -> tuple[list[str], bool]:
    """Such nodes, in the order of `names`, and whether it is certain that no larger set exists."""
    unlinked: dict[str, set[str]] = {name: set() for name in names}
    for one, other in gaps:
        if one in unlinked and other in unlinked:
            unlinked[one].add(other)
            unlinked[other].add(one)
    order = sorted(names, key=lambda name: len(unlinked[name]))
    bit = {name: 1 << place for place, name in enumerate(order)}
    search = _Search({bit[name]: sum(map(bit.__getitem__, unlinked[name])) for name in order})
    best = search.best_of(sum(bit.values()), 0)
    return [name for name in names if best & bit[name]], search.steps <= MOST_STEPS


def _each(nodes: int) -> Iterator[int]:
    while nodes:
        yield (node := nodes & -nodes)
        nodes ^= node


class _Search:
    def __init__(self, unlinked: dict[int, int]) -> None:
        self._unlinked, self.steps = unlinked, 0
        self._solved: dict[int, tuple[int, int]] = {}  # nodes -> their `to_beat`, and the result

    def best_of(self, nodes: int, to_beat: int) -> int:
        """The largest linked set among `nodes`, or any linked set if none has over `to_beat`."""
        sure, nodes = self._take_sure_ones(nodes)
        to_beat -= sure.bit_count()
        then, best = self._solved.get(nodes, (nodes.bit_count(), 0))
        if best.bit_count() <= then and to_beat < then:
            self._solved[nodes] = to_beat, (best := self._search(nodes, to_beat))
        return sure | best

    def _search(self, nodes: int, to_beat: int) -> int:
        if (part := self._joined_by_gaps(nodes)) != nodes:
            first = self.best_of(part, 0)
            return first | self.best_of(nodes ^ part, to_beat - first.bit_count())
        best = 0
        for node, bound in reversed(self._bounds(nodes)):
            if bound <= to_beat or (best and self.steps > MOST_STEPS):
                break
            nodes ^= node
            found = node | self.best_of(nodes & ~self._unlinked[node], to_beat - 1)
            best = max(best, found, key=int.bit_count)
            to_beat = max(to_beat, best.bit_count())
        return best

    def _take_sure_ones(self, nodes: int) -> tuple[int, int]:
        """Split off the nodes that miss one other at most: each is in some largest set."""
        sure, before = 0, -1
        while nodes != before:
            before = nodes
            self.steps += nodes.bit_count()
            for node in _each(nodes):
                if node & nodes and (self._unlinked[node] & nodes).bit_count() <= 1:
                    sure |= node
                    nodes &= ~(node | self._unlinked[node])
        return sure, nodes

    def _joined_by_gaps(self, nodes: int) -> int:
        """The part around the first node that shares no gap with the rest, and is solved alone."""
        part = new = nodes & -nodes
        while new:
            reached = 0
            for node in _each(new):
                reached |= self._unlinked[node]
            new = reached & nodes & ~part
            part |= new
        return part

    def _bounds(self, nodes: int) -> list[tuple[int, int]]:
        """Each node, with a limit on the size of a set of it and those before it.

        The nodes are put in groups that have no link within them. A set has one of each at most.
        """
        bounds, groups = [], 0
        while group := nodes:
            groups += 1
            while node := group & -group:
                bounds.append((node, groups))
                nodes ^= node
                group &= self._unlinked[node]
        return bounds
