"""The time of `imexd verify` over the stand-in libcuda.

Every rank has 4 GPUs and runs on this machine, beside its simulated IMEX.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.nodes import Fleet
from tests.verify import stand_in

RUNS = 3


def seconds(size):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Fleet(Path(folder))) as fleet,
        stand_in.Ranks(fleet.with_given_file(size), stand_in.build(Path(folder))) as ranks,
    ):
        ranks.start_imex(*ranks.nodes)
        ranks.wait_for_links()
        times = []
        for _ in range(RUNS):
            started = time.monotonic()
            result = stand_in.agreed(ranks.start_all())
            times.append(time.monotonic() - started)
            assert result["passed"], result
    return statistics.median(times)
