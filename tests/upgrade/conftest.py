"""The chart on a real API server, with the real DaemonSet controller. The kubelet is a stand-in."""

import datetime
import json
import time

import pytest

from imexd.cli.main import main
from imexd.kube.api import path_of
from imexd.peers.model import CLIQUE_LABEL
from tests.support.chart import by_kind, render
from tests.support.waiting import until

NODES = "a0", "a1", "a2", "b0", "b1", "c0", "d0"  # the letter is the rack


@pytest.fixture(scope="module")
def nodes(cluster):
    for name in NODES:
        metadata = {"name": name, "labels": {"upgrade-test": "all", f"rack-{name[0]}": "yes"}}
        cluster.call("POST", "/api/v1/nodes", {"metadata": metadata})
    cluster.start_controllers()
    cluster.stop("kube-scheduler")  # it would wait for the host ports of the last test's pods
    yield
    cluster.stop("kube-controller-manager")
    for name in NODES:
        cluster.call("DELETE", f"/api/v1/nodes/{name}")


def running():
    return {"running": {"startedAt": datetime.datetime.now(datetime.UTC).strftime("%FT%TZ")}}


class Kubelet:
    """Restarts a container whose image has changed. The image's tag says how it then behaves."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.namespace = cluster, folder, cluster.new_namespace()
        self.values = {"nodeSelector": {"upgrade-test": "all"}, "upgradeHook": {"enabled": True}}
        self.dead = set()
        self.started = []  # for each step, the nodes on which it started a supervisor
        self.now, self.on_step = 0, lambda: None

    def apply(self, tag, **values):
        self.values |= {"image": {"tag": tag}, **values}
        text = render(self.cluster, self.values, self.namespace)
        self.job = by_kind(text)["Job"]["spec"]["template"]["spec"]
        text = "---".join(each for each in text.split("---") if "kind: Job" not in each)
        self.cluster.run("kubectl", "apply", "-f", "-", text=text)

    def install(self, tag="1", count=0, **values):
        self.apply(tag, **values)
        path = path_of("pods", self.namespace)
        until(lambda: len(self.cluster.call("GET", path)["items"]) == (count or len(NODES)))
        for pod in self.cluster.call("GET", path)["items"]:
            wanted = pod["spec"]["affinity"]["nodeAffinity"]
            (term,) = wanted["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
            target = {"name": term["matchFields"][0]["values"][0]}
            binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": target}
            self.cluster.call("POST", f"{path}/{pod['metadata']['name']}/binding", binding)
        account = self.job["serviceAccountName"]
        until(lambda: self.cluster.allows(self.namespace, account, "patch", "pods"))
        user = {"token": self.cluster.token(self.namespace, account)}
        self.kubeconfig = self.folder / "hook.kubeconfig"
        self.cluster.write_kubeconfig(self.kubeconfig, user, namespace=self.namespace)
        self.step()
        self.started.clear()

    def upgrade(self, *arguments):
        """With the hook's account."""
        return main(["upgrade", f"--kubeconfig={self.kubeconfig}", *arguments])

    def pods(self):
        found = self.cluster.call("GET", path_of("pods", self.namespace))["items"]
        return {pod["spec"].get("nodeName"): pod for pod in found}

    def tags(self):
        return {name: tag_of(pod) for name, pod in self.pods().items()}

    def patch(self, pod, body, part=""):
        name = pod["metadata"]["name"]
        self.cluster.call("PATCH", path_of("pods", self.namespace, name + part), body)

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        """In the place of the command's own clock."""
        self.now += seconds
        self.on_step()
        self.step()

    def step(self):
        started = []
        for name, pod in self.pods().items():
            old = next(iter(pod["status"].get("containerStatuses", [])), {"restartCount": -1})
            if name in self.dead or not name:
                continue
            if old.get("image") != pod["spec"]["containers"][0]["image"]:
                started.append(name)
                self.start(pod, old["restartCount"] + 1)
            elif tag_of(pod) == "crashes-later" and self.now % 10 == 0:
                self.start(pod, old["restartCount"] + 1)
        self.started += [started] if started else []

    def start(self, pod, restarts):
        tag, state = tag_of(pod), running()
        if tag == "mistyped":
            restarts -= 1
            state = {"waiting": {"reason": "ImagePullBackOff", "message": "not found"}}
        elif tag == "crashes":
            restarts += 1
            state = {"waiting": {"reason": "CrashLoopBackOff"}}
        self.set_status(pod, state, restarts, ready="running" in state and tag != "unready")
        if tag == "mute":
            self.report(pod, at=1)
        elif "running" in state:
            self.report(pod, **self.oddity(pod))

    def oddity(self, pod):
        cause = {"code": "imex-silent", "cause": "IMEX does not answer", "fix": ""}
        unready = {"ready": False, "usable": False, "phase": "not-ready", "reason": cause}
        return {
            "unready": unready,
            "restarts-imex": {"restarts": 1},
            "bad-on-c0": unready if pod["spec"]["nodeName"] == "c0" else {},
        }.get(tag_of(pod), {})

    def set_status(self, pod, state, restarts, *, ready):
        image, inits = pod["spec"]["containers"][0]["image"], pod["spec"].get("initContainers", [])
        last = {"terminated": {"exitCode": 1, "message": "cannot start"}} if restarts > 1 else {}
        supervisor = {"name": "imexd", "image": image, "state": state, "lastState": last}
        holder = {"state": running(), "ready": True}
        status = {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [supervisor | {"ready": ready, "restartCount": restarts}],
            "initContainerStatuses": pod["status"].get("initContainerStatuses")
            or [holder | {"name": c["name"], "image": c["image"]} for c in inits[-1:]],
        }
        self.patch(pod, {"status": status}, "/status")

    def report(self, pod, **changes):
        name = pod["spec"]["nodeName"]
        report = {"v": 1, "at": int(time.time()), "phase": "ready", "ready": True, "usable": True}
        report |= {"slot": int(name[1]), "links": {"connected": "0-2"}, "daemon": "READY"}
        report |= {"imexd": tag_of(pod), "restarts": 0, "blockers": [], **changes}
        labels, notes = {CLIQUE_LABEL: f"rack-{name[0]}.1"}, {"imexd/status": json.dumps(report)}
        self.patch(pod, {"metadata": {"labels": labels, "annotations": notes}})


def tag_of(pod):
    return pod["spec"]["containers"][0]["image"].rpartition(":")[2]


@pytest.fixture
def kubelet(cluster, nodes, tmp_path):
    kubelet = Kubelet(cluster, tmp_path)
    yield kubelet
    cluster.run("kubectl", "-n", kubelet.namespace, "delete", "daemonset", "--all", "--wait=false")
