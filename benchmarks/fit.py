"""CPU time of `imexd domain --fit`'s search on hard matrices of 72 nodes: python -m benchmarks.fit

Links are cut at random, or in ring patterns, which give the search no node to start from.
"""

import random
import time
from itertools import combinations

from imexd.report.domain.fit import largest_linked

NAMES = [str(number) for number in range(72)]


def at_random(chance):
    share = chance.uniform(0.02, 0.5)
    return [pair for pair in combinations(NAMES, 2) if chance.random() < share]


def in_rings(chance):
    steps = chance.sample(range(1, 36), chance.randrange(2, 8))
    return [(NAMES[n], NAMES[(n + step) % 72]) for step in steps for n in range(72)]


def measure(gaps):
    began = time.process_time()
    _, certain = largest_linked(NAMES, gaps)
    return time.process_time() - began, certain


if __name__ == "__main__":
    for cut in (at_random, in_rings):
        chance = random.Random(0)
        results = sorted(measure(cut(chance)) for _ in range(100))
        short = sum(not certain for _, certain in results)
        median, worst = results[50][0], results[-1][0]
        print(
            f"{cut.__name__}: median {median:.3f} s, worst {worst:.2f} s, {short} of 100 cut short"
        )
