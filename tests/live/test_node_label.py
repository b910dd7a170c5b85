"""The Node's label, as the real scheduler sees it."""

from imexd.report.node_label import READY_LABEL
from tests.support.rack import RBAC
from tests.support.waiting import until

NODES = "/api/v1/nodes"


def allow_labelling(rack):
    metadata = {"name": rack.namespace}
    rules = [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch", "patch"]}]
    rack.cluster.call("POST", f"{RBAC}/clusterroles", {"metadata": metadata, "rules": rules})
    binding = {
        "metadata": metadata,
        "roleRef": {"kind": "ClusterRole", "name": rack.namespace},
        "subjects": [{"kind": "ServiceAccount", "name": rack.account, "namespace": rack.namespace}],
    }
    rack.cluster.call("POST", f"{RBAC}/clusterrolebindings", binding)


def submit(rack, node):
    """A job that could only go to this node."""
    spec = {
        "nodeSelector": {READY_LABEL: "true", "only": node.name},
        "serviceAccountName": rack.account,
        "containers": [{"name": "job", "image": "job"}],
    }
    rack.call("POST", "pods", body={"metadata": {"name": f"job-{node.name}"}, "spec": spec})


def is_scheduled(rack, node):
    """None until the scheduler has decided."""
    conditions = rack.call("GET", "pods", f"job-{node.name}")["status"].get("conditions", [])
    return conditions[0]["status"] == "True" if conditions else None


def test_jobs_avoid_a_node_that_is_cut_off_and_one_that_has_lost_a_gpu(rack, cluster, request):
    def labelled():
        found = cluster.call("GET", f"{NODES}?labelSelector={READY_LABEL}=true")["items"]
        return [each["metadata"]["name"] for each in found]

    allow_labelling(rack)
    nodes = [rack.add(f"{rack.namespace}-{number}") for number in range(4)]
    room = {"cpu": "8", "memory": "32Gi", "pods": "20"}
    for node in nodes:
        metadata = {"name": node.name, "labels": {"only": node.name}}
        cluster.call("POST", NODES, {"metadata": metadata, "status": {"allocatable": room}})
        request.addfinalizer(lambda n=node: cluster.call("DELETE", f"{NODES}/{n.name}"))
        cluster.call("PATCH", f"{NODES}/{node.name}", {"spec": {"taints": None}})
        node.start(IMEXD_LABEL_NODE="true", IMEXD_FABRIC_INTERVAL="2")
    names = [node.name for node in nodes]
    until(lambda: labelled() == names)

    healthy, _, cut_off, without_gpu = nodes
    cut_off.machine.set(blocked=" ".join(node.address for node in nodes if node is not cut_off))
    without_gpu.machine.set(smi="lost")
    until(lambda: labelled() == names[:2])
    cluster.start_controllers()
    request.addfinalizer(lambda: cluster.stop("kube-controller-manager", "kube-scheduler"))
    tried = healthy, cut_off, without_gpu
    for node in tried:
        submit(rack, node)
    until(lambda: [is_scheduled(rack, node) for node in tried] == [True, False, False])

    healthy.stop()
    assert labelled() == [names[1]]
    assert [node.starts for node in nodes] == [1] * 4


def test_a_supervisor_that_finds_no_holder_removes_the_label_that_the_last_one_left(
    rack, cluster, request
):
    allow_labelling(rack)
    node = rack.add(f"{rack.namespace}-0")
    path, labels = f"{NODES}/{node.name}", {READY_LABEL: "true", "other": "kept"}
    cluster.call("POST", NODES, {"metadata": {"name": node.name, "labels": labels}})
    request.addfinalizer(lambda: cluster.call("DELETE", path))

    node.start(IMEXD_LABEL_NODE="true", IMEXD_HOLDER=str(node.state_dir / "holder.sock"))

    until(lambda: cluster.call("GET", path)["metadata"]["labels"] == {"other": "kept"})
