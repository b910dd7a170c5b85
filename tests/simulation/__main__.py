"""`make simulate`."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter

from tests.simulation import episode
from tests.simulation.episode import FAULTS_AN_EPISODE


def main():
    parser = argparse.ArgumentParser(prog="make simulate", description=episode.__doc__)
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode")
    parser.add_argument("--lines", type=int, default=30, help="of a failure's trace")
    options = parser.parse_args()
    counts = range(options.faults, 0, -FAULTS_AN_EPISODE)
    work = [(options.seed + n, min(left, FAULTS_AN_EPISODE)) for n, left in enumerate(counts)]
    began = time.monotonic()
    with multiprocessing.Pool() as pool:
        results = pool.starmap(episode.run, work, chunksize=1)
    took, failures = time.monotonic() - began, [each for each in results if each.violation]

    for failure in failures[1:]:
        print(
            f"Seed {failure.seed} ({failure.source}): {failure.violation.strip().splitlines()[-1]}"
        )
    if failures:
        print(episode.report(episode.shortest(failures[0]), options.lines))
    faults = sum((each.faults for each in results), Counter())
    hours = sum(each.seconds for each in results) / 3600
    print(
        f"{faults.total():,} faults of {len(faults)} kinds in {len(results):,} racks, over "
        f"{hours:.1f} virtual hours, in {took:.0f} s: {len(failures)} violations"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
