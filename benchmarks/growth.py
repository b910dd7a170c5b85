"""Whether long-lived processes grow: a series of samples, and its slope."""

import contextlib
import time
from collections import defaultdict
from statistics import linear_regression, median
from typing import NamedTuple

from tabulate import tabulate

from benchmarks import meters

PARTS = 6
# In a shorter run, the first use of each code path passes for growth.
SHORTEST_RUN_TO_JUDGE = 1800
MOST_MIB_AN_HOUR = 0.5
MOST_DESCRIPTORS = 4  # the client opens up to four connections, as it needs them


class Sample(NamedTuple):
    at: float
    rss: float
    anonymous: float  # unlike RSS, it does not move with the page cache
    descriptors: int


def _slope(samples):
    return linear_regression([s.at / 3600 for s in samples], [s.anonymous for s in samples]).slope


class Growth:
    def __init__(self, pids, csv):
        self._pids, self._csv, self._began = pids, csv, time.monotonic()
        self._series = defaultdict(list)
        csv.write_text(f"process,{','.join(Sample._fields)}\n")

    def sample(self):
        for name, pid in self._pids.items():
            with contextlib.suppress(OSError, IndexError), self._csv.open("a") as file:
                sizes = (meters.memory_mib(pid, line) for line in ("Rss", "Anonymous"))
                sample = Sample(time.monotonic() - self._began, *sizes, meters.open_files(pid))
                self._series[name].append(sample)
                print(name, *(round(value, 3) for value in sample), sep=",", file=file)

    def report(self):
        """Print the series, and return the processes that still grew in its second half."""
        rows, growing = [], []
        for name, samples in self._series.items():
            if (count := len(samples)) < PARTS:
                continue
            parts = [samples[n * count // PARTS : (n + 1) * count // PARTS] for n in range(PARTS)]
            sizes = [median(sample.anonymous for sample in part) for part in parts]
            # The fewest, since a call holds some.
            first, last = (min(sample.descriptors for sample in parts[n]) for n in (0, -1))
            slopes = _slope(samples[: count // 2]), _slope(samples[count // 2 :])
            rows.append([name, *sizes, *slopes, samples[-1].rss, f"{first}, {last}"])
            grows = slopes[1] > MOST_MIB_AN_HOUR or last - first > MOST_DESCRIPTORS
            growing += [name] * (grows and samples[-1].at >= SHORTEST_RUN_TO_JUDGE)
        heads = ["Anonymous MiB", *(f"{n + 1}/{PARTS}" for n in range(PARTS))]
        heads += ["MiB/h, 1st half", "MiB/h, 2nd half", "Last RSS", "Descriptors, first and last"]
        print(tabulate(rows, heads, "github", floatfmt=".2f"))
        return growing
