"""`make mutants`: have mutmut change imexd/policy/, and count the changes that a test notices.

pyproject.toml names the tests. Results are kept in .cache/mutants, so a run that is cut short goes
on where it was. `.venv/bin/mutmut show NAME` prints a survivor's change.
"""

import argparse
import os
import random
import subprocess
import sys
from collections import Counter

MUTMUT = sys.executable, "-m", "mutmut"
_SMALLEST = "imexd.policy.seen.*"
# A mutant that loops for ever is noticed. One that no test reaches is not.
_NOTICED, _UNTRIED = ("killed", "timeout"), ("not checked", "check was interrupted by user")


def results():
    command = *MUTMUT, "results", "--all", "true"
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return dict(line.strip().split(": ") for line in lines if line.startswith("    "))


def run(names, processes):
    subprocess.run([*MUTMUT, "run", "--max-children", str(processes), *names], check=True)


def main():
    parser = argparse.ArgumentParser(prog="make mutants", description=__doc__)
    parser.add_argument("--sample", type=int, help="try only so many, drawn with a fixed seed")
    parser.add_argument("--again", action="store_true", help="try the survivors again")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()

    run([_SMALLEST], options.processes)  # mutmut makes its mutants only as part of a run
    known = results()
    chosen = sorted(known, key=lambda name: random.Random(name).random())[: options.sample]
    if options.again:
        wanted = [name for name in chosen if known[name] not in _NOTICED]
    else:
        wanted = [name for name in chosen if known[name] in _UNTRIED]
    if wanted:
        run(wanted, options.processes)

    known = results()
    survivors = sorted(name for name in chosen if known[name] not in _NOTICED)
    print(*(f"{known[name]}: {name}" for name in survivors), sep="\n")
    noticed, counts = len(chosen) - len(survivors), Counter(known[name] for name in chosen)
    print(f"{len(chosen)} of {len(known)} mutants tried: {dict(counts)}")
    print(f"Score: {noticed} noticed, {noticed / len(chosen):.1%}")


if __name__ == "__main__":
    main()
