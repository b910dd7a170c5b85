"""Simulated nodes as pods of a real API server, under the shipped Role. Plays the kubelet."""

import itertools
import json
import shutil

import yaml

from imexd.common.settings import Settings
from imexd.kube.api import path_of
from imexd.peers.model import CLIQUE_LABEL, NOWHERE
from imexd.sim.knobs import DEFAULTS
from tests.support.tools import MANIFESTS
from tests.support.waiting import until

DOMAIN_LABEL, DOMAIN, CLIQUE = Settings.domain_label, "domain-a", DEFAULTS["clique"]
OTHER_CLIQUE = "5a1e0000-9999-4222-8333-00000000c0de.32766"
RBAC = "/apis/rbac.authorization.k8s.io/v1"


def agree(nodes):
    """Whether all are ready, with one nodes file that has exactly their addresses behind it."""
    if not all(node.ready for node in nodes):
        return False
    lines = nodes[0].lines
    addresses = sorted(address for _, address in lines if address != NOWHERE)
    same = all(node.lines == lines for node in nodes)
    return same and addresses == sorted(node.address for node in nodes)


def slots_of(nodes):
    return {node.name: node.status.get("slot") for node in nodes}


class PodRack:
    def __init__(self, cluster, fleet):
        self.cluster, self.fleet = cluster, fleet
        self.namespace = cluster.new_namespace()
        self.variables = {"IMEXD_PEERS": "pods", "POD_NAMESPACE": self.namespace}
        self.url = None  # of a proxy, if the nodes are to go through one
        self._numbers = itertools.count()
        account, self.role, binding = self.rbac()
        self.account = account["metadata"]["name"]
        self.call("POST", "serviceaccounts", body=account)
        cluster.call("POST", f"{RBAC}/namespaces/{self.namespace}/roles", self.role)
        cluster.call("POST", f"{RBAC}/namespaces/{self.namespace}/rolebindings", binding)
        until(lambda: cluster.allows(self.namespace, self.account, "patch", "pods"))
        self.token = cluster.token(self.namespace, self.account)

    def rbac(self):
        return yaml.safe_load_all((MANIFESTS / "base/rbac.yaml").read_text())

    def revoke(self, verb, resource):
        for rule in self.role["rules"]:
            if resource in rule["resources"]:
                group = rule["apiGroups"][0]
                rule["verbs"].remove(verb)
        self.role["rules"] = [rule for rule in self.role["rules"] if rule["verbs"]]
        self.put_role(self.role)
        until(lambda: not self.cluster.allows(self.namespace, self.account, verb, resource, group))

    def put_role(self, role):
        self.cluster.call("PUT", f"{RBAC}/namespaces/{self.namespace}/roles/{self.account}", role)

    def call(self, method, resource, name="", body=None):
        return self.cluster.call(method, path_of(resource, self.namespace, name), body)

    def items(self, resource):
        return self.call("GET", resource)["items"]

    def create_pod(self, node_name, address, labels=None, annotations=None):
        metadata = {
            "name": f"{node_name}-pod{next(self._numbers)}",
            "labels": {DOMAIN_LABEL: DOMAIN, **(labels or {})},
            "annotations": annotations or {},
        }
        spec = {
            "nodeName": node_name,
            "serviceAccountName": self.account,
            "containers": [{"name": "imexd", "image": "imexd"}],
        }
        pod = self.call("POST", "pods", body={"metadata": metadata, "spec": spec})
        return self.set_address(metadata["name"], address) if address else pod

    def set_address(self, pod_name, address):
        return self.set_status(pod_name, phase="Running", podIP=address, podIPs=[{"ip": address}])

    def set_status(self, pod_name, **status):
        return self.call("PATCH", "pods", f"{pod_name}/status", {"status": status})

    def stand_in(self, name, slot, address=None, labels=None, **claim):
        """A pod that has claimed a slot, with no process behind it."""
        labels = {CLIQUE_LABEL: CLIQUE, **(labels or {})}
        terms = {"clique": labels[CLIQUE_LABEL], "slots": 18, "addressing": "names"}
        text = json.dumps({"v": 1, "slot": slot, "since_ms": 2 * 10**12, **terms, **claim})
        return self.create_pod(
            name, address or self.fleet.new_address(), labels, {"imexd/slot": text}
        )

    def schedule(self, node):
        """Give the node a new pod, not yet started."""
        pod = self.create_pod(node.name, node.address)
        kubeconfig = node.folder / "kubeconfig"
        self.cluster.write_kubeconfig(kubeconfig, {"token": self.token}, self.url)
        identity = {"POD_NAME": pod["metadata"]["name"], "POD_UID": pod["metadata"]["uid"]}
        node.variables |= {**self.variables, **identity, "KUBECONFIG": str(kubeconfig)}
        return node

    def add(self, name=None, **knobs):
        return self.schedule(self.fleet.machine(name, **knobs))

    def form(self, count, *command, knobs=None, **variables):
        self.variables |= variables
        nodes = [self.add(**(knobs or {})) for _ in range(count)]
        for node in nodes:
            node.start(*command)
        until(lambda: agree(nodes))
        return nodes

    def delete_pod(self, node, grace=0):
        self.call("DELETE", "pods", node.variables["POD_NAME"], {"gracePeriodSeconds": grace})

    def remove(self, node):
        node.stop()
        self.delete_pod(node)
        shutil.rmtree(node.state_dir, ignore_errors=True)
        node.hosts_file.write_text("127.0.0.1\tlocalhost\n")

    def replace(self, node, *command, address=None):
        self.remove(node)
        node.address = address or self.fleet.new_address()
        self.schedule(node).start(*command)

    def annotate(self, node, **annotations):
        notes = {f"imexd/{key}": value for key, value in annotations.items()}
        self.call("PATCH", "pods", node.variables["POD_NAME"], {"metadata": {"annotations": notes}})

    def requests(self):
        return self.cluster.requests(self.namespace)

    def forbidden(self):
        return [each for each in self.requests() if each["responseStatus"]["code"] == 403]
