"""The workloads of docs/workloads.md, on a real API server."""

import os
import re
from pathlib import Path

import pytest
import yaml

from imexd.version import VERSION
from tests.support.cluster import Cluster
from tests.support.tools import MANIFESTS, ROOT

EXAMPLES = {path.stem: path.read_text() for path in MANIFESTS.glob("examples/workloads/*.yaml")}
SNIPPETS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/workloads.md").read_text(), re.DOTALL)
STRICT = "create", "--dry-run=server", "--validate=strict", "-f", "-"


def test_the_lines_on_the_page_are_those_of_the_files():
    in_files = {line.strip() for text in EXAMPLES.values() for line in text.splitlines()}
    shown = {line.strip() for text in SNIPPETS if "kueue" not in text for line in text.splitlines()}

    assert shown
    assert shown <= in_files
    assert set(re.findall("REGISTRY/imexd:(.*)", "".join(EXAMPLES.values()))) == {VERSION}


def test_the_plain_job_is_strictly_valid(cluster):
    assert cluster.run("kubectl", *STRICT, text=EXAMPLES["indexed-job"]).count("created") == 2


def with_kueue(text):
    on_the_set, on_the_pod = (yaml.safe_load(each) for each in SNIPPETS if "kueue" in each)
    jobset = yaml.safe_load(text)
    jobset["metadata"] |= on_the_set["metadata"]
    template = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    template |= on_the_pod
    del template["spec"]["affinity"]
    return yaml.safe_dump(jobset)


@pytest.mark.skipif("WORKLOAD_CRDS" not in os.environ, reason="WORKLOAD_CRDS names no folder")
def test_the_others_are_strictly_valid_against_their_projects_crds(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.run("kubectl", "create", "-f", Path(os.environ["WORKLOAD_CRDS"]))
        cluster.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        for text in (*EXAMPLES.values(), with_kueue(EXAMPLES["jobset"])):
            created = cluster.run("kubectl", *STRICT, text=text).count("created")
            assert created == len(list(yaml.safe_load_all(text)))
        with pytest.raises(AssertionError, match="unknown field"):
            cluster.run("kubectl", *STRICT, text=EXAMPLES["jobset"].replace("maxRestarts", "most"))
