"""`python -m benchmarks.verify [RANKS]`: time `imexd verify` over the stand-in libcuda.

Every rank has 4 GPUs and runs on this machine, beside its simulated IMEX.
"""

import contextlib
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.nodes import Fleet
from tests.verify import stand_in

RUNS = 5


def cpu_of_children():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main(size=18):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Fleet(Path(folder))) as fleet,
        stand_in.Ranks(fleet.with_given_file(size), stand_in.build(Path(folder))) as ranks,
    ):
        ranks.start_imex(*ranks.nodes)
        ranks.wait_for_links()
        load, times, cpu = os.getloadavg()[0], [], cpu_of_children()
        for _ in range(RUNS):
            started = time.monotonic()
            result = stand_in.agreed(ranks.start_all())
            times.append(time.monotonic() - started)
            assert result["passed"], result
        cpu = (cpu_of_children() - cpu) / RUNS
    print(
        f"{size} ranks: median {statistics.median(times):.1f} s "
        f"({min(times):.1f} to {max(times):.1f}, {RUNS} runs), {cpu:.1f} s of CPU a run, "
        f"{len(os.sched_getaffinity(0))} cores, load {load:.1f} before"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
