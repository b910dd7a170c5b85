"""The pods that NVIDIA's current driver makes: their environment, files and RBAC, and no more."""

import shutil
import uuid

from tests.support.cluster import RefusedError
from tests.support.container import ContainedNode
from tests.support.rack import CLIQUE, DOMAIN_LABEL, PodRack
from tests.support.waiting import until

RUN = ("compute-domain-daemon", "-v", "4", "run")
CHECK = ("compute-domain-daemon", "-v", "4", "check")
GROUP = "resource.nvidia.com"
CONFIG_TEMPLATE = """\
# A config with the two fields that the driver leaves open.
DAEMONIZE=0
LOG_FILE_NAME=
IMEX_NODE_CONFIG_FILE={{ .IMEXDaemonNodesConfigPath }}
IMEX_CMD_BIND_INTERFACE_IP={{ .IMEXCmdBindInterfaceIP }}
"""


def define(cluster, group, version, kind, properties):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "properties": properties}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
    }
    path, name = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{plural}.{group}"
    try:
        cluster.call("POST", path, {"metadata": {"name": name}, "spec": spec})
    except RefusedError as error:
        if error.status != 409:
            raise
    cluster.run("kubectl", "wait", "--for=condition=Established", f"crd/{name}")
    # The first list fills the server's cache, and is told to come back meanwhile.
    cluster.run("kubectl", "get", "--raw", f"/apis/{group}/{version}/{plural}?resourceVersion=0")


def define_cliques(cluster):
    text = {"type": "string"}
    row = {
        "type": "object",
        "required": ["nodeName", "ipAddress", "cliqueID"],
        "properties": {
            **dict.fromkeys(("nodeName", "ipAddress", "cliqueID"), text),
            "index": {"type": "integer"},
            "status": {**text, "enum": ["Ready", "NotReady"], "default": "NotReady"},
            "future": text,  # stands for a field of a later driver
        },
    }
    by_node = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["nodeName"]}
    properties = {"daemons": {"type": "array", "items": row, **by_node}, "future": text}
    define(cluster, GROUP, "v1beta1", "ComputeDomainClique", properties)


class DriverRack(PodRack):
    def __init__(self, cluster, fleet):
        define_cliques(cluster)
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
            "FEATURE_GATES": "ComputeDomainCliques=true,IMEXDaemonsWithDNSNames=true,",
        }

    def rbac(self):
        account, role, binding = super().rbac()
        reads = ["get", "list", "watch"]
        role["rules"] = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": [*reads, "patch"]},
            {
                "apiGroups": [GROUP],
                "resources": ["computedomaincliques"],
                "verbs": [*reads, "create", "update", "patch"],
            },
        ]
        return account, role, binding

    def add(self, name=None, **knobs):
        node = self.fleet.machine(name, kind=ContainedNode, **knobs)
        node.volume("/imexd", node.folder / "imexd")
        (node.folder / "imexd/imexd.cfg.tmpl").write_text(CONFIG_TEMPLATE)
        node.nodes_file = node.folder / "imexd/nodes.cfg"
        return self.schedule(node)

    def schedule(self, node):
        metadata = self.create_pod(node.name, node.address, {DOMAIN_LABEL: self.domain})["metadata"]
        identity = {"POD_NAME": metadata["name"], "POD_UID": metadata["uid"]}
        node.variables = {
            **self.variables,
            **identity,
            "NODE_NAME": node.name,
            "POD_IP": node.address,
        }
        shutil.rmtree(node.state_dir, ignore_errors=True)
        node.state_dir.mkdir()
        node.mount_token(self.cluster, self.namespace, self.token)
        return node

    def clique(self):
        return next(iter(self.items("computedomaincliques")), {})

    def rows(self):
        return {row["nodeName"]: row for row in self.clique().get("daemons") or []}

    def edit_clique(self, change):
        def attempt():
            change(clique := self.clique())
            try:
                return self.call("PUT", "computedomaincliques", clique["metadata"]["name"], clique)
            except RefusedError as error:
                if error.status != 409:
                    raise

        until(attempt)
