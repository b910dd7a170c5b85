"""The nodes of a rack, and those around them: kubelet, controllers and whoever writes the file."""

import itertools
import os
import random
from collections import deque
from pathlib import Path

from imexd.common.settings import Settings
from tests.simulation.apiserver import Server, stamp
from tests.simulation.clock import STEP, Clock
from tests.simulation.machine import HOSTS
from tests.simulation.oracle import Oracle
from tests.simulation.pod import Pod

DOMAIN, CLIQUE, OTHER_CLIQUE = "domain-uid", "rack.1", "rack.2"
SWEEP, GRACE = 5, 30
SOURCES = {
    "pods-names": {"peers": "pods", "addressing": "names"},
    "pods-ips": {"peers": "pods", "addressing": "ips"},
    "file": {"peers": "file"},
    "clique": {"peers": "clique"},
    "domain-names": {"peers": "clique", "rows_in_domain": True},
    "domain-ips": {"peers": "clique", "rows_in_domain": True, "addressing": "ips"},
}


class Node:
    """Its attributes are what faults change."""

    def __init__(self, name, address, folder):
        self.name, self.address, self.folder = name, address, folder
        self.pods, self.imex, self.shared_files, self.given_file, self.writes = [], None, {}, "", 0
        self.clique, self.smi_shows, self.smi_delay = CLIQUE, "", 0.1
        self.ctl_says, self.ctl_delay = b"", 0
        self.crashes = self.lost_importers = self.cut_off = self.repeats_events = False
        self.api_fault, self.watch_lag, self.skew = None, STEP, 0
        self.disk_fault, self.log_level = "", "4"

    def __str__(self):
        return self.name


class Rack:
    def __init__(self, seed, source, size, folder):
        self.chance, self.source, self.clock = random.Random(seed), source, Clock()
        self.server, self.oracle, self.trace = Server(self.clock), Oracle(self), deque(maxlen=400)
        self.under_driver = SOURCES[source]["peers"] == "clique"
        self.by_address = source.endswith("ips")
        self.spare_slots = self.chance.choice((0, 1))
        self._numbers, self._links_noted = itertools.count(1), False
        self.nodes = [Node(f"n{n}", self.new_address(), Path(folder, str(n))) for n in range(size)]
        metadata = {"name": "job", "uid": DOMAIN}
        self.server.put("computedomains", {"metadata": metadata, "spec": {"numNodes": size}})
        for node in self.nodes:
            node.folder.mkdir(exist_ok=True)
            self.leave_behind(node, "")
            node.given_file = str(node.folder / "given") * (source == "file")
        self.give_files(self.nodes)
        for node in self.nodes:
            self.clock.after(self.chance.random(), lambda node=node: self.add_pod(node))
        self.clock.after(SWEEP, self._sweep)

    def note(self, what):
        self.trace.append(f"{self.clock.now - 1000:8.2f}  {what}")

    def new_address(self):
        high, low = divmod(next(self._numbers), 200)
        return f"127.9.{high}.{low + 10}"

    def settings_of(self, pod):
        in_cluster = {"pod_name": pod.name, "pod_namespace": "ns", "pod_uid": pod.uid}
        return Settings(
            **SOURCES[self.source],
            **({} if self.source == "file" else in_cluster),
            node_name=pod.node.name,
            pod_ip=pod.address,
            domain=DOMAIN,
            domain_name="job",
            domain_namespace="jobs",
            slots=len(self.nodes) + self.spare_slots,
            nodes_file=pod.node.folder / "left-behind",
            hosts_file=Path(HOSTS),
            history_file=Path("/shared/history.json"),
            recovery_timeout=60,
        )

    def pods(self):
        return [pod for node in self.nodes for pod in node.pods]

    def daemons(self):
        return [node.imex for node in self.nodes if node.imex]

    def leave_behind(self, node, text):
        (node.folder / "left-behind").write_text(text)

    def give_files(self, members, text=None):
        lines = "".join(f"{member.address}\n" for member in members) if text is None else text
        for node in members if self.source == "file" else ():
            Path(node.given_file).write_text(lines)
            os.utime(node.given_file, (0, next(self._numbers)))  # real time stands still here
            node.given_lines = tuple(lines.split())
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

    def add_pod(self, node, address=None):
        node.address, name = address or node.address, f"{node}-pod{next(self._numbers)}"
        resource = {
            "metadata": {"name": name, "labels": {Settings.domain_label: DOMAIN}},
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
            self.clock.after(GRACE, lambda: pod.container_ended(-9))

    def rows(self):
        """Each object that has rows, with its kind, its rows and the patch that would set them."""
        for each in self.server.all("computedomaincliques"):
            yield "computedomaincliques", each, each["daemons"], lambda rows: {"daemons": rows}
        for each in self.server.all("computedomains"):
            if rows := each.get("status", {}).get("nodes"):
                yield "computedomains", each, rows, lambda rows: {"status": {"nodes": rows}}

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
            if not node.pods and not getattr(node, "absent", False):
                moves = self.source != "file" and self.chance.random() < 0.4
                self.add_pod(node, self.new_address() if moves else None)
        self.oracle.look()
        self.oracle.check_probes()

    def _tend(self, pod):
        if pod.ending and not pod.holder.alive:
            self.server.delete("pods", pod.name)
            pod.node.pods.remove(pod)
        elif not self.server.get("pods", pod.name) and not pod.ending and not pod.stuck:
            self.delete_pod(pod)
        elif self.source != "file":
            ready = pod.passes("check" if self.under_driver else "readiness")
            condition = {"type": "Ready", "status": str(ready)}
            self.server.patch("pods", pod.name, {"status": {"conditions": [condition]}})
