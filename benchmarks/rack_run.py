"""One rack under one kind of supervisor: forming, idling and healing."""

import contextlib
import os
import signal
import time
from statistics import mean, median

from benchmarks import meters
from benchmarks.meters import daemon_pid, supervisor_pid, wait, written_at
from imexd.peers.model import NOWHERE
from imexd.sim.node import wait_for
from tests.support.nodes import Fleet

HANG_PATIENCE = 45
NEW_SANDBOX = 1.5  # between two pods; meanwhile the others see the old one go
# Runs in the node's container, so that starting the container is not timed.
PROBE_TIMER = """
import os, statistics, sys
def cpu_seconds(command):
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    pid = os.posix_spawnp(command[0], command, os.environ, file_actions=quiet)
    _, status, used = os.wait4(pid, 0)
    assert status == 0, command
    return used.ru_utime + used.ru_stime
print(statistics.median(cpu_seconds(sys.argv[2:]) for _ in range(int(sys.argv[1]))))
"""


def started_at(node):
    return node.machine.journal("start")[-1].at


class RackRun:
    def __init__(self, contender, cluster, folder, image, size):
        self.contender, self.fleet = contender, Fleet(folder)
        self.is_imexd = not contender.binary
        self.rack = contender.rack(cluster, self.fleet)
        self.nodes = [contender.add(self.rack, image) for _ in range(size)]

    def close(self):
        starts = [start for node in self.nodes for start in node.machine.journal("start")]
        self.fleet.close()
        for start in filter(meters.still_runs, starts):  # a killed Go daemon leaves its IMEX
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(start.detail), signal.SIGKILL)

    def _files_are_right(self):
        wanted = {node.address for node in self.nodes}
        return not self.contender.supervises or all(
            {at for name, at in node.lines if at not in (name, NOWHERE)} == wanted
            for node in self.nodes
        )

    def _come_up(self, nodes):
        """Play the kubelet, whose Ready condition the Go daemon waits for."""
        wait(
            lambda: all(
                n.machine.journal("ready")[-1:] > n.machine.journal("start")[-1:] for n in nodes
            )
        )
        for node in nodes:
            ready = [{"type": "Ready", "status": "True"}]
            self.rack.set_status(node.variables["POD_NAME"], conditions=ready)

    def form(self):
        nodes, began = self.nodes, time.monotonic()
        for node in nodes:
            node.start(self.contender.run)
        wait(lambda: all(node.starts for node in nodes) and self._files_are_right())
        ends = [written_at(node.hosts_file) for node in nodes] + list(map(started_at, nodes))
        self._come_up(nodes)
        return {"start": max(ends) - began}

    def requests(self):
        codes = [request["responseStatus"]["code"] for request in self.rack.requests()]
        return {"requests": len(codes), "conflicts": codes.count(409) + codes.count(422)}

    def _processes(self, node):
        """The holder, if there is one, and the supervisor."""
        return [node.main_pid(), *[supervisor_pid(node)] * self.is_imexd]

    def _cpu_used(self):
        groups = list(map(self._processes, self.nodes))
        calls = mean(meters.children_cpu_seconds(group[-1]) for group in groups)
        own = mean(sum(map(meters.cpu_seconds, group)) for group in groups)
        used = {"idle": own + calls, "idle calls": calls}
        if self.is_imexd:
            used["holder idle"] = mean(meters.cpu_seconds(group[0]) for group in groups)
        return used

    def idle(self, seconds):
        seen, before, began = len(self.rack.requests()), self._cpu_used(), time.monotonic()
        time.sleep(seconds)
        after, took = self._cpu_used(), time.monotonic() - began
        return {name: (after[name] - before[name]) / took * 1000 for name in after} | {
            "idle requests": (len(self.rack.requests()) - seen) / took * 60
        }

    def memory(self):
        groups = list(map(self._processes, self.nodes))
        holder = median(meters.rss_mib(group[0]) for group in groups) if self.is_imexd else None
        return {"memory": median(map(meters.resident_mib, groups)), "holder memory": holder}

    def probe(self, times):
        costs = {}
        asking = ("imexd", "probe") if self.is_imexd else self.contender.probes[0][0]
        for command in {asking, *dict(self.contender.probes)}:
            done = self.nodes[0].execute("python", "-c", PROBE_TIMER, str(times), *command)
            assert done.returncode == 0, done.stderr
            costs[command] = float(done.stdout) * 1000
        millicores = sum(costs[command] / period for command, period in self.contender.probes)
        return {"probe": costs[asking], "probes": millicores}

    def crash(self, tries):
        times = []
        for node in self.nodes[2 : 2 + tries]:  # each once: a second crash would be backed off
            starts, pid, began = node.starts, daemon_pid(node), time.monotonic()
            os.kill(pid, signal.SIGKILL)
            time.sleep(1)  # looking would take a core from the restart
            wait(lambda n=node, s=starts: len(n.machine.journal("ready")) > s)
            times.append(started_at(node) - began)
        return {"crash": median(times) * 1000}

    def hang(self):
        node, unready = self.nodes[1], None
        starts, pid, began = node.starts, daemon_pid(node), time.monotonic()
        os.kill(pid, signal.SIGSTOP)
        if self.is_imexd:
            wait(lambda: not node.ready)
            unready = time.monotonic() - began
        if wait_for(lambda: node.starts > starts, began + HANG_PATIENCE - time.monotonic(), 0.2):
            return {"hang unready": unready, "hang": started_at(node) - began}
        os.kill(pid, signal.SIGCONT)
        return {"hang unready": unready, "hang": f"not in {HANG_PATIENCE}"}

    def replace(self, tries):
        times = [self._replace(node) for node in self.nodes[:tries]]
        return {"replace": median(times) * 1000}

    def _replace(self, node):
        self.rack.remove(node)
        node.address = self.fleet.new_address()
        self.rack.schedule(node)
        time.sleep(NEW_SANDBOX)
        starts, began = node.starts, time.monotonic()
        node.start(self.contender.run)
        wait(lambda: node.starts > starts and self._files_are_right())
        took = max(written_at(each.hosts_file) for each in self.nodes) - began
        self._come_up([node])
        return took
