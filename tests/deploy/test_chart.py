"""The chart, the kustomize base and the driver's template, against a real API server."""

import copy
import json
import re

import pytest

from imexd.kube.api import path_of
from imexd.peers.model import CLIQUE_LABEL
from tests.support.chart import CHART, STRICT_APPLY, by_kind, containers_of, pod_spec, render
from tests.support.cluster import Cluster, RefusedError
from tests.support.container import ContainedNode
from tests.support.driver import define
from tests.support.nodes import is_linked
from tests.support.rack import DOMAIN_LABEL
from tests.support.tools import MANIFESTS
from tests.support.waiting import until

EXTRA = {"name": "extra", "image": "extra"}
VALUES = {
    "default": {},
    "simulate": {"simulate": True, "probes": {"type": "http"}, "hostNetwork": False},
    "dra": {"nvidia": {"mode": "draClaim", "resourceClaimTemplateName": "imex"}},
    "runtime": {"nvidia": {"mode": "runtimeClass"}, "hostPID": True},
    "jobs": {"channels": [0, 1], "labelNode": True, "nvidia": {"hostManaged": True}},
    "observe": {"observe": True},
    "old-image": {"image": {"tag": "0.1.0"}},
    "given-account": {
        "serviceAccount": {"create": False, "name": "mine"},
        "rbac": {"create": False},
    },
    "everything": {
        "image": {"digest": "sha256:" + "a" * 64, "pullPolicy": "Always"},
        "imagePullSecrets": [{"name": "pull"}],
        "nameOverride": "agent",
        "labels": {"team": "gpu"},
        "annotations": {"a": "b"},
        "podLabels": {"tier": "1"},
        "podAnnotations": {"c": "d"},
        "affinity": {"nodeAffinity": {}},
        "hostIPC": True,
        "updateStrategy": {"type": "RollingUpdate", "maxUnavailable": "10%"},
        "minReadySeconds": 5,
        "terminationMessagePath": "/dev/last-words",
        "imex": {"config": {"LOG_FILE_MAX_SIZE": 10485760}, "tls": {"secretName": "tls"}},
        "probes": {"liveness": {"periodSeconds": 20}},
        "securityContext": {"privileged": True},
        "resources": {"limits": {"memory": "8Gi"}},
        "extraArgs": ["--hang-timeout=1m"],
        "extraEnv": [{"name": "IMEXD_LOG_LEVEL", "value": "debug"}],
        "extraEnvFrom": [{"configMapRef": {"name": "more"}}],
        "extraVolumes": [{"name": "extra", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        "initContainers": [{**EXTRA, "name": "first"}],
        "sidecars": [EXTRA],
        "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "prometheusRule": {"enabled": True},
    },
}


@pytest.mark.parametrize("name", VALUES)
def test_each_set_of_values_lints_and_is_strictly_valid(cluster, tmp_path, name):
    for kind in ("PodMonitor", "PrometheusRule") if name == "everything" else ():
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        define(cluster, "monitoring.coreos.com", "v1", kind, {"spec": anything})
    (values := tmp_path / "values.json").write_text(json.dumps(VALUES[name]))
    cluster.run("helm", "lint", "--strict", CHART, "-f", values)
    text = render(cluster, VALUES[name])

    assert cluster.run(*STRICT_APPLY, text=text).count("created") == text.count("\nkind: ")


@pytest.mark.parametrize("name", ["imex", "imexd"])
def test_each_mode_has_the_fewest_privileges_and_its_way_to_the_binaries(cluster, name):
    spec, container, env = pod_spec(render(cluster, VALUES["runtime"]), name)
    assert (spec["runtimeClassName"], env["NVIDIA_VISIBLE_DEVICES"]) == ("nvidia", "all")
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert not any("hostPath" in volume for volume in spec["volumes"])
    spec, container, env = pod_spec(render(cluster, VALUES["dra"]), name)
    assert container["resources"]["claims"] == [{"name": spec["resourceClaims"][0]["name"]}]
    assert "privileged" not in container["securityContext"]
    spec, container, env = pod_spec(render(cluster, {}), name)
    assert (env["NVIDIA_VISIBLE_DEVICES"], env["IMEXD_DRIVER_ROOT"]) == ("void", "/driver-root")
    assert container["securityContext"] == {"privileged": True, "readOnlyRootFilesystem": True}
    assert "runtimeClassName" not in spec
    assert "limits" not in container["resources"]


@pytest.mark.parametrize(
    ("version", "place"), [("1.26.0", "containers"), ("1.29.1-gke.1", "initContainers")]
)
def test_the_holder_is_a_native_sidecar_only_where_there_are_any(cluster, version, place):
    text = render(
        cluster, VALUES["jobs"] | {"admissionPolicy": {"enabled": False}}, version=version
    )
    spec, holder, env = pod_spec(text, "imex")
    supervisor = spec["containers"][0]

    assert spec[place][-1] == holder
    assert ("restartPolicy" in holder) == (place == "initContainers")
    assert not [key for key in holder if key.endswith("Probe")]
    assert (holder["env"], holder["volumeMounts"]) == (
        supervisor["env"],
        supervisor["volumeMounts"],
    )
    assert env["IMEXD_CHANNELS"] == "0,1"
    assert env["IMEXD_SET_IMEX_CMD_UNIX_DOMAIN_PATH"].endswith("/etc/nvidia-imex/imex_ctrl.sock")
    cluster.run(*STRICT_APPLY, text=text)


def test_persist_dat_is_in_memory_and_a_channel_can_be_made_in_the_driver_root(cluster):
    spec, container, env = pod_spec(render(cluster, {"channels": [0], "restart": "when-idle"}))
    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in spec["volumes"]}

    assert volumes[mounts["/var/run/nvidia-imex"]["name"]]["emptyDir"] == {"medium": "Memory"}
    assert (mounts["/driver-root"]["readOnly"], env["IMEXD_RESTART"]) == (False, "when-idle")


def test_an_api_server_that_limits_critical_pods_as_gke_does_admits_ours(tmp_path):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]}
    version = {"apiVersion": "apiserver.config.k8s.io/v1"}
    limits = {"limitedResources": [{"resource": "pods", "matchScopes": [scope]}]}
    quota = version | limits | {"kind": "ResourceQuotaConfiguration"}
    plugins = {"plugins": [{"name": "ResourceQuota", "configuration": quota}]}
    config = tmp_path / "admission.json"
    config.write_text(json.dumps(version | plugins | {"kind": "AdmissionConfiguration"}))

    def admits(version):
        namespace = gke.new_namespace()
        text = render(gke, {"admissionPolicy": {"enabled": False}}, namespace, version=version)
        gke.run("kubectl", "apply", "-f", "-", text=text)
        pod = {"metadata": {"name": "p"}, "spec": pod_spec(text)[0]}
        return gke.call("POST", path_of("pods", namespace), pod)

    with Cluster(tmp_path, flags=[f"--admission-control-config-file={config}"]) as gke:
        with pytest.raises(RefusedError, match="insufficient quota"):
            admits("1.34.0")
        assert admits("1.34.0-gke.1")


@pytest.mark.parametrize("mode", ["hostRoot", "runtimeClass"])
def test_an_observer_can_neither_write_to_the_host_nor_reach_the_api_nor_preempt(cluster, mode):
    text = render(cluster, {"observe": True, "nvidia": {"mode": mode}}, version="1.34.0-gke.1")
    spec, container, env = pod_spec(text)
    writable = [each["name"] for each in container["volumeMounts"] if not each.get("readOnly")]

    assert set(by_kind(text)) == {"DaemonSet", "ServiceAccount"}
    assert (list(containers_of(spec)), container["command"]) == (["imexd"], ["imexd", "observe"])
    assert (writable, container["ports"], env["IMEXD_PEERS"]) == (["state"], None, "file")
    assert (spec["automountServiceAccountToken"], spec.get("priorityClassName")) == (False, None)
    assert ("privileged" in container["securityContext"]) == (mode == "hostRoot")


def test_values_reach_the_pod(cluster):
    text = render(cluster, VALUES["everything"] | {"namespaceOverride": "elsewhere"})
    spec, container, env = pod_spec(text)

    assert container["image"] == "imexd@sha256:" + "a" * 64
    assert (env["IMEXD_SET_LOG_FILE_MAX_SIZE"], env["IMEXD_LOG_LEVEL"]) == ("10485760", "debug")
    assert env["IMEXD_SET_IMEX_SECURITY_TARGET_OVERRIDE"] == "auto"
    assert len(env) == len(container["env"])
    assert env["IMEXD_TERMINATION_LOG"] == container["terminationMessagePath"]
    assert "http" in [port["name"] for port in container["ports"]]
    assert "nodeSelector" not in spec
    assert by_kind(text)["DaemonSet"]["spec"]["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0
    assert {each["metadata"].get("namespace") for each in by_kind(text).values()} == {
        "elsewhere",
        None,
    }


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"slots": 0}, "slots"),
        ({"simulated": True}, "simulated"),
        ({"updateStrategy": {"maxSurge": 1}}, "maxSurge"),
        ({"nvidia": {"mode": "draClaim"}}, "set nvidia.resourceClaimTemplateName"),
        ({"channels": [0], "runtimeClassName": "nvidia"}, "channels .* set nvidia.mode=hostRoot"),
        ({"observe": True, "labelNode": True}, "cannot go with labelNode"),
        ({"imex": {"config": {"SERVER_PORT": 1}}}, "set imex.serverPort"),
    ],
)
def test_bad_values_are_refused_by_name(cluster, values, words):
    with pytest.raises(AssertionError, match=words):
        render(cluster, values)


def test_the_kustomize_base_is_the_charts_default(cluster):
    def essence(text):
        objects = by_kind(text)
        for each in objects.values():
            each["metadata"].pop("labels", None)
            if each["kind"].startswith("Validating"):
                each["metadata"].pop("namespace", None)
            for subject in each.get("subjects", []):
                subject.setdefault("namespace", "imexd")
        return objects

    built = cluster.run("kustomize", "build", MANIFESTS / "base")
    assert essence(built) == essence(render(cluster, {}, "imexd"))
    cluster.run("kubectl", "create", "namespace", "imexd")
    cluster.run(*STRICT_APPLY, text=built)


def as_kubelet(cluster, fleet, pod):
    """A node that has what the pod's spec asks for, and nothing else."""
    metadata, spec = pod["metadata"], pod["spec"]
    container, namespace = spec["containers"][0], metadata["namespace"]
    node = fleet.machine(spec["nodeName"], kind=ContainedNode)
    status = {"phase": "Running", "podIP": node.address, "podIPs": [{"ip": node.address}]}
    pod = cluster.call(
        "PATCH", path_of("pods", namespace, f"{metadata['name']}/status"), {"status": status}
    )
    for entry in container["env"]:
        section, _, key = (
            entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "").partition(".")
        )
        value = pod[section][key] if section else entry["value"]
        node.variables[entry["name"]] = re.sub(
            r"\$\((\w+)\)", lambda m: node.variables[m[1]], value
        )
    files = [mount for mount in container["volumeMounts"] if "subPath" in mount]
    for mount in container["volumeMounts"]:
        if mount not in files:
            node.volume(mount["mountPath"], node.folder / mount["name"])
    node.mount_token(cluster, namespace, cluster.token(namespace, spec["serviceAccountName"], pod))
    node.read_only = container.get("securityContext", {}).get("readOnlyRootFilesystem", False)
    node.container, node.sidecar = container, None
    for init in spec.get("initContainers", []):
        if init["name"] != "imex":
            assert node.execute(*init["command"]).returncode == 0
    for mount in files:
        node.mounts[mount["mountPath"]] = node.folder / mount["name"] / mount["subPath"]
    if holder := containers_of(spec).get("imex"):
        node.sidecar = copy.copy(node)
        node.sidecar.folder, node.sidecar.container = node.folder / "imex", holder
        node.sidecar.folder.mkdir()
        fleet.nodes.append(node.sidecar)
    return node


@pytest.fixture
def scheduled(cluster):
    """Nodes for the real DaemonSet controller and scheduler to fill."""
    namespace = cluster.new_namespace()
    labels = {DOMAIN_LABEL: "0123", "nvidia.com/gpu.present": "true"}
    names = [f"{namespace}-{number}" for number in range(3)]
    room = {"cpu": "8", "memory": "32Gi", "pods": "20"}
    for name in names:
        body = {
            "metadata": {"name": name, "labels": labels},
            "status": {"allocatable": room, "capacity": room},
        }
        cluster.call("POST", "/api/v1/nodes", body)
    cluster.start_controllers()

    def pods(bound=True):
        found = cluster.call("GET", path_of("pods", namespace))["items"]
        found = [pod for pod in found if pod["spec"].get("nodeName") or not bound]
        return [{**pod, "kind": "Pod"} for pod in found] if len(found) == len(names) else None

    yield namespace, pods
    cluster.stop("kube-controller-manager", "kube-scheduler")
    for name in names:
        cluster.call("DELETE", f"/api/v1/nodes/{name}")


def bind(cluster, namespace, pods):
    for pod in until(lambda: pods(bound=False)):
        # No DRA driver is here to allocate the claim, so the scheduler cannot bind them.
        (name,) = set(re.findall(f"{namespace}-[0-9]", json.dumps(pod["spec"]["affinity"])))
        target = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": name}}
        cluster.call(
            "POST", path_of("pods", namespace, f"{pod['metadata']['name']}/binding"), target
        )


def run_pods(nodes):
    for node in nodes:
        for each in filter(None, (node.sidecar, node)):
            each.start(each.container["command"] + each.container.get("args", []))
    until(lambda: is_linked(nodes))
    for kind in ("startup", "readiness", "liveness"):
        command = nodes[0].container[f"{kind}Probe"]["exec"]["command"]
        assert [node.execute(*command).returncode for node in nodes] == [0] * len(nodes)


def test_the_installed_charts_own_pods_become_ready_under_its_admission_policy(
    cluster, fleet, scheduled, namespaces
):
    namespace, pods = scheduled
    cluster.run(
        "helm",
        "install",
        "rack",
        CHART,
        "-n",
        namespace,
        "--set",
        "simulate=true,http.enabled=true",
    )
    nodes = [as_kubelet(cluster, fleet, pod) for pod in until(pods)]
    own, other = (node.variables["POD_NAME"] for node in nodes[:2])
    token = (nodes[0].folder / "secrets/token").read_text()

    def refusal(pod, **patch):
        try:
            cluster.call("PATCH", path_of("pods", namespace, pod) + "?dryRun=All", patch, token)
        except RefusedError as error:
            return str(error)
        return ""

    until(
        lambda: (
            "only the pod that its token"
            in refusal(other, metadata={"labels": {CLIQUE_LABEL: "x"}})
        )
    )
    assert "no label but" in refusal(own, metadata={"labels": {"app.kubernetes.io/name": None}})
    assert "no annotation but" in refusal(own, metadata={"annotations": {"other/key": "x"}})
    assert "spec, owners" in refusal(own, spec={"activeDeadlineSeconds": 5})
    assert "spec, owners" in refusal(own, metadata={"ownerReferences": None})
    run_pods(nodes)
    until(lambda: "3 of 3 nodes ready, 0 problems" in nodes[0].execute("imexd", "domain").stdout)
    assert nodes[0].execute("imexd", "doctor").returncode == 0

    assert [(node.stop(), node.sidecar.stop()) for node in nodes] == [(0, 0)] * 3
    assert len(cluster.call("GET", path_of("leases", namespace))["items"]) == 3
    cluster.run("helm", "uninstall", "rack", "-n", namespace)
    until(lambda: not cluster.call("GET", path_of("leases", namespace))["items"])


def test_pods_with_a_claim_take_the_domain_that_it_injects(cluster, fleet, scheduled, namespaces):
    namespace, pods = scheduled
    mode = "nvidia.mode=draClaim,nvidia.resourceClaimTemplateName=imex"
    cluster.run("helm", "install", "rack", CHART, "-n", namespace, "--set", mode)
    bind(cluster, namespace, pods)
    nodes = [as_kubelet(cluster, fleet, pod) for pod in until(pods)]
    for node in nodes:
        node.variables["COMPUTE_DOMAIN_UUID"] = "injected"  # CDI's variables replace the pod's
    run_pods(nodes)

    assert {pod["metadata"]["labels"][DOMAIN_LABEL] for pod in pods()} == {"injected"}
    own = path_of("pods", namespace, nodes[0].variables["POD_NAME"]) + "?dryRun=All"
    token = (nodes[0].folder / "secrets/token").read_text()
    with pytest.raises(RefusedError, match="no label but"):
        cluster.call("PATCH", own, {"metadata": {"labels": {DOMAIN_LABEL: "other"}}}, token)
    cluster.run("helm", "uninstall", "rack", "-n", namespace)


def render_template(cluster, tmp_path, template, namespace, **variables):
    """Helm's `tpl` is Go's text/template, given exactly the driver's variables."""
    variables |= {
        "Namespace": namespace,
        "GenerateName": "training-",
        "Finalizer": "resource.nvidia.com/computeDomain",
        "ComputeDomainLabelKey": "resource.nvidia.com/computeDomain",
        "ComputeDomainLabelValue": "0123",
        "ResourceClaimTemplateName": "training-claim",
    }
    (tmp_path / "templates").mkdir(exist_ok=True)
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: wrapper, version: 0.0.0}")
    (tmp_path / "templates/t.yaml").write_text("{{ tpl .Values.template .Values.variables }}")
    return render(cluster, {"template": template, "variables": variables}, chart=tmp_path)


def test_the_shell_drivers_template_renders_and_its_pods_become_ready(
    cluster, fleet, scheduled, tmp_path, namespaces
):
    namespace, pods = scheduled
    template = (MANIFESTS / "dra-shell/compute-domain-daemon.tmpl.yaml").read_text()
    create = "kubectl", "create", "--validate=strict", "-f", "-"
    cluster.run(
        *create, "--dry-run=server", text=render_template(cluster, tmp_path, template, namespace)
    )
    text = render_template(
        cluster, tmp_path, template, namespace, AppLabelValue="app", ImageName="imexd"
    )
    cluster.run("kubectl", "apply", "-n", namespace, "-f", MANIFESTS / "base/rbac.yaml")
    cluster.run(*create, text=text)

    daemon_set, (spec, container, _) = by_kind(text)["DaemonSet"], pod_spec(text)
    domain = {"resource.nvidia.com/computeDomain": "0123"}
    assert daemon_set["metadata"]["finalizers"] == ["resource.nvidia.com/computeDomain"]
    assert daemon_set["metadata"]["labels"] == {**domain, "app.kubernetes.io/name": "app"}
    assert daemon_set["spec"]["selector"]["matchLabels"] == spec["nodeSelector"] == domain
    assert (spec["hostNetwork"], len({each["effect"] for each in spec["tolerations"]})) == (True, 3)
    assert (
        container["name"] == container["resources"]["claims"][0]["name"] == "compute-domain-daemon"
    )

    nodes = []
    bind(cluster, namespace, pods)
    for pod in until(pods):
        nodes.append(node := as_kubelet(cluster, fleet, pod))
        node.volume("/etc/nvidia-imex", drivers := node.folder / "nvidia-imex")
        (drivers / "config.cfg").write_text(
            "IMEX_NODE_CONFIG_FILE=/etc/nvidia-imex/nodes_config.cfg\n"
        )
        (drivers / "nodes_config.cfg").write_text("the driver's own\n")
    run_pods(nodes)
    assert sorted(path.name for path in drivers.iterdir()) == ["config.cfg", "nodes_config.cfg"]
    assert (drivers / "nodes_config.cfg").read_text() == "the driver's own\n"
