"""The node label's rights and its removal, and the example workloads."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from imexd.kube.api import path_of
from imexd.report.unlabel import LABEL
from imexd.version import VERSION
from tests.support.chart import CHART, STRICT_APPLY, by_kind, pod_spec, render
from tests.support.cluster import RefusedError
from tests.support.tools import MANIFESTS
from tests.support.waiting import until


@pytest.fixture
def labelling(cluster):
    """The chart with its hook's objects, and two labelled nodes."""
    namespace = cluster.new_namespace()
    text = render(cluster, {"labelNode": True}, namespace)
    cluster.run("kubectl", "apply", "-f", "-", text=text)
    names = [f"{namespace}-{number}" for number in range(2)]
    for name in names:
        labels = {LABEL: "true", "rack": "a"}
        cluster.call("POST", path_of("nodes"), {"metadata": {"name": name, "labels": labels}})
    until(lambda: cluster.allows(namespace, "imexd-unlabel", "patch", "nodes"))
    yield namespace, names
    cluster.run("kubectl", "delete", "--wait=false", "node", *names)
    cluster.run("kubectl", "delete", "--wait=false", "-f", "-", text=text)


def test_a_pod_may_write_one_label_on_its_own_node_and_nothing_else(cluster, labelling):
    namespace, (own, other) = labelling
    containers = [{"name": "imexd", "image": "imexd"}]
    spec = {"nodeName": own, "serviceAccountName": "imexd", "containers": containers}
    pod = cluster.call(
        "POST", path_of("pods", namespace), {"metadata": {"name": "p"}, "spec": spec}
    )
    token = cluster.token(namespace, "imexd", pod)

    def refusal(node, **patch):
        try:
            cluster.call("PATCH", path_of("nodes", name=node) + "?dryRun=All", patch, token)
        except RefusedError as error:
            return str(error)
        return ""

    until(lambda: "only the node that" in refusal(other, metadata={"labels": {LABEL: None}}))
    assert not refusal(own, metadata={"labels": {LABEL: None}})
    assert not refusal(own, metadata={"labels": {LABEL: "false"}})
    for change in ({"labels": {"rack": None}}, {"labels": {"a": "b"}}, {"annotations": {"a": "b"}}):
        assert "nothing of a node but" in refusal(own, metadata=change)
    assert "nothing of a node but" in refusal(own, spec={"unschedulable": True})
    assert "cannot patch" in refusal(f"{own}/status", status={})


def test_the_hook_takes_the_label_off_with_the_rights_it_is_given(cluster, labelling, tmp_path):
    namespace, names = labelling

    def unlabel(account):
        token = {"token": cluster.token(namespace, account)}
        access = {"KUBECONFIG": os.fspath(cluster.write_kubeconfig(tmp_path / "access", token))}
        command = sys.executable, "-m", "imexd.report.unlabel"
        return subprocess.run(command, env=access, capture_output=True, text=True)

    cluster.run("kubectl", "-n", namespace, "create", "serviceaccount", "nobody")
    assert unlabel("nobody").stderr.endswith(f"Fix: kubectl label nodes --all {LABEL}-\n")
    assert unlabel("imexd-unlabel").returncode == 0
    for name in names:
        assert cluster.call("GET", path_of("nodes", name=name))["metadata"]["labels"] == {
            "rack": "a"
        }


def test_turning_the_label_off_runs_the_hook_too(cluster):
    release = "imexd", CHART, "-n", cluster.new_namespace(), "--set=admissionPolicy.enabled=false"
    cluster.run("helm", "install", *release, "--set=labelNode=true")
    plan = json.loads(cluster.run("helm", "upgrade", *release, "--dry-run=server", "-o", "json"))

    assert [hook["events"] for hook in plan["hooks"] if hook["kind"] == "Job"] == [["post-upgrade"]]


def test_the_example_jobs_are_strictly_valid_and_name_this_version(cluster):
    paths = (MANIFESTS / "examples").glob("*.yaml")
    text = yaml.safe_dump_all(by_kind(path.read_text())["Job"] for path in paths)

    assert cluster.run(*STRICT_APPLY, text=text).count("created") == 2
    assert f"REGISTRY/imexd:{VERSION}\n" in text
    assert pod_spec(render(cluster, {}))[1]["image"] == f"imexd:{VERSION}"
