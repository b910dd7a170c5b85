"""One rack of 18 under one supervisor: forming, idling, and healing."""

import contextlib
import os
import signal
import time
from statistics import median

from benchmarks import meters
from benchmarks.contenders import files_are_right
from benchmarks.meters import daemon_pid, wait, written_at
from imexd.sim.node import wait_for
from imexd.sim.nvidia_imex import SIGNAL_WINDOW
from tests.support.nodes import Fleet, start_ready

# Longer than a report may wait, so that the last status patch of a formation is counted.
SETTLE = 20
# Runs in the node's container, so that starting the container is not timed.
PROBE_TIMER = """
import os, statistics, sys, time
def once(command):
    began = time.perf_counter()
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    pid = os.posix_spawnp(command[0], command, os.environ, file_actions=quiet)
    assert os.waitpid(pid, 0)[1] == 0
    return time.perf_counter() - began
rounds = [[once(command.split()) for command in sys.argv[1:]] for _ in range(100)]
print(*(statistics.median(times) * 1000 for times in zip(*rounds)))
"""


def spawned_at(node):
    """When the latest IMEX was started, without the simulator's own start-up."""
    return float(node.machine.journal("spawned")[-1].detail)


class RackRun:
    def __init__(self, contender, cluster, folder, trays=True):
        self.contender = contender
        self.fleet = Fleet(folder)
        self.rack = contender.rack(cluster, self.fleet)
        self.nodes = [contender.add(self.rack, tray=n if trays else "") for n in range(18)]

    def close(self):
        pids = [daemon_pid(node) for node in self.nodes if node.starts and self.contender.binary]
        self.fleet.close()
        for pid in pids:  # NVIDIA's daemon leaves its IMEX behind when it is killed
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def form(self):
        nodes, began = self.nodes, time.monotonic()
        for node in nodes:
            node.start(self.contender.run)
        wait(lambda: all(node.starts for node in nodes) and files_are_right(nodes))
        ends = [written_at(node.hosts_file) for node in nodes]
        ends += [spawned_at(node) for node in nodes]
        wait(lambda: all(node.machine.journal("ready") for node in nodes))
        for node in nodes:  # the kubelet's part, which the Go daemon waits for
            self.rack.set_status(
                node.variables["POD_NAME"], conditions=[{"type": "Ready", "status": "True"}]
            )
        time.sleep(SETTLE)
        codes = [request["responseStatus"]["code"] for request in self.rack.requests()]
        return {
            "rack start until files are right and IMEX runs, ms": (max(ends) - began) * 1000,
            "API requests to form a rack": len(codes),
            "conflicts among them": codes.count(409) + codes.count(422),
        }

    def idle(self, seconds=90):
        pids, seen = [node.main_pid() for node in self.nodes], len(self.rack.requests())
        own, children = (
            [meter(pid) for pid in pids]
            for meter in (meters.cpu_seconds, meters.children_cpu_seconds)
        )
        time.sleep(seconds)

        def millicores(meter, before):
            return (sum(map(meter, pids)) - sum(before)) / len(pids) / seconds * 1000

        figures = {
            "idle CPU, millicores": millicores(meters.cpu_seconds, own),
            "idle CPU of its ctl and smi calls (simulated), millicores": millicores(
                meters.children_cpu_seconds, children
            ),
            "memory, MiB": median(map(meters.rss_mib, pids)),
        }
        verbs = [request["verb"] for request in self.rack.requests()[seen:]]
        return figures | {
            f"watch renewals of the rack in {seconds} s": verbs.count("watch"),
            f"other requests in {seconds} s": len(verbs) - verbs.count("watch"),
        }

    def probe(self):
        commands = [" ".join(self.contender.probe), "python -c pass"]
        if self.contender.binary:  # its probe runs the simulated ctl, whose time is not its own
            commands.append("nvidia-imex-ctl -c /imexd/imexd.cfg -q")
        done = self.nodes[0].execute("python", "-c", PROBE_TIMER, *commands)
        probe, bare, *ctl = map(float, done.stdout.split())
        return {
            "one probe, without any ctl, ms": probe - sum(ctl),
            "`python -c pass` beside it, ms": bare,
        }

    def kill(self):
        restarts, passes = [], []
        for node in self.nodes[:9]:  # each node once: a second crash would be backed off
            starts, pid, began = node.starts, daemon_pid(node), time.monotonic()
            os.kill(pid, signal.SIGKILL)
            wait(lambda n=node, s=starts: len(n.machine.journal("ready")) > s)
            restarts.append(spawned_at(node) - began)
            if not self.contender.binary:
                wait(lambda n=node: n.ready)
                passes.append(
                    written_at(node.state_dir / "ready") - node.machine.journal("ready")[-1].at
                )
            time.sleep(4)  # lets the others read their links again, on the same two cores
        return {
            "IMEX killed until started again, ms": median(restarts) * 1000,
            "READY until the probe passes, ms": median(passes) * 1000 if passes else None,
            "the same, slowest, ms": max(passes) * 1000 if passes else None,
        }

    def hang(self):
        node = self.nodes[10]
        starts, pid, began = node.starts, daemon_pid(node), time.monotonic()
        os.kill(pid, signal.SIGSTOP)
        unready = "n/a"
        if not self.contender.binary:
            wait(lambda: not node.ready)
            unready = time.monotonic() - began
        if wait_for(lambda: node.starts > starts, began + 60 - time.monotonic(), poll=0.2):
            replaced = spawned_at(node) - began
        else:
            replaced = "not in 60"
            os.kill(pid, signal.SIGCONT)
        return {"IMEX hung until not ready, s": unready, "IMEX hung until replaced, s": replaced}

    def replace(self, tries=15):
        """Back to back, so that all but the first fall inside the last one's signal window."""
        files, lateness = zip(*(self._replace(self.nodes[n]) for n in range(tries)), strict=True)
        counted = [late for late in lateness if late is not None]
        return {
            "pod replaced until all files are right, ms": median(files) * 1000,
            f"tries of {tries} in which every daemon got a signal that counts": len(counted),
            "last signal after the files or the window, median, ms": median(counted) * 1000
            if counted
            else None,
            "the same, slowest try, ms": max(counted) * 1000 if counted else None,
        }

    def _replace(self, node):
        others = [other for other in self.nodes if other is not node]
        self.rack.remove(node)
        node.address = self.fleet.new_address()
        self.rack.schedule(node)
        time.sleep(2)  # a new sandbox takes at least this; meanwhile the others see the old one go
        starts, began = node.starts, time.monotonic()
        node.start(self.contender.run)
        wait(lambda: node.starts > starts and files_are_right(self.nodes))
        written = {each: written_at(each.hosts_file) for each in self.nodes}

        def delays():
            for other in others:
                signals = [entry.at for entry in other.machine.journal("signal")]
                earlier = max((at for at in signals if at < began), default=0)
                due = max(written[other], earlier + SIGNAL_WINDOW)
                yield next((at - due for at in signals if at >= began), None)

        wait_for(lambda: None not in delays(), SIGNAL_WINDOW + 1, poll=0.2)
        found = list(delays())
        return max(written.values()) - began, None if None in found else max(found)


def without_a_cluster(fleet):
    sizes = {}
    for name, mode in (("no fabric", "no-fabric"), ("a given nodes file", "fabric")):
        node = fleet.with_given_file(18, smi=mode)[0]
        pods = {"IMEXD_PEERS": "pods", "POD_NAME": "pod", "POD_NAMESPACE": "default"}
        node.start(**(pods if mode == "no-fabric" else {}))
        wait(lambda n=node: n.ready)
        time.sleep(5)
        sizes[f"memory with {name}, MiB"] = meters.rss_mib(node.process.pid)
        node.stop()
    node = start_ready(fleet.with_given_file(faults="ignore-term children flood")[0])
    began = time.monotonic()
    node.stop()
    return sizes | {"stop of a flooding IMEX that ignores SIGTERM, s": time.monotonic() - began}
