"""`make simulate`."""

import argparse
import functools
import multiprocessing
import os
import sys
import time
from collections import Counter

from tests.simulation import episode
from tests.simulation.episode import FAULTS_AN_EPISODE
from tests.simulation.faults import FAULTS


def options_given():
    parser = argparse.ArgumentParser(prog="make simulate", description=episode.__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=100_000, help=f"{FAULTS_AN_EPISODE} to a seed")
    add("--seed", type=int, default=0, help="the first")
    add("--minutes", type=float, help="stop after this long, and say at which seed to go on")
    add("--only", nargs="+", default=(), choices=FAULTS, metavar="KIND", help="of faults.py")
    add("--processes", type=int, default=os.cpu_count())
    add("--lines", type=int, default=30, help="of the first violation's trace")
    return parser.parse_args()


def main():
    options, began = options_given(), time.monotonic()
    seeds = range(options.seed, options.seed - (-options.faults // FAULTS_AN_EPISODE))
    only = "".join(f" {word}" for word in ("--only", *options.only) if options.only)
    faults, jobs, seconds, violations = Counter(), 0, 0, 0
    with multiprocessing.Pool(options.processes) as pool:
        for result in pool.imap(functools.partial(episode.run, only=options.only), seeds):
            faults += result.faults
            jobs, seconds = jobs + result.jobs, seconds + result.seconds
            if result.violation:
                print(episode.report(result, 1 if violations else options.lines))
                replay = f"--seed {result.seed} --faults {FAULTS_AN_EPISODE}{only}"
                print(f'Replay: make simulate ARGS="{replay}"\n', flush=True)
                violations += 1
            if options.minutes and time.monotonic() > began + 60 * options.minutes:
                break
    print(
        f"Seeds {options.seed} to {result.seed}: {faults.total():,} faults of {len(faults)} kinds "
        f"and {jobs:,} jobs, over {seconds / 3600:.1f} virtual hours, "
        f"in {time.monotonic() - began:.0f} s: {violations} violations"
    )
    if result.seed != seeds[-1]:
        print(f"To go on: --seed {result.seed + 1}")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
