"""`make bench`: print the figures of docs/performance.md, in about eight minutes."""

import argparse
import compileall
import contextlib
import os
import platform
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks import observe, verify
from benchmarks.contenders import Image, contenders
from benchmarks.rack_run import RackRun
from benchmarks.survival import kill_supervisors
from tests.support.cluster import Cluster
from tests.support.tools import ROOT

PARTS = ("idle", "probe", "crash", "replace", "hang", "survive", "verify")
ROWS = {
    "start": "A rack starts, until files are right and IMEX runs, s",
    "replace": "A pod replaced, until all files are right, ms",
    "requests": "API requests to form a rack",
    "conflicts": "Conflicts among them",
    "idle requests": "API requests of an idle rack, in its first minute",
    "memory": "Memory, with the holder and shared pages once, MiB",
    "holder memory": "The holder's own RSS, MiB",
    "idle": "Idle CPU with child calls, millicores",
    "idle calls": "The calls' part",
    "holder idle": "The holder's part",
    "observe": "Idle CPU of `imexd observe` with child calls, millicores",
    "probe": "CPU for one `imexd probe` or `check`, ms",
    "probes": "The shipped probes of a ready node, millicores",
    "crash": "IMEX killed, until it is started again, ms",
    "hang unready": "IMEX hung, until not ready, s",
    "hang": "IMEX hung, until it is replaced, s",
    "up ready": "{kills} SIGKILLs of the supervisor: slowest time to ready, s",
    "up starts": "Starts of IMEX meanwhile",
    "up peers": "Peers that rewrote their hosts file",
    "down ready": "The same with the API server down: slowest time to ready, s",
    "down starts": "Starts of IMEX meanwhile",
    "verify": "`imexd verify` on every node at once, s",
}
# A new rack's first reports would slow the start of the next.
BETWEEN_RACKS = 5
# Longer than a report may wait, so that the last status patch of a formation is counted.
SETTLE = 15


class Bench:
    def __init__(self, cluster, options):
        self.cluster, self.options = cluster, options
        self.image = Image(cluster.folder)
        self.contenders = list(contenders(options.peer, under_driver=options.under_driver))
        self.figures = {contender.name: defaultdict(list) for contender in self.contenders}
        self.failed = False

    def take(self, run, measure, *arguments, prefix=""):
        """One measurement that fails costs only its own rows."""
        try:
            found = measure(run, *arguments)
        except Exception:
            traceback.print_exc()
            self.failed = True
            return
        print(f"{time.strftime('%T')} {run.contender.name}: {prefix}{found}", file=sys.stderr)
        for name, value in found.items():
            self.figures[run.contender.name][prefix + name] += [] if value is None else [value]

    def form(self, stack, number):
        runs = []
        for contender in self.contenders:
            folder = self.cluster.folder / f"{number}-{len(runs)}"
            run = RackRun(contender, self.cluster, folder, self.image, self.options.nodes)
            runs.append(stack.enter_context(contextlib.closing(run)))
        for run in runs:
            self.take(run, RackRun.form)
            time.sleep(SETTLE if run is runs[-1] else BETWEEN_RACKS)
        for run in runs:
            self.take(run, RackRun.requests)
        return runs

    def measure(self, runs):
        options, only = self.options, self.options.only
        if "idle" in only:  # CPU time, so the racks can idle side by side
            with ThreadPoolExecutor() as pool:
                for run in runs:
                    pool.submit(self.take, run, RackRun.idle, options.idle)
                pool.submit(self.take, runs[0], self.observe)
        for run in runs:
            self.take(run, RackRun.memory)
        for run in runs if "replace" in only else ():
            self.take(run, RackRun.replace, options.tries)
        runs = [run for run in runs if run.contender.supervises]
        for part, count in ("probe", 50), ("crash", options.tries):
            for run in runs if part in only else ():
                self.take(run, getattr(RackRun, part), count)
        with ThreadPoolExecutor() as pool:  # a hang is mostly a wait
            for run in runs if "hang" in only else ():
                pool.submit(self.take, run, RackRun.hang)
        if "survive" in only:
            self.take(runs[0], kill_supervisors, options.kills, prefix="up ")
            self.cluster.stop("kube-apiserver")
            self.take(runs[0], kill_supervisors, options.kills, prefix="down ")

    def observe(self, _):
        folder, options = self.cluster.folder / "observed", self.options
        return {"observe": observe.idle(folder, self.image, options.nodes, options.idle)}

    def verify(self, _):
        return {"verify": verify.seconds(self.options.nodes)}

    def run(self):
        for number in range(self.options.runs):
            with contextlib.ExitStack() as stack:
                runs = self.form(stack, number)
                if number == self.options.runs - 1:
                    self.measure(runs)
        if "verify" in self.options.only:
            self.take(runs[0], self.verify)

    def table(self):
        heads, rows = ["", *self.figures, *["imexd / Go"] * bool(self.options.peer)], []
        for name, title in ROWS.items():
            found = [figures[name] for figures in self.figures.values()]
            values = [median(each) if each[1:] else next(iter(each), "") for each in found]
            if self.options.peer:
                comparable = all(isinstance(v, int | float) and v for v in (values[0], values[-1]))
                values.append(values[0] / values[-1] if comparable else "")
            if any(found):
                rows.append([title.format(kills=self.options.kills), *map(cell, values)])
        return tabulate(rows, heads, "github", disable_numparse=True)


def cell(value):
    if not isinstance(value, float):
        return value
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peer", default=os.environ.get("GO_DAEMON"), help="NVIDIA's compute-domain-daemon")
    add("--under-driver", action="store_true", help="also run imexd as NVIDIA's driver would")
    add("--only", nargs="*", choices=PARTS, default=PARTS, help="what follows the racks' start")
    add("--nodes", type=int, default=18, choices=range(3, 19), metavar="3..18")
    add("--runs", type=int, default=3, help="racks to form for each supervisor")
    add("--idle", type=float, default=60, help="seconds; nvidia-smi runs once in 60")
    add("--tries", type=int, default=5, help="crashes, and replaced pods")
    add("--kills", type=int, default=100, help="of the supervisor")
    options = parser.parse_args()
    if options.peer and not os.access(options.peer, os.X_OK):
        parser.error(f"{options.peer} is no program. Fix: give the path of compute-domain-daemon")
    compileall.compile_dir(ROOT / "imexd", quiet=1)  # as in the image
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{options.nodes} nodes; {machine}; load {os.getloadavg()[0]:.1f} before\n", flush=True)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        bench = Bench(cluster, options)
        try:
            bench.run()
        finally:
            print(bench.table(), flush=True)
    sys.exit(bench.failed)


if __name__ == "__main__":
    main()
