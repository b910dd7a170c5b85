"""Count the API requests of idle racks for longer than a watch lasts, which is up to 20 minutes.

In one cluster a stranger's pod changes now and then, so the server sends bookmarks. In the other
no pod changes at all.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.bench import SETTLE
from benchmarks.contenders import Image, contenders
from benchmarks.rack_run import RackRun
from benchmarks.scale import touch
from tests.support.cluster import Cluster
from tests.support.rack import PodRack

CHANGE_EVERY = 30


def idle_racks(stack, peer):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    cluster, image, runs = stack.enter_context(Cluster(folder)), Image(folder), []
    for contender in contenders(peer, under_driver=False):
        if contender.supervises:
            runs.append(run := RackRun(contender, cluster, folder / str(len(runs)), image, 18))
            stack.enter_context(contextlib.closing(run)).form()
    return cluster, runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="NVIDIA's compute-domain-daemon")
    parser.add_argument("--minutes", type=int, default=30)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        (cluster, busy), (_, still) = (idle_racks(stack, options.peer) for _ in range(2))
        elsewhere = PodRack(cluster, None)
        stranger = elsewhere.create_pod("stranger", None)["metadata"]["name"]
        time.sleep(SETTLE)
        before = {run: len(run.rack.requests()) for run in busy + still}
        for _ in range(options.minutes * 60 // CHANGE_EVERY):
            touch(elsewhere, stranger)
            time.sleep(CHANGE_EVERY)
        rows = [
            [title, *((len(run.rack.requests()) - before[run]) / options.minutes for run in runs)]
            for title, runs in (("some pod changes", busy), ("no pod changes", still))
        ]
        heads = ["Requests a minute, if", *(run.contender.name for run in busy)]
        print(tabulate(rows, heads, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
