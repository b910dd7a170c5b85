"""Measure the API server under racks of imexd, and under the Go daemon's pattern.

Each pattern and size has a server and a process of its own. They take turns at being measured,
and rest through one minute together, beside a server without nodes whose CPU is subtracted.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import resource
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate

from benchmarks import meters
from benchmarks.api_load import audit
from benchmarks.api_load.client import Client, Traffic
from benchmarks.api_load.patterns import Clique, GoDaemon, Imexd
from benchmarks.contenders import contenders
from tests.support.cluster import Cluster
from tests.support.driver import DriverRack
from tests.support.rack import PodRack

PATTERNS = {"imexd": (Imexd, PodRack), "Go": (GoDaemon, DriverRack)}
START, ROLL, IDLE, RETURN = "cold start", "one rack's roll", "idle minute", "return from an outage"
_ROLLS = 10
_DELIVERY = 1.5  # for the last events to arrive


class Run:
    def __init__(self, name, racks, cluster, turn, together):
        self.title, self.cluster = f"{name}, {racks} racks", cluster
        self.turn, self.together = turn, together
        self.traffic, self.figures = Traffic(cluster), {}
        self.kubelet = Client(Traffic(cluster), cluster.admin_token)
        pattern, kind = PATTERNS[name]
        rack = kind(cluster, None)
        self.nodes = [
            pattern(rack, self.traffic, clique, slot, f"127.{9 + n // 250}.{n % 250}.{slot + 1}")
            for n, clique in enumerate(map(Clique, range(racks)))
            for slot in range(18)
        ]

    async def measure(self, phase, nodes, work):
        pid, traffic = self.cluster.pid("kube-apiserver"), self.traffic

        def reading():
            used = meters.cpu_seconds(pid)
            return time.monotonic(), used, traffic.requests, traffic.refused, traffic.bytes

        before = reading()
        await asyncio.gather(*map(work, nodes))
        await asyncio.sleep(0 if phase == IDLE else _DELIVERY)
        spent = [after - then for after, then in zip(reading(), before, strict=True)]
        self.figures[phase] = len(nodes), *spent, meters.rss_mib(pid)
        print(f"{self.title}: {phase} took {spent[0]:.0f} s", file=sys.stderr)

    async def roll(self):
        """One roll is so short that a single garbage collection in the server can double it."""
        rolls = []
        for first in range(0, len(self.nodes), 18)[:_ROLLS]:
            rack = self.nodes[first : first + 18]
            await self.measure(ROLL, rack, lambda node: node.replace(self.kubelet))
            rolls.append(self.figures[ROLL])
        self.figures[ROLL] = (
            *map(sum, zip(*(each[:-1] for each in rolls), strict=True)),
            rolls[-1][-1],
        )

    @contextlib.asynccontextmanager
    async def alone(self):
        await asyncio.to_thread(self.together.wait)
        await asyncio.to_thread(self.turn.acquire)
        try:
            yield
        finally:
            self.turn.release()
        await asyncio.to_thread(self.together.wait)

    async def phases(self, idle):
        nodes, kubelet = self.nodes, self.kubelet
        await asyncio.gather(*(node.schedule(kubelet) for node in nodes))
        async with self.alone():
            await self.measure(START, nodes, lambda node: node.start(kubelet))
            await self.roll()
            self.disconnect()
        # The outage. The server's own start is not counted, since no node causes it.
        self.cluster.stop("kube-apiserver")
        with self.turn:
            self.cluster.start_apiserver()
        async with self.alone():
            # The watches end as spread out as in a running cluster, for the idle minute's sake.
            share = self.traffic.chance.random
            await self.measure(RETURN, nodes, lambda node: node.follow(share()))
        await self.measure(IDLE, nodes, lambda _: asyncio.sleep(idle))
        self.disconnect()
        return self.figures

    def disconnect(self):
        for client in (self.kubelet, *(node.client for node in self.nodes)):
            client.close()


@contextlib.contextmanager
def own_server(turn, together):
    """Servers boot one at a time, and one process that fails releases the others."""
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            with turn:
                cluster = stack.enter_context(Cluster(Path(folder)))
            yield cluster
    except BaseException:
        together.abort()
        raise


def run(name, racks, turn, together, idle):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with own_server(turn, together) as cluster:
        return asyncio.run(Run(name, racks, cluster, turn, together).phases(idle))


def check_and_rest(peer, turn, together, idle):
    """Check the stand-ins, and return the cores that a server without nodes uses."""
    with own_server(turn, together) as cluster:
        real = {contender.name: contender for contender in contenders(peer, under_driver=False)}
        for name, pattern in (("imexd", Imexd), ("Go daemon", GoDaemon)):
            folder, verdict = cluster.folder / pattern.__name__, "not checked without --peer"
            if name in real:
                verdict = audit.compare(pattern, real[name], cluster, folder)
            print(f"{name}: {verdict}", flush=True)
        for _ in range(4):  # the turns before the idle minute
            together.wait()
        before = meters.cpu_seconds(cluster.pid("kube-apiserver"))
        time.sleep(idle)
        return (meters.cpu_seconds(cluster.pid("kube-apiserver")) - before) / idle


def show(results, own_cores):
    rows, smallest = [], {}
    for phase in (START, IDLE, ROLL, RETURN):
        for (name, racks), figures in results.items():
            nodes, seconds, cpu, requests, refused, received, memory = figures[phase]
            each = (cpu - own_cores * seconds) / nodes * 1000
            growth = each / smallest.setdefault((phase, name), each)
            per_node = each, growth, requests / nodes, received / nodes / 1000
            rows.append([phase, name, racks, *per_node, round(memory), refused])
    headers = ["", "pattern", "racks", "server CPU a node, ms", "times the smallest size's"]
    headers += ["requests a node", "kB a node", "server RSS, MiB", "refused"]
    print(f"\n{tabulate(rows, headers, 'github', floatfmt='.2f')}\n")
    print(f"Less the {own_cores * 1000:.0f} millicores of a server without nodes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--racks", type=int, nargs="+", default=[13, 128])
    parser.add_argument("--peer", help="NVIDIA's compute-domain-daemon, to check its stand-in with")
    parser.add_argument("--idle", type=float, default=60, help="seconds of the idle minute")
    options = parser.parse_args()
    runs = [(name, racks) for name in PATTERNS for racks in sorted(options.racks)]
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(len(runs) + 1) as pool:
        turn, together = manager.Lock(), manager.Barrier(len(runs) + 1)
        resting = pool.submit(check_and_rest, options.peer, turn, together, options.idle)
        futures = {each: pool.submit(run, *each, turn, together, options.idle) for each in runs}
        for future in (resting, *futures.values()):
            if future.exception():
                traceback.print_exception(future.exception())
        show({each: future.result() for each, future in futures.items()}, resting.result())


if __name__ == "__main__":
    main()
