"""`make soak`: 18 real supervisors under seeded random faults, checked from outside.

Faults come in rounds of ten, overlapping on different nodes. After each round they are undone,
and the rack must come back whole.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks import meters
from benchmarks.faults import RUN, Faults
from imexd import probe
from imexd.sim.knobs import read
from imexd.sim.node import wait_for
from tests.support.cluster import Cluster
from tests.support.nodes import Fleet, is_linked
from tests.support.proxy import FaultProxy
from tests.support.rack import PodRack, agree, slots_of

PER_ROUND, ELDERS, WARM_UP_ROUNDS = 10, 4, 10
# A daemon that keeps failing is rightly given up on, so each gets time to count as stable.
ROUNDS_BETWEEN_CRASHES = 5
STALE_READY_LIMIT = 2


class Soak:
    def __init__(self, rack, proxy, seed):
        self.rack, self.chance = rack, random.Random(seed)
        self.faults = Faults(rack, proxy, self.chance)
        settings = {
            "IMEXD_HANG_TIMEOUT": "6",
            "IMEXD_FABRIC_INTERVAL": "4",
            "IMEXD_SMI_TIMEOUT": "3",
        }
        self.nodes = rack.form(18, RUN, **settings)
        self.slots, self.nodes_file = slots_of(self.nodes), self.nodes[0].nodes_file.read_text()
        self.elders = self.nodes[:ELDERS]  # their supervisors live through it all
        self.violations, self.played, self.crashed_in = Counter(), Counter(), {}
        self.faults.justified.update(self.nodes)
        self.finished = threading.Event()

    def violated(self, what):
        if not self.violations[what]:
            print(f"VIOLATION: {what}", flush=True)
        self.violations[what] += 1

    def watch(self):
        """The invariants that must hold at every moment."""
        daemonless_since = {}
        while not self.finished.wait(0.2):
            for node in self.nodes:
                daemons = list(filter(meters.still_runs, node.machine.journal("start")[-3:]))
                if len(daemons) > 1:
                    self.violated(f"{node.name} runs two daemons")
                if read(str(node.nodes_file)) != self.nodes_file:
                    self.violated(f"{node.name} has another nodes file")
                alive, line = probe.ask("liveness", str(node.state_dir))
                stale = not daemons and (node.state_dir / "ready").exists()
                hosts = read(str(node.hosts_file))
                if node in self.faults.unsupervised or not stale:
                    daemonless_since.pop(node, None)
                elif (
                    time.monotonic() - daemonless_since.setdefault(node, time.monotonic())
                    > STALE_READY_LIMIT
                ):
                    self.violated(f"{node.name} is ready without a daemon")
                if node not in self.faults.unsupervised and not (alive and "localhost" in hosts):
                    self.violated(f"{node.name} fails liveness or lost its hosts file: {line}")
                if "127.6.6.6" in hosts:
                    self.violated(f"garbage reached the hosts file of {node.name}")

    def play_round(self, number):
        for node in self.chance.sample(self.nodes, PER_ROUND):
            choices = list(Faults.HARMLESS)
            if number - self.crashed_in.get(node, -99) >= ROUNDS_BETWEEN_CRASHES:
                choices += Faults.ON_DAEMON
            choices += Faults.ON_SUPERVISOR if node not in self.elders else ()
            (fault,) = self.chance.choices(choices, [weight for _, weight in choices])
            if fault in Faults.ON_DAEMON:
                self.crashed_in[node] = number
            getattr(self.faults, fault[0])(node)
            self.played[fault[0]] += 1
            time.sleep(self.chance.uniform(0, 0.4))
        time.sleep(self.chance.uniform(0, 5))
        self.faults.undo.close()
        if not wait_for(self.is_whole, 180, poll=0.3):
            self.violated(f"the rack did not heal after round {number}")
        self.faults.unsupervised.clear()
        if slots_of(self.nodes) != self.slots:
            self.violated(f"slots moved in round {number}")

    def is_whole(self):
        restarted = all(node.starts >= self.faults.justified[node] for node in self.nodes)
        if not (restarted and agree(self.nodes) and is_linked(self.nodes)):
            return False
        holders = sorted(lease["spec"]["holderIdentity"] for lease in self.rack.items("leases"))
        return holders == sorted(self.slots)

    def footprint(self):
        """Of each elder: memory, and the fewest descriptors in 8 s, since a call holds some."""
        pids, counts = [node.process.pid for node in self.elders], []
        wait_for(lambda: not any(node.status["warnings"] for node in self.elders), 120)
        for _ in range(40):
            counts.append(list(map(meters.open_files, pids)))
            time.sleep(0.2)
        return list(map(meters.rss_mib, pids)), list(map(min, zip(*counts, strict=True)))

    def run(self, rounds):
        threading.Thread(target=self.watch, daemon=True).start()
        began, before = time.monotonic(), None
        for number in range(rounds):
            self.play_round(number)
            print(f"round {number + 1} of {rounds}: {time.monotonic() - began:.0f} s", flush=True)
            if number + 1 == min(WARM_UP_ROUNDS, rounds):
                before = self.footprint()
        after = self.footprint()
        self.finished.set()
        needless = sum(max(0, node.starts - self.faults.justified[node]) for node in self.nodes)
        memory, descriptors = (
            [b - a for a, b in zip(*pair, strict=True)] for pair in zip(before, after, strict=True)
        )
        print(f"faults: {self.played.total()} {dict(self.played.most_common())}")
        print(f"violations: {len(self.violations)}\nneedless restarts: {needless}")
        print(f"growth in memory, MiB: {[round(each, 2) for each in memory]}")
        print(f"growth in descriptors: {descriptors}")
        # The client keeps up to four connections, and opens them as it needs them.
        return not self.violations and not needless and max(memory) < 0.5 and max(descriptors) <= 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the nodes' logs")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        cluster = stack.enter_context(Cluster(folder))
        rack = PodRack(cluster, stack.enter_context(contextlib.closing(Fleet(folder))))
        proxy = stack.enter_context(contextlib.closing(FaultProxy(cluster)))
        rack.url = proxy.url
        passed = Soak(rack, proxy, options.seed).run(-(-options.faults // PER_ROUND))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
