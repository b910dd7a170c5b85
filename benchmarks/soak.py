"""`make soak`: real holders and supervisors under seeded random faults, checked from outside.

Faults come in rounds, overlapping on different nodes. After each round they are undone, and the
rack must come back whole. Checks go by the order of events, so load only slows them. The exception
is a machine so starved that the rack cannot heal in four minutes, or a supervisor stands still.
"""

import argparse
import compileall
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks import meters
from benchmarks.faults import FABRIC_INTERVAL, GARBAGE_ADDRESS, HANG_TIMEOUT, Faults
from benchmarks.growth import Growth
from imexd.holder import probe
from imexd.sim.knobs import read
from imexd.sim.node import wait_for
from tests.support.cluster import Cluster
from tests.support.nodes import Fleet, is_linked
from tests.support.proxy import FaultProxy
from tests.support.rack import PodRack, agree, slots_of
from tests.support.tools import ROOT
from tests.support.waiting import stat_fields

# A daemon that keeps failing is rightly given up on, so each gets time to count as stable.
BETWEEN_CRASHES = 60
# Some rounds outlast the hang timeout, and the time after which a supervisor counts as frozen.
ROUND_SECONDS = (1, 3, 6, 2 * HANG_TIMEOUT + 5)
HEALING_LIMIT, SAMPLE_EVERY = 240, 5
LONGEST_MINUTES = 110  # the nodes' token lasts two hours
# What a busy machine can make of a healthy node. Each is true of one that gets no CPU.
SLOWNESS = ("[short-of-cpu]", "[imex-silent]", "frozen")


class Soak:
    def __init__(self, rack, proxy, options):
        self.rack, self.chance = rack, random.Random(options.seed)
        self.faults = Faults(rack, proxy, self.chance)
        rack.variables |= {
            "IMEXD_HANG_TIMEOUT": str(HANG_TIMEOUT),
            "IMEXD_FABRIC_INTERVAL": str(FABRIC_INTERVAL),
            "IMEXD_SMI_TIMEOUT": "5",
        }
        self.nodes = [rack.add() for _ in range(options.nodes)]
        for node in self.nodes:
            node.state_dir.mkdir()
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=1m", "-", node.state_dir], check=True
            )
            node.start()
        meters.wait(lambda: agree(self.nodes) and is_linked(self.nodes), HEALING_LIMIT)
        self.slots, self.nodes_file = slots_of(self.nodes), self.nodes[0].nodes_file.read_text()
        third = len(self.nodes) // 3
        # A third of the supervisors live through it all, and two thirds of the holders.
        self.elders = {node: meters.supervisor_pid(node) for node in self.nodes[:third]}
        self.keepers = self.nodes[: 2 * third]
        pids = {f"{node.name} holder": node.process.pid for node in self.keepers}
        pids |= {f"{node.name} supervisor": pid for node, pid in self.elders.items()}
        self.growth = Growth(pids, rack.fleet.folder / "memory.csv")
        self.violations, self.played, self.crashed_at = set(), Counter(), {}
        self.faults.justified.update(self.nodes)
        self.round, self.victims, self.last_moved = 0, {}, 0
        self.finished = threading.Event()

    def violated(self, what, evidence=""):
        if (self.round, what) not in self.violations:
            self.violations.add((self.round, what))
            now = f"{time.strftime('%T')} (load {os.getloadavg()[0]:.0f})"
            print(f"VIOLATION at {now}, round {self.round}: {what}. {evidence}", flush=True)

    def keep(self, job, pause):
        while not self.finished.wait(pause):
            try:
                job()
            except Exception as error:
                self.violated("a check could not be made", repr(error))

    def watch(self):
        """What must hold at every moment."""
        for node in self.nodes:
            starts = node.machine.journal("start")
            if sum(map(meters.still_runs, starts[-3:])) > 1:
                self.violated(f"{node.name} runs two daemons", starts[-3:])
            if read(str(node.nodes_file)) != self.nodes_file:
                self.violated(f"{node.name} has another nodes file")
            if GARBAGE_ADDRESS in read(str(node.hosts_file)):
                self.violated(f"garbage reached the hosts file of {node.name}")
            if node not in self.faults.unreachable:
                number, found = self.round, list(self.lies_of(node))
                excused = node in self.faults.unreachable or number != self.round
                for what, evidence in () if excused else found:
                    self.violated(f"{node.name} {what}", evidence)

    def lies_of(self, node):
        def processes():
            status = json.loads(probe.peek(folder).get("public.status", "{}"))
            return meters.daemon_pid(node), status.get("supervisor", {}).get("pid")

        folder = str(node.state_dir)
        before = processes()
        gone = [pid for pid in before if pid and not stat_fields(pid)]
        # Once the holder answers, it has had a turn since it reaped them.
        alive, line = probe.ask("liveness", folder)
        if not alive or "localhost" not in read(str(node.hosts_file)):
            yield "fails liveness or lost its hosts file", line
        ready, line = probe.ask("readiness", folder)
        if gone and (ready or (node.state_dir / "ready").exists()) and processes() == before:
            yield "is ready with IMEX or the supervisor dead", f"{gone} of {before}; {line}"
        if not ready and node not in self.victims and not any(code in line for code in SLOWNESS):
            yield "turned unready for the faults of others", line

    def choose(self, node):
        stable = time.monotonic() - self.crashed_at.get(node, -1e9) >= BETWEEN_CRASHES
        choices = [
            *Faults.HARMLESS,
            *Faults.ON_DAEMON * stable,
            *Faults.ON_SUPERVISOR * (node not in self.elders),
            *Faults.ON_BOTH * (stable and node not in self.elders),
            *Faults.ON_POD * (node not in self.keepers),
        ]
        return self.chance.choices(choices, [weight for _, weight in choices])[0]

    def play_round(self):
        self.round += 1
        self.faults.unreachable.clear()
        self.faults.ended.clear()
        chosen = self.chance.sample(self.nodes, 2 * len(self.nodes) // 3)
        self.victims = {node: self.choose(node) for node in chosen}
        names = {node.name: name for node, (name, _) in self.victims.items()}
        print(f"{time.strftime('%T')} round {self.round}: {names}", flush=True)
        signals = {node: len(node.machine.journal("signal")) for node in self.nodes}
        with self.faults.undo:
            for node, (name, _) in self.victims.items():
                getattr(self.faults, name)(node)
                self.played[name] += 1
                time.sleep(self.chance.uniform(0, 0.4))
            time.sleep(self.chance.choice(ROUND_SECONDS))
        if not wait_for(lambda: not self.what_is_missing(), HEALING_LIMIT, poll=0.5):
            self.violated("the rack did not heal", self.what_is_missing())
        if any(fault in Faults.ON_POD for fault in self.victims.values()):
            self.last_moved = self.round
        for node in self.nodes:
            self.settle_account(node, signals[node])

    def settle_account(self, node, signals_before):
        status = node.status
        if node.starts > self.faults.justified[node]:
            self.violated(f"{node.name} restarted IMEX needlessly", status.get("daemon"))
        self.faults.justified[node] = node.starts
        if self.victims.get(node) in Faults.ON_DAEMON + Faults.ON_BOTH:
            self.crashed_at[node] = time.monotonic()
        # A signal that is owed may wait for IMEX's window, and so fall in a later round.
        if (
            len(node.machine.journal("signal")) > signals_before
            and self.round > self.last_moved + 2
        ):
            self.violated(f"{node.name} bounced its links with no new address to tell")
        if status and status["slot"] != self.slots[node.name]:
            self.violated(f"{node.name} moved to slot {status['slot']}")
            self.slots[node.name] = status["slot"]
        if node in self.elders and (pid := meters.supervisor_pid(node)) != self.elders[node]:
            self.violated(f"{node.name} lost its supervisor")
            self.elders[node] = pid

    def what_is_missing(self):
        if late := [node.name for node in self.nodes if node.starts < self.faults.justified[node]]:
            return f"a new IMEX on {late}"
        if left := list(filter(stat_fields, self.faults.ended)):
            return f"the end of supervisors {left}"
        if not (agree(self.nodes) and is_linked(self.nodes)):
            lines = {n.name: probe.ask("readiness", str(n.state_dir))[1] for n in self.nodes}
            return f"agreement and links: {lines}"
        holders = sorted(lease["spec"]["holderIdentity"] for lease in self.rack.items("leases"))
        if holders != sorted(self.slots):
            return f"one Lease for each node: {holders}"
        for pod in self.rack.items("pods"):
            report = pod["metadata"].get("annotations", {}).get("imexd/status", "{}")
            if not json.loads(report).get("ready"):
                return f"a true report on {pod['metadata']['name']}: {report}"
        return ""

    def run(self, seconds, faults):
        jobs = (self.watch, 0.3), (self.growth.sample, SAMPLE_EVERY)
        threads = [threading.Thread(target=self.keep, args=job, daemon=True) for job in jobs]
        for thread in threads:
            thread.start()
        began = time.monotonic()
        while (time.monotonic() < began + seconds) if seconds else (self.played.total() < faults):
            try:
                self.play_round()
            except Exception as error:
                self.violated("the round could not be played", repr(error))
                time.sleep(10)
        self.finished.set()
        for thread in threads:
            thread.join()
        print(f"\n{len(self.nodes)} nodes, {(time.monotonic() - began) / 60:.1f} minutes")
        print(f"faults: {self.played.total()} {dict(self.played.most_common())}\n")
        for name in self.growth.report():
            self.violated(f"{name} grows")
        print(f"\nviolations: {len(self.violations)}")
        return not self.violations


def enter_own_mounts():
    """Each state folder is a small tmpfs, so that it can be filled. Nobody else sees them."""
    if "SOAK_HAS_OWN_MOUNTS" not in os.environ:
        command = [
            "unshare",
            "--map-root-user",
            "--mount",
            sys.executable,
            *sys.orig_argv[1:],
        ]
        os.execvpe(command[0], command, os.environ | {"SOAK_HAS_OWN_MOUNTS": "1"})


def unmount(fleet):
    for node in fleet.nodes:
        subprocess.run(["umount", "--lazy", node.state_dir])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--faults", type=int, default=500, help="stop after this many")
    length.add_argument("--minutes", type=float, default=0, help="or after this long")
    parser.add_argument("--nodes", type=int, default=18, choices=range(3, 19), metavar="3..18")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and memory.csv")
    options = parser.parse_args()
    if options.minutes > LONGEST_MINUTES:
        parser.error(f"--minutes is at most {LONGEST_MINUTES}, since the nodes' token expires")
    compileall.compile_dir(ROOT / "imexd", quiet=1)  # as in the image
    enter_own_mounts()
    with contextlib.ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder := folder.absolute()).mkdir(exist_ok=True)
        cluster, fleet = stack.enter_context(Cluster(folder)), Fleet(folder)
        stack.callback(unmount, fleet)
        rack = PodRack(cluster, stack.enter_context(contextlib.closing(fleet)))
        proxy = stack.enter_context(contextlib.closing(FaultProxy(cluster)))
        rack.url = proxy.url
        passed = Soak(rack, proxy, options).run(options.minutes * 60, options.faults)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
