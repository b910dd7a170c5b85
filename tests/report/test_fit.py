"""The largest set of nodes that are all linked."""

import random
from itertools import combinations

from imexd.report.domain import fit


def is_linked(nodes, gaps):
    return not gaps & set(combinations(nodes, 2))


def random_rack(chance, size, share):
    names = [f"n{n:02}" for n in range(size)]
    return names, {pair for pair in combinations(names, 2) if chance.random() < share}


def test_no_larger_set_exists():
    chance = random.Random(0)
    for _ in range(300):
        names, gaps = random_rack(chance, chance.randrange(15), chance.random() * 0.6)
        found, certain = fit.largest_linked(names, gaps)

        assert (certain, is_linked(found, gaps)) == (True, True)
        assert not any(is_linked(more, gaps) for more in combinations(names, len(found) + 1))


def test_a_search_that_is_cut_short_says_so_and_still_gives_linked_nodes(monkeypatch):
    names, gaps = random_rack(random.Random(0), 72, 0.12)
    assert fit.largest_linked(names, gaps)[1]

    monkeypatch.setattr(fit, "MOST_STEPS", 100)
    found, certain = fit.largest_linked(names, gaps)
    assert (certain, is_linked(found, gaps), len(found) > 10) == (False, True, True)
