"""`make bench`: print the figures of docs/performance.md."""

import argparse
import compileall
import contextlib
import itertools
import os
import platform
import sys
import tempfile
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks import floors, scale
from benchmarks.contenders import contenders
from benchmarks.healing import RackRun, without_a_cluster
from tests.support.cluster import Cluster
from tests.support.nodes import Fleet
from tests.support.tools import ROOT

ON_A_RACK = ("idle", "probe", "kill", "hang", "replace")
PARTS = ("floors", "form", *ON_A_RACK, "scale")


def show(columns):
    def cell(value):
        return (
            f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
            if isinstance(value, float)
            else value
        )

    names = dict.fromkeys(name for figures in columns.values() for name in figures)
    rows = [[name, *(cell(figures.get(name)) for figures in columns.values())] for name in names]
    print(
        tabulate(rows, ["", *columns], "github", disable_numparse=True, missingval="-") + "\n",
        flush=True,
    )


def compete(contender, cluster, folders, options):
    print(f"measuring {contender.name}", file=sys.stderr)
    formations, figures = [], {}
    for number in range(options.runs):
        run = RackRun(contender, cluster, next(folders), trays=not options.no_trays)
        with contextlib.closing(run):
            formations.append(run.form())
            for part in ON_A_RACK if number == options.runs - 1 else ():
                figures |= getattr(run, part)() if part in options.only else {}
        print(f"  {formations[-1] | figures}", file=sys.stderr)
    return {name: median(each[name] for each in formations) for name in formations[0]} | figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", help="the path of NVIDIA's compute-domain-daemon, to compare with"
    )
    parser.add_argument("--runs", type=int, default=3, help="racks to form for each supervisor")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--no-trays", action="store_true", help="nvidia-smi gives no tray index")
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "imexd", quiet=1)  # as in the image
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folders = (Path(temporary, str(number)) for number in itertools.count())
        cluster = stack.enter_context(Cluster(Path(temporary)))
        fleet = stack.enter_context(contextlib.closing(Fleet(next(folders))))
        if "floors" in options.only:
            figures = floors.floors(cluster, fleet, options.runs) | without_a_cluster(fleet)
            show({"measured": figures})
        if set(options.only) & {"form", *ON_A_RACK}:
            show({c.name: compete(c, cluster, folders, options) for c in contenders(options.peer)})
        if "scale" in options.only:
            columns, singles = scale.measure(cluster, fleet)
            show(columns)
            show({"measured": singles})


if __name__ == "__main__":
    main()
