"""What no supervisor on these dependencies can beat."""

import time
from statistics import median

from benchmarks.contenders import ContainedPodRack
from imexd.sim.knobs import read

# rich is only installed for the linters. Keeping it out makes the floor lower, not higher.
FLOOR = """
import sys; sys.modules["rich"] = None
import anyio, structlog, kubernetes, os, time
async def main():
    kubernetes.config.load_incluster_config()
    kubernetes.client.ApiClient()
    pages = int(open("/proc/self/statm").read().split()[1])
    print(time.monotonic(), pages * os.sysconf("SC_PAGESIZE") / 2**20, flush=True)
    os._exit(0)
anyio.run(main)
"""


def _race(nodes):
    for node in nodes:
        node.log_file.write_text("")
    began = time.monotonic()
    for node in nodes:
        node.start(("python", "-c", FLOOR))
    for node in nodes:
        node.process.wait()
    ends, sizes = zip(
        *(map(float, read(str(node.log_file)).split()) for node in nodes), strict=True
    )
    return max(ends) - began, median(sizes)


def floors(cluster, fleet, runs):
    rack = ContainedPodRack(cluster, fleet)
    nodes = [rack.add() for _ in range(18)]
    for node in nodes:
        node.own_pids = False
    alone = [_race(nodes[:1]) for _ in range(5 * runs)]
    return {
        "one floor process, ms": median(seconds for seconds, _ in alone) * 1000,
        "18 floor processes, ms": median(_race(nodes)[0] for _ in range(runs)) * 1000,
        "floor memory, MiB": median(size for _, size in alone),
    }
