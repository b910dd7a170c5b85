"""`imexd domain` for many racks, from pods and Nodes as the API server lists them."""

import json

import pytest

from imexd.cli import domain
from imexd.cli.main import main
from imexd.common.settings import Settings
from imexd.peers.model import CLIQUE_LABEL
from imexd.report.domain import machines, read_pod
from imexd.report.domain.cluster import Cluster

LABEL = Settings.domain_label
GPU = {"nvidia.com/gpu.present": "true"}
LOST = {"code": "fabric-failed", "cause": "GPU 0 is lost", "fix": ""}


class Fleet:
    """Racks r0 to r2, of 18 healthy trays each."""

    def __init__(self, monkeypatch, capsys):
        self._capsys, self.pod_spec = capsys, {"nodeSelector": GPU}
        places = {f"r{rack}-t{slot:02}": slot for rack in range(3) for slot in range(18)}
        self.nodes = {n: {"metadata": {"name": n, "labels": dict(GPU)}, "spec": {}} for n in places}
        report = {"v": 1, "at": 100, "phase": "ready", "ready": True, "imexd": "0.3.0"}
        report |= {"version": "580.95.05", "blockers": [], "links": {"connected": "0-17"}}
        self.reports = {name: report | {"slot": slot} for name, slot in places.items()}
        monkeypatch.setattr(domain, "_gather", self._gather)
        monkeypatch.setenv("IMEXD_DEFAULTS_FILE", "/dev/null")

    def _gather(self, *_):
        pods = []
        for name, report in self.reports.items():
            metadata = {"name": name, "labels": {LABEL: "x", CLIQUE_LABEL: f"uuid-{name[1]}.1"}}
            metadata["annotations"] = {"imexd/status": json.dumps(report)}
            pods.append(read_pod({"metadata": metadata, "spec": {"nodeName": name}}, LABEL))
        owner = {
            "spec": {"template": {"metadata": {"labels": {LABEL: "x"}}, "spec": self.pod_spec}}
        }
        return Cluster(pods, machines=machines.read(self.nodes.values(), pods, [owner], LABEL))

    def cut(self, name, slot):
        self.reports[name]["links"] = {"connected": "0-17", "unreachable": str(slot)}

    def remove_pod(self, name):
        slot = self.reports.pop(name)["slot"]
        for report in (self.reports[peer] for peer in self.reports if peer[:2] == name[:2]):
            report["absent"] = report.get("absent", {}) | {str(slot): name}

    def text(self, *options):
        status = main(["domain", *options])
        return status, self._capsys.readouterr().out

    def json(self, *options):
        status, text = self.text("--json", *options)
        return status, json.loads(text)

    def problems(self, *options):
        status, found = self.json(*options)
        return status, [(each["code"], *each["nodes"]) for each in found["problems"]]


@pytest.fixture
def racks(monkeypatch, capsys):
    return Fleet(monkeypatch, capsys)


def test_a_fleet_has_one_line_a_rack_and_the_worst_is_first(racks):
    racks.cut("r1-t01", 3)
    del racks.reports["r2-t16"], racks.reports["r2-t17"]
    lines = racks.text()[1].splitlines()

    assert lines[0] == "51 of 54 nodes can run a job, 2 problems"
    assert [line.split()[:5] for line in lines[-4:-1]] == [
        ["r2", "16/18", "16", "580.95.05", "0.3.0"],
        ["r1", "18/18", "17", "580.95.05", "0.3.0"],
        ["r0", "18/18", "18", "580.95.05", "0.3.0"],
    ]


@pytest.mark.parametrize("name", ["r1", "uuid-1.1", "uuid-1"])
def test_one_rack_is_shown_whole_and_judged_alone(racks, name):
    racks.reports["r0-t00"] |= {"ready": False}
    status, text = racks.text("--strict", "--clique", name)

    assert (status, "r1-t17" in text, "r0-" in text) == (0, True, False)
    header, row = (line for line in text.splitlines() if line.startswith(("SLOT", "14 ")))
    assert header[row.rindex(".") :].startswith("14 15")
    assert racks.text("--clique", "r9")[0] == 1


def test_a_job_fits_only_on_usable_nodes_that_are_all_linked_and_not_cordoned(racks):
    racks.cut("r0-t01", 3)
    racks.nodes["r1-t00"]["spec"]["unschedulable"] = True
    racks.reports["r2-t05"] |= {"warnings": [LOST], "blockers": [LOST]}
    status, found = racks.json("--fit", "17")
    fits = {each["clique"]: set(each["nodes"]) for each in found["fits"]}

    assert (status, [len(nodes) for nodes in fits.values()]) == (0, [17] * 3)
    assert len(fits["uuid-0.1"] & {"r0-t01", "r0-t03"}) == 1
    assert not {"r1-t00", "r2-t05"} & set().union(*fits.values())
    nowhere = "A job of 18 nodes fits nowhere; the largest that fits has 17\n"
    assert racks.text("--fit", "18") == (1, nowhere)


def test_a_node_in_maintenance_or_deleted_is_no_problem(racks):
    for name in ("r0-t00", "r0-t01", "r1-t00"):
        racks.remove_pod(name)
    racks.nodes["r0-t00"]["metadata"]["labels"]["imexd/maintenance"] = "true"
    del racks.nodes["r0-t01"]

    assert racks.problems("--strict") == (1, [("node-absent", "r1-t00")])
    assert racks.problems("--strict", "--clique", "r0") == (0, [])
    assert racks.problems("--nodes", "r0-t[00,02]") == (1, [("node-absent", "r0-t00")])


def requiring(operator, *values):
    term = {"matchExpressions": [{"key": "pool", "operator": operator, "values": list(values)}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({}, True),
        ({"nodeSelector": {"pool": "b"}}, False),
        (requiring("In", "a"), True),
        (requiring("NotIn", "a"), False),
        (requiring("DoesNotExist"), False),
        ({"tolerations": []}, False),
        ({"tolerations": [{"key": "gpu", "value": "yes"}]}, True),
    ],
)
def test_a_node_without_a_pod_is_named_if_the_daemonset_is_for_it(racks, spec, named):
    del racks.reports["r1-t17"]
    racks.nodes["r1-t17"]["metadata"]["labels"]["pool"] = "a"
    racks.nodes["r1-t17"]["spec"]["taints"] = [
        {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
    ]
    racks.pod_spec = {"tolerations": [{"operator": "Exists"}]} | spec
    assert racks.problems("--clique", "r1")[1] == [("node-absent", "r1-t17")] * named


@pytest.mark.parametrize(
    ("nodes", "problems"),
    [
        ("r0-t[00-02]", []),
        ("r0-t[00-03]", [("peer-unreachable", "r0-t01", "r0-t03")]),
        ("r0-t00,r0-t02,r1-t00", [("clique-split", "r1-t00")]),
        ("r0-t00,typo", [("not-a-member", "typo")]),
    ],
)
def test_a_jobs_nodes_are_judged_pair_by_pair_and_no_others(racks, nodes, problems):
    racks.cut("r0-t01", 3)
    racks.reports["r0-t09"] |= {"ready": False}
    assert racks.problems("--nodes", nodes) == (int(bool(problems)), problems)
