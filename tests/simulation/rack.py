"""The nodes of a rack, and those around them: kubelet, controllers and whoever writes the file."""

import itertools
import os
import random
from collections import deque
from pathlib import Path
from typing import NamedTuple

from tests.simulation import healing
from tests.simulation.apiserver import Server, stamp
from tests.simulation.clock import START, Clock, abandon
from tests.simulation.jobs import Scheduler
from tests.simulation.node import Node
from tests.simulation.oracle import Oracle, require
from tests.simulation.pod import Pod
from tests.simulation.product import DOMAIN, SOURCES
from tests.simulation.truth import SPARE_LINE

SWEEP, GRACE = 5, 30


class Setup(NamedTuple):
    source: str = "pods-names"
    two_containers: bool = False
    label_node: bool = False
    ready_when: str = "local"
    restart: str = "at-once"
    spare_slots: int = 0
    size: int = 3


class Rack:
    def __init__(self, seed, setup, folder):
        self.chance, self.setup, self.clock = random.Random(seed), setup, Clock()
        self.server, self.trace = Server(self.clock), deque(maxlen=2000)
        self.oracle, self.scheduler = Oracle(self), Scheduler(self)
        self.under_driver = SOURCES[setup.source]["peers"] == "clique"
        self.by_address = setup.source.endswith("ips")
        self.cut_links = []  # pairs of nodes between which IMEX's own port is blocked
        self._numbers, self._links_noted = itertools.count(1), False
        self.nodes = [
            Node(f"n{n}", self.new_address(), Path(folder, str(n))) for n in range(setup.size)
        ]
        metadata = {"name": "job", "uid": DOMAIN}
        self.server.put("computedomains", {"metadata": metadata, "spec": {"numNodes": setup.size}})
        for node in self.nodes:
            node.folder.mkdir(exist_ok=True)
            self.leave_behind(node, "")
            self.server.put("nodes", {"metadata": {"name": node.name, "labels": {}}})
            self.clock.after(self.chance.random(), lambda node=node: self.add_pod(node))
        if setup.source == "file":
            self.give_files(self.nodes)
        self.clock.after(SWEEP, self._sweep)
        self.clock.after(1, self._tick)

    def close(self):
        for node in self.nodes:
            abandon(itertools.chain(*node.stalled.values()))

    def note(self, what):
        self.trace.append(f"{self.clock.now - START:8.2f}  {what}")

    def new_address(self):
        high, low = divmod(next(self._numbers), 200)
        return f"127.9.{high}.{low + 10}"

    def pods(self):
        return [pod for node in self.nodes for pod in node.pods]

    def daemons(self):
        return [node.imex for node in self.nodes if node.imex]

    def is_labelled(self, node):
        labels = self.server.get("nodes", node.name)["metadata"]["labels"]
        return labels.get("imexd/ready") == "true"

    def leave_behind(self, node, text):
        (node.folder / "left-behind").write_text(text)

    def give_files(self, members, text=None):
        """The config names one of three files: `given`, a `copy`, or a `longer` one."""
        lines = "".join(f"{member.address}\n" for member in members) if text is None else text
        for node in members:
            node.given = tuple(lines.split()) if text is None else ()
            node.given_is_spoilt = bool(text)
            longer = lines + f"{SPARE_LINE}\n" * bool(lines)
            for name, content in ("given", lines), ("copy", lines), ("longer", longer):
                if not (path := node.folder / name).exists() or path.read_text() != content:
                    path.write_text(content)
                    os.utime(path, (0, next(self._numbers)))  # real time stands still here
        self.oracle.look()

    def links_changed(self):
        def log():
            self._links_noted = False
            for imex in self.daemons():
                if imex.pod.supervisor:
                    imex.pod.supervisor.say("Connection established to node 1 with address a")

        if not self._links_noted:
            self._links_noted = True
            self.clock.after(0.01, log)
        self.oracle.look()

    def add_pod(self, node, address=None):
        node.address, name = address or node.address, f"{node}-pod{next(self._numbers)}"
        resource = {
            "metadata": {"name": name, "labels": {"resource.nvidia.com/computeDomain": DOMAIN}},
            "spec": {"nodeName": node.name},
            "status": {"phase": "Running", "podIP": node.address},
        }
        uid = self.server.put("pods", resource)["metadata"]["uid"]
        node.pods.append(Pod(self, node, name, uid, node.address))
        self.note(f"{name} is made, at {node.address}")
        self.oracle.look()

    def delete_pod(self, pod, *, stuck=False):
        deadline = {"deletionTimestamp": stamp(self.clock.now + GRACE)}
        self.server.patch("pods", pod.name, {"metadata": deadline})
        pod.stuck = stuck
        if not stuck:
            pod.terminate()
            self.clock.after(GRACE, pod.kill)

    def rows(self):
        """Each object that has rows, with its kind, its rows and the patch that would set them."""
        for each in self.server.all("computedomaincliques"):
            yield "computedomaincliques", each, each["daemons"], lambda rows: {"daemons": rows}
        for each in self.server.all("computedomains"):
            if rows := each.get("status", {}).get("nodes"):
                yield "computedomains", each, rows, lambda rows: {"status": {"nodes": rows}}

    def _tick(self):
        self.clock.after(1, self._tick)
        self.oracle.tick()

    def _sweep(self):
        self.clock.after(SWEEP, self._sweep)
        for pod in self.pods():
            self._tend(pod)
        names = {pod.name for pod in self.pods()}
        for resource in self.server.all("pods"):  # those that a restore has brought back
            if resource["metadata"]["name"] not in names:
                self.server.delete("pods", resource["metadata"]["name"])
        addresses = {pod.address for pod in self.pods()}
        for kind, resource, rows, setting in list(self.rows()):
            kept = [row for row in rows if row["ipAddress"] in addresses]
            self.server.patch(kind, resource["metadata"]["name"], setting(kept))
        for node in self.nodes:
            if not node.pods and not node.absent:
                moves = self.setup.source != "file" and self.chance.random() < 0.4
                self.add_pod(node, self.new_address() if moves else None)
        self.oracle.look()
        require(not (bug := healing.bug_met(self)), bug)

    def _tend(self, pod):
        if self.setup.two_containers:
            pod.probe_liveness()
        if pod.ending and not pod.holder.alive and not pod.supervisor:
            self.server.delete("pods", pod.name)
            pod.node.pods.remove(pod)
        elif not self.server.get("pods", pod.name) and not pod.ending and not pod.stuck:
            self.delete_pod(pod)
        elif self.setup.source != "file":
            ready = pod.holder.probe("check" if self.under_driver else "readiness")
            condition = {"type": "Ready", "status": str(ready)}
            self.server.patch("pods", pod.name, {"status": {"conditions": [condition]}})
