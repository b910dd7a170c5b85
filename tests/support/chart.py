"""Render the chart, and pick its output apart."""

import json

import yaml

from tests.support.tools import MANIFESTS

CHART = MANIFESTS / "chart"
STRICT_APPLY = "kubectl", "apply", "--dry-run=server", "--validate=strict", "-f", "-"


def render(cluster, values, namespace="default", chart=CHART, version="1.34.0"):
    arguments = "template", "imexd", chart, "-n", namespace, f"--kube-version={version}", "-f", "-"
    return cluster.run("helm", *arguments, text=json.dumps(values))


def by_kind(text):
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def containers_of(spec):
    return {each["name"]: each for each in (spec.get("initContainers") or []) + spec["containers"]}


def pod_spec(text, name=None):
    """The pod's spec, its first or named container, and that one's variables."""
    spec = by_kind(text)["DaemonSet"]["spec"]["template"]["spec"]
    container = containers_of(spec)[name] if name else spec["containers"][0]
    return spec, container, {each["name"]: each.get("value") for each in container["env"]}
