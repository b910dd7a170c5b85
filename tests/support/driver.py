"""The pods that NVIDIA's driver makes: their environment, files and RBAC, and no more."""

import os
import shutil
import uuid
from pathlib import Path

import pytest

from imexd.kube.api import path_of
from tests.support.cluster import RefusedError
from tests.support.container import ContainedNode
from tests.support.rack import CLIQUE, DOMAIN_LABEL, RBAC, PodRack
from tests.support.waiting import until

RUN = ("compute-domain-daemon", "-v", "4", "run")
CHECK = ("compute-domain-daemon", "-v", "4", "check")
GROUP = "resource.nvidia.com"
TEXT = {"type": "string"}
READINESS = {**TEXT, "enum": ["Ready", "NotReady"], "default": "NotReady"}
CONFIG_TEMPLATE = """\
# A config with the two fields that the driver leaves open.
DAEMONIZE=0
LOG_FILE_NAME=
IMEX_NODE_CONFIG_FILE={{ .IMEXDaemonNodesConfigPath }}
IMEX_CMD_BIND_INTERFACE_IP={{ .IMEXCmdBindInterfaceIP }}
"""


def named_by(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name that part of NVIDIA's driver")
    return Path(os.environ[variable]).absolute()


def start_go_daemon(node, variable):
    node.mounts["/go-daemon"] = named_by(variable)
    node.start(["/go-daemon", *RUN[1:]])


def define(cluster, group, version, kind, properties, **more):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": properties}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema, **more}],
    }
    path, name = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{plural}.{group}"
    try:
        cluster.call("POST", path, {"metadata": {"name": name}, "spec": spec})
    except RefusedError as error:
        if error.status != 409:
            raise
        return
    cluster.run("kubectl", "wait", "--for=condition=Established", f"crd/{name}")
    # The first list fills the server's cache, and is told to come back meanwhile.
    cluster.run("kubectl", "get", "--raw", f"/apis/{group}/{version}/{plural}?resourceVersion=0")


def rows_schema(key):
    row = {
        "type": "object",
        "required": [key, "ipAddress", "cliqueID"],
        "properties": {
            **dict.fromkeys((key, "ipAddress", "cliqueID"), TEXT),
            "index": {"type": "integer"},
            "status": READINESS,
            "future": TEXT,  # stands for a field of a later driver
        },
    }
    by_node = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]}
    return {"type": "array", "items": row, **by_node}


def define_resources(cluster):
    properties = {"daemons": rows_schema("nodeName"), "future": TEXT}
    define(cluster, GROUP, "v1beta1", "ComputeDomainClique", properties)
    status = {"nodes": rows_schema("name"), "status": READINESS}
    properties = {
        "spec": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        "status": {"type": "object", "required": ["status"], "properties": status},
    }
    define(cluster, GROUP, "v1beta1", "ComputeDomain", properties, subresources={"status": {}})


def rule(group, resources, verbs):
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


class DriverRack(PodRack):
    """The current driver, with a ComputeDomainClique."""

    key = "nodeName"
    gates = "ComputeDomainCliques=true,IMEXDaemonsWithDNSNames=true,"

    def __init__(self, cluster, fleet):
        define_resources(cluster)
        super().__init__(cluster, fleet)
        self.domain = str(uuid.uuid4())
        self.variables = {
            "CLIQUE_ID": CLIQUE,
            "COMPUTE_DOMAIN_UUID": self.domain,
            "COMPUTE_DOMAIN_NAME": "training",
            "COMPUTE_DOMAIN_NAMESPACE": "jobs",
            "POD_NAMESPACE": self.namespace,
            "MAX_NODES_PER_IMEX_DOMAIN": "18",
            "LOG_VERBOSITY": "4",
            "FEATURE_GATES": self.gates,
        }

    def rbac(self):
        account, role, binding = super().rbac()
        role["rules"] = [
            rule("", "pods", "get list watch patch"),
            rule(GROUP, "computedomaincliques", "get list watch create update patch"),
        ]
        return account, role, binding

    def add(self, name=None, **knobs):
        node = self.fleet.machine(name, kind=ContainedNode, **knobs)
        node.volume("/imexd", node.folder / "imexd")
        (node.folder / "imexd/imexd.cfg.tmpl").write_text(CONFIG_TEMPLATE)
        node.nodes_file = node.folder / "imexd/nodes.cfg"
        return self.schedule(node)

    def pod_variables(self, name, address):
        """Make a pod, and give its environment."""
        metadata = self.create_pod(name, address, {DOMAIN_LABEL: self.domain})["metadata"]
        identity = {"POD_NAME": metadata["name"], "POD_UID": metadata["uid"]}
        return {**self.variables, **identity, "NODE_NAME": name, "POD_IP": address}

    def schedule(self, node):
        node.variables = self.pod_variables(node.name, node.address)
        shutil.rmtree(node.state_dir, ignore_errors=True)
        node.state_dir.mkdir()
        node.mount_token(self.cluster, self.namespace, self.token)
        return node

    def clique(self):
        return next(iter(self.items("computedomaincliques")), {})

    def table(self):
        """The object that holds the rows."""
        return self.clique()

    def path(self):
        return path_of("computedomaincliques", self.namespace, f"{self.domain}.{CLIQUE}")

    def rows_of(self, table):
        return table.setdefault("daemons", [])

    def rows(self):
        return {row[self.key]: row for row in self.rows_of(self.table())}

    def indices(self):
        return {name: row["index"] for name, row in self.rows().items()}

    def foreign_row(self, name, index, **fields):
        row = {self.key: name, "ipAddress": self.fleet.new_address(), "cliqueID": CLIQUE}
        return {**row, "index": index, "future": "x", **fields}

    def edit_rows(self, change, subresource=""):
        """`change` alters the list of rows in place."""

        def attempt():
            change(self.rows_of(table := self.table()))
            try:
                return self.cluster.call("PUT", self.path() + subresource, table)
            except RefusedError as error:
                if error.status != 409:
                    raise

        until(attempt)

    def record_form(self, form):
        patch = {"metadata": {"annotations": {"imexd/slot-names": form}}}
        self.cluster.call("PATCH", self.path(), patch)


class DomainRack(DriverRack):
    """The current driver without cliques: the rows are in a ComputeDomain of another namespace."""

    key = "name"
    gates = "ComputeDomainCliques=false,IMEXDaemonsWithDNSNames=true,"

    def __init__(self, cluster, fleet, addresses_for=0):
        """`addresses_for` turns the names off, and is the domain's numNodes."""
        super().__init__(cluster, fleet)
        self.jobs = cluster.new_namespace()
        self._grant_domains()
        self.domain = self.create_domain(addresses_for)
        if "Cliques" in self.gates:  # as its controller does; v25.8 leaves that to the daemons
            cluster.call("PATCH", f"{self.path()}/status", {"status": {"status": "NotReady"}})
        self.variables |= {
            "COMPUTE_DOMAIN_UUID": self.domain,
            "COMPUTE_DOMAIN_NAMESPACE": self.jobs,
        }
        if addresses_for:
            self.variables["FEATURE_GATES"] = self.gates.replace("Names=true", "Names=false")

    def _grant_domains(self):
        name = {"name": "daemon"}
        rules = [rule(GROUP, "computedomains computedomains/status", "get list watch update patch")]
        account = {"kind": "ServiceAccount", "name": self.account, "namespace": self.namespace}
        binding = {"metadata": name, "roleRef": {"kind": "Role", **name}, "subjects": [account]}
        self.cluster.call(
            "POST", f"{RBAC}/namespaces/{self.jobs}/roles", {"metadata": name, "rules": rules}
        )
        self.cluster.call("POST", f"{RBAC}/namespaces/{self.jobs}/rolebindings", binding)
        user = f"system:serviceaccount:{self.namespace}:{self.account}"
        asked = {
            "namespace": self.jobs,
            "verb": "get",
            "group": GROUP,
            "resource": "computedomains",
        }
        review = {"spec": {"user": user, "resourceAttributes": asked}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        until(lambda: self.cluster.call("POST", path, review)["status"]["allowed"])

    def create_domain(self, nodes=0):
        spec = {"numNodes": nodes, "channel": {"resourceClaimTemplate": {"name": "channel"}}}
        kind = {"apiVersion": f"{GROUP}/v1beta1", "kind": "ComputeDomain"}
        body = {**kind, "metadata": {"name": "training"}, "spec": spec}
        return self.cluster.call("POST", self.path().rpartition("/")[0], body)["metadata"]["uid"]

    def table(self):
        return self.cluster.call("GET", self.path())

    def path(self):
        return path_of("computedomains", self.jobs, "training")

    def rows_of(self, table):
        return table.setdefault("status", {}).setdefault("nodes", [])

    def edit_rows(self, change):
        super().edit_rows(change, "/status")


class OldRack(DomainRack):
    """v25.8, whose pods may not be patched."""

    gates = "IMEXDaemonsWithDNSNames=true,MPSSupport=false,"

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.role["rules"] = [rule("", "pods", "get list watch patch")]
        self.revoke("patch", "pods")

    def pod_variables(self, name, address):
        variables = super().pod_variables(name, address)
        del variables["POD_UID"]
        return variables
