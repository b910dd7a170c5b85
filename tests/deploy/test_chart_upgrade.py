"""What `helm upgrade` does to a release that runs: old values, the notes and the guard."""

import json
import subprocess

import pytest

from tests.support.chart import CHART, STRICT_APPLY, by_kind, containers_of, pod_spec, render
from tests.support.manual import blocks
from tests.support.tools import ROOT

EXTRA = {"name": "extra", "image": "extra"}
GUARANTEED = {"cpu": "2", "memory": "8Gi", "nvidia.com/gpu": 1}
# Values for the released chart that rely on its default mode.
RELEASED_VALUES = {
    "runtime-class": {"runtimeClassName": "nvidia-cdi", "resources": {"limits": GUARANTEED}},
    "baseline-namespace": {"hostNetwork": False, "extraArgs": ["--hang-timeout=1m"]},
    "no-privilege": {"securityContext": {"allowPrivilegeEscalation": False}},
    "no-root": {"podSecurityContext": {"runAsUser": 1000}, "addressing": "ips"},
    "own-variables": {"extraEnv": [{"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "all"}]},
    "own-devices": {
        "extraVolumes": [{"name": "caps", "hostPath": {"path": "/dev/nvidia-caps"}}],
        "extraVolumeMounts": [
            {"name": "caps", "mountPath": "/dev/nvidia-caps"},
            {"name": "caps", "mountPath": "/etc/hosts"},
        ],
        "securityContext": {"privileged": True},
    },
    "waits-for-driver": {"initContainers": [{**EXTRA, "command": ["nvidia-smi"]}]},
    "host-root": {"nvidia": {"mode": "hostRoot", "driverRoot": "/driver"}, "sidecars": [EXTRA]},
}


def volumes_of(spec):
    return [volume for volume in spec["volumes"] if volume["name"] != "imex-run"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", "5cff239", "manifests/chart"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "manifests/chart"


@pytest.mark.parametrize("values", RELEASED_VALUES.values(), ids=RELEASED_VALUES)
def test_released_values_give_imex_what_they_gave_it(cluster, released, values):
    old_spec, old, old_env = pod_spec(render(cluster, values, chart=released))
    spec, new, env = pod_spec(text := render(cluster, values), "imex")

    assert env.items() >= old_env.items()
    assert (new["resources"], new["securityContext"]) == (old["resources"], old["securityContext"])
    assert all(mount in new["volumeMounts"] for mount in old["volumeMounts"])
    assert spec["containers"][0].get("args") == old.get("args")
    assert containers_of(spec).get("extra") == containers_of(old_spec).get("extra")
    for key in old_spec.keys() - {"containers", "initContainers", "volumes"}:
        assert spec[key] == old_spec[key]
    assert volumes_of(spec) == volumes_of(old_spec) or "nvidia" in values
    cluster.run(*STRICT_APPLY, text=text)


def test_a_guaranteed_pod_stays_guaranteed_and_takes_its_gpus_once(cluster):
    values = {"resources": {"limits": GUARANTEED, "requests": GUARANTEED}}
    spec, *_ = pod_spec(render(cluster, values))
    body = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec})
    namespace = cluster.new_namespace()
    cluster.run("kubectl", "-n", namespace, "create", "serviceaccount", "imexd")
    pod = cluster.run(*STRICT_APPLY, "-n", namespace, "-o", "json", text=body)

    assert json.loads(pod)["status"]["qosClass"] == "Guaranteed"
    assert body.count('"nvidia.com/gpu": 1') == 2  # one container's request and limit


def test_values_that_pin_the_released_image_get_its_pod(cluster, released):
    values = {"image": {"tag": "0.1.0"}, "imex": {"tls": {"secretName": "tls"}}}
    old, new = (pod_spec(render(cluster, values, chart=chart))[0] for chart in (released, CHART))

    assert volumes_of(new) == volumes_of(old)
    assert all(new[key] == old[key] for key in old.keys() - {"volumes"})
    assert not new["initContainers"]


class Release:
    """A release whose DaemonSet says that it has pods."""

    def __init__(self, cluster, chart, *flags):
        self.cluster, self.namespace = cluster, cluster.new_namespace()
        self.helm("install", chart, "--set=admissionPolicy.enabled=false", *flags)
        path = f"/apis/apps/v1/namespaces/{self.namespace}/daemonsets/imexd/status"
        cluster.call("PATCH", path, {"status": {"currentNumberScheduled": 18}})

    def helm(self, verb, chart, *flags):
        return self.cluster.run("helm", verb, "imexd", chart, "-n", self.namespace, *flags)

    def upgrade(self, *flags):
        return self.helm("upgrade", CHART, "--set=admissionPolicy.enabled=false", *flags)


@pytest.fixture(scope="module")
def guarded(cluster):
    return Release(cluster, CHART, "--set=upgradeGuard=true")


ONE_RACK = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "Exists"}]}]}
AFFINITY = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": ONE_RACK}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ('nodeSelector={"rack":"a"}', "every node without rack=a"),
        (f"affinity={json.dumps(AFFINITY)}", "required node affinity changes"),
        ("tolerations=[]", "toleration .* goes"),
        ('fullnameOverride="other"', "replaces the DaemonSet"),
        ('serviceAccount.name="other"', "without access to the API server"),
        ('updateStrategy.type="RollingUpdate"', "replaces every pod"),
        ("observe=true", "starts no IMEX"),
        ('domain="other"', "domain changes from imexd to other, which splits a rack"),
        ("imex.serverPort=50001", "imex.serverPort changes from 50000 to 50001"),
        ('imex.tls.secretName="tls"', "imex.tls changes from off to on"),
    ],
)
def test_the_guard_refuses_and_says_why_even_if_its_value_is_left_out(guarded, change, words):
    with pytest.raises(AssertionError, match=f"(?s){words}.*allowDisruptionInRevision=2"):
        guarded.upgrade("--set-json", change)


def test_the_guard_passes_harmless_upgrades_and_one_allowed_one(cluster):
    release = Release(cluster, CHART, "--set=upgradeGuard=true,nodeSelector.a=b,nodeSelector.c=d")
    notes = release.upgrade("--set=nodeSelector.a=b,image.tag=later,logLevel=debug")
    assert "WARNING" not in notes
    assert f"imexd upgrade --namespace {release.namespace}" in notes

    notes = release.upgrade("--set=nodeSelector.e=f,allowDisruptionInRevision=3")
    assert "stops IMEX at once on every node without e=f" in notes
    with pytest.raises(AssertionError, match="slots changes from 18 to 36"):
        release.upgrade("--reuse-values", "--set=slots=36")
    release.upgrade("--reuse-values", "--set=slots=36,upgradeGuard=false")


def test_the_guard_lets_observers_become_supervisors(cluster):
    release = Release(cluster, CHART, "--set=upgradeGuard=true,observe=true")
    assert "WARNING" not in release.upgrade("--set=slots=36")


def test_the_documented_check_guards_a_chart_that_was_applied_as_argo_cd_does(cluster):
    namespace, values = cluster.new_namespace(), {"admissionPolicy": {"enabled": False}}
    cluster.run("kubectl", "apply", "-f", "-", text=render(cluster, values, namespace))
    path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/imexd/status"
    cluster.call("PATCH", path, {"status": {"currentNumberScheduled": 18}})
    line = blocks("deploy-helm.md", "With Argo CD", VALUES="-")[0].replace("\\\n", "")
    words = line.replace("manifests/chart -n imexd", f"{CHART} -n {namespace}").split()
    check = words[: words.index(">/dev/null")]

    cluster.run(*check, text=json.dumps(values | {"logLevel": "debug"}))
    with pytest.raises(AssertionError, match="slots changes from 18 to 36"):
        cluster.run(*check, text=json.dumps(values | {"slots": 36}))


def test_helm_waits_in_vain_for_pods_that_stay_unless_told_the_documented_way(cluster):
    release = Release(cluster, CHART)
    counts = "desiredNumberScheduled", "numberReady", "numberAvailable"
    path = f"/apis/apps/v1/namespaces/{release.namespace}/daemonsets/imexd/status"
    # What the controller reports under OnDelete once the template has changed.
    cluster.call("PATCH", path, {"status": dict.fromkeys(counts, 18) | {"observedGeneration": 2}})

    with pytest.raises(AssertionError, match="Updated: 0/18"):
        release.upgrade("--set=image.tag=later", "--wait", "--timeout=3s")
    release.upgrade("--set=image.tag=later", "--wait=legacy", "--timeout=1m")


def test_the_released_chart_upgrades_with_its_own_defaults_reused_and_rolls_back(cluster, released):
    release = Release(cluster, released)
    notes = release.upgrade("--reuse-values", "--set=upgradeGuard=true")
    manifest = cluster.run("helm", "get", "manifest", "imexd", "-n", release.namespace)

    assert "WARNING" not in notes
    assert "creates no IMEX channel" in notes
    assert by_kind(manifest)["DaemonSet"]["spec"]["updateStrategy"] == {"type": "OnDelete"}
    assert pod_spec(manifest, "imex")[0]["runtimeClassName"] == "nvidia"
    cluster.run("helm", "rollback", "imexd", "-n", release.namespace)
