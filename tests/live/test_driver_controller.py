"""NVIDIA's own chart, controller and daemon, with imexd swapped in as the docs say.

GO_SOURCE names a checkout of the driver, v25.8.1 or later. GO_CONTROLLER and GO_DAEMON name the
binaries built from it. The test plays the kubelet and NVIDIA's kubelet plugin.
"""

import json
import re
import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.container import ContainedNode
from tests.support.driver import CHECK, RUN, DomainRack, named_by, start_go_daemon
from tests.support.rack import CLIQUE, DOMAIN_LABEL
from tests.support.tools import ROOT
from tests.support.waiting import until

NAMESPACE = "driver"


def documented_patch():
    text = (ROOT / "docs/deploy-current-driver.md").read_text()
    return re.search(r"-p '(.*--image-name.*)'", text)[1].replace("REGISTRY", "example.test")


def given(container):
    return {each["name"]: each["value"] for each in container["env"] if "value" in each}


class RealRack(DomainRack):
    """Its roles, CRDs and pods' variables are those that NVIDIA's chart and controller make."""

    def __init__(self, cluster, fleet):
        self.cluster, self.fleet = cluster, fleet
        self.namespace, self.jobs = NAMESPACE, cluster.new_namespace()
        self.account = "compute-domain-daemon-service-account"
        self.token = cluster.token(NAMESPACE, self.account)
        self._numbers = iter(range(100))
        self.domain = self.create_domain(3)
        path = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets"
        (daemon_set,) = until(
            lambda: cluster.call("GET", f"{path}?labelSelector={DOMAIN_LABEL}")["items"]
        )
        self._status_path = f"{path}/{daemon_set['metadata']['name']}/status"
        (self.container,) = daemon_set["spec"]["template"]["spec"]["containers"]
        self.variables = given(self.container) | {
            "POD_NAMESPACE": NAMESPACE,
            "CLIQUE_ID": CLIQUE,
            "COMPUTE_DOMAIN_UUID": self.domain,
            "COMPUTE_DOMAIN_NAME": "training",
            "COMPUTE_DOMAIN_NAMESPACE": self.jobs,
        }

    def report_ready(self, nodes):
        """v25.8 goes by the DaemonSet's count, and later releases by the rows."""
        for node in nodes:
            ready = {"type": "Ready", "status": "True"}
            self.set_status(node.variables["POD_NAME"], conditions=[ready])
        self.cluster.call("PATCH", self._status_path, {"status": {"numberReady": len(nodes)}})


def start_controller(cluster, fleet, source):
    listed = cluster.run("kubectl", "-n", NAMESPACE, "get", "deployments", "-o", "json")
    spec = json.loads(listed)["items"][0]["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    controller = fleet.machine("controller", kind=ContainedNode)
    controller.mounts |= {"/templates": source / "templates", "/go": named_by("GO_CONTROLLER")}
    controller.variables = given(container) | {"POD_NAME": "controller", "NAMESPACE": NAMESPACE}
    token = cluster.token(NAMESPACE, spec["serviceAccountName"])
    controller.mount_token(cluster, NAMESPACE, token)
    controller.start(["/go", *container["args"]])


@pytest.mark.parametrize("cliques", ["as shipped", "off"])
def test_the_swap_survives_an_upgrade_and_the_controller_sees_a_mixed_domain_ready(
    fleet, tmp_path, namespaces, cliques
):
    source = named_by("GO_SOURCE")
    (chart,) = source.glob("deployments/helm/*")
    helm = ["nvidia", chart, "-n", NAMESPACE, "--set", "gpuResourcesEnabledOverride=true"]
    if cliques == "off":
        if not list(chart.glob("crds/*cliques*")):
            pytest.skip("this release has no cliques to turn off")
        helm += ["--set", "featureGates.ComputeDomainCliques=false"]
    (folder := tmp_path / "cluster").mkdir()
    with Cluster(folder) as cluster:  # its own, since NVIDIA's CRDs would replace ours
        cluster.run("helm", "install", *helm, "--create-namespace")
        deployment = cluster.run("kubectl", "-n", NAMESPACE, "get", "deployments", "-o", "name")
        cluster.run(
            "kubectl", "-n", NAMESPACE, "patch", deployment.strip(), "-p", documented_patch()
        )
        cluster.run("helm", "upgrade", *helm, "--set", "image.tag=next")
        start_controller(cluster, fleet, source)
        rack = RealRack(cluster, fleet)
        assert rack.container["image"].startswith("example.test/imexd:")

        theirs, ours, plain = nodes = [rack.add() for _ in range(3)]
        start_go_daemon(theirs, "GO_DAEMON")
        ours.start(RUN)
        plain.start(RUN, CLIQUE_ID="")
        until(lambda: ours.links == {theirs.name: "connected"} and plain.ready)
        rack.report_ready(nodes)
        until(lambda: rack.table().get("status", {}).get("status") == "Ready")
        until(lambda: [row["status"] for row in rack.rows().values()] == ["Ready"] * 3)
        assert ours.execute(*CHECK).returncode == ours.execute("imexd", "doctor").returncode == 0

        theirs.stop(signal.SIGKILL)  # so that it is the controller that prunes its row
        rack.delete_pod(theirs)
        until(lambda: ours.links == {})
        assert (ours.starts, ours.stop()) == (1, 0)
        until(lambda: list(rack.rows()) == [plain.name])
