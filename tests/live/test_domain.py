"""`imexd domain` sees what is missing, for someone who may only list pods."""

import contextlib
import functools
import json
import os
import re
import shlex
import signal

from imexd.kube.api import path_of
from imexd.report.domain import read_pod, survey
from tests.support.cluster import Cluster
from tests.support.nodes import is_linked
from tests.support.rack import DOMAIN_LABEL, OTHER_CLIQUE, RBAC
from tests.support.waiting import until


class Operator:
    def __init__(self, rack):
        self.rack, namespace, named = rack, rack.namespace, {"metadata": {"name": "operator"}}
        role = {"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]}
        binding = {
            "roleRef": {"kind": "Role", "name": "operator"},
            "subjects": [{"kind": "ServiceAccount", "name": "operator"}],
        }
        rack.call("POST", "serviceaccounts", body=named)
        rack.cluster.call("POST", f"{RBAC}/namespaces/{namespace}/roles", named | role)
        rack.cluster.call("POST", f"{RBAC}/namespaces/{namespace}/rolebindings", named | binding)
        until(lambda: rack.cluster.allows(namespace, "operator", "list", "pods"))
        token = {"token": rack.cluster.token(namespace, "operator")}
        self.kubeconfig = rack.fleet.folder / "operator"
        rack.cluster.write_kubeconfig(self.kubeconfig, token, namespace=namespace)

    def run(self, *options, kubeconfig=None):
        variables = {"KUBECONFIG": str(kubeconfig or self.kubeconfig)}
        return self.rack.fleet.nodes[0].command("domain", *options, **variables)

    def sees(self, *problems, options=(), kubeconfig=None):
        """Wait until these are the problems, each as its code and its nodes."""

        def has_them(found):
            said = tuple((each["code"], *each["nodes"]) for each in found["problems"])
            phases = {node["phase"] for clique in found["cliques"] for node in clique["nodes"]}
            return said == problems and "no-report" not in phases and found

        # The command takes a second to start, so it is run only once it should agree.
        pods = functools.partial(self.rack.items, "pods")
        until(lambda: has_them(survey(read_pod(pod, DOMAIN_LABEL) for pod in pods())))
        run = functools.partial(self.run, "--json", *options, kubeconfig=kubeconfig)
        return until(lambda: has_them(json.loads(run().stdout)))


def test_a_node_that_dies_goes_and_returns_astray_is_named_until_it_is_forgotten(rack):
    *others, odd = nodes = rack.form(3, MAX_NODES_PER_IMEX_DOMAIN="3")
    operator = Operator(rack)
    until(lambda: is_linked(nodes))
    operator.sees()

    # As in a loss of power: its supervisor must not live to report it.
    supervisor = odd.status["supervisor"]["pid"]
    os.kill(supervisor, signal.SIGSTOP)
    odd.stop(signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.kill(supervisor, signal.SIGKILL)
    operator.sees(("node-silent", odd.name))

    rack.remove(odd)
    said = operator.sees(("node-absent", odd.name), options=("--since", "1h"))
    lines = [(each["code"], each["nodes"], each["seen_by"]) for each in said["incidents"]]
    assert lines[-1] == ("peer-absent", [odd.name], [node.name for node in others])
    strict = operator.run("--strict")
    assert (said["ready"], strict.returncode) == (True, 1)
    assert strict.stdout.startswith("2 of 3 nodes can run a job, 1 problem\n")

    odd.machine.set(clique=OTHER_CLIQUE)
    rack.schedule(odd).start()
    with_leases = {"options": ("-n", rack.namespace), "kubeconfig": rack.cluster.kubeconfig}
    (problem,) = operator.sees(("clique-split", odd.name), **with_leases)["problems"]

    rack.cluster.run(*shlex.split(re.search("`(kubectl .*)`", problem["fix"])[1]))
    operator.sees()
    assert [node.starts for node in others] == [1, 1]


def test_on_bare_metal_it_shows_the_rack_as_this_node_sees_it(fleet):
    one, two, lost = nodes = fleet.with_given_file(3)
    for node in nodes:
        node.start()
    until(lambda: is_linked(nodes))
    # On a busy machine, ctl may give up on a peer.
    until(lambda: one.command("domain", "--strict").returncode == 0)

    lost.stop()
    until(lambda: any(each["code"] == "peer-down" for each in one.status["incidents"]))

    def faults(found):
        return [(each["code"], *each["nodes"]) for each in found]

    def verdict():
        done = one.command("domain", "--json", "--since", "5m")
        said = json.loads(done.stdout)
        return faults(said["problems"]) == [("peer-down", lost.address)] and (done.returncode, said)

    exit_status, said = until(verdict)
    assert (exit_status, ("peer-down", lost.address) in faults(said["incidents"])) == (1, True)
    row = next(node for node in said["cliques"][0]["nodes"] if node["node"] == two.address)
    assert row["links"] == {"0": "connected", "2": "down"}


def test_with_no_supervisor_on_bare_metal_it_points_to_observe(node):
    for command in ("status", "domain"):
        done = node.command(command)
        said = done.stdout + done.stderr
        assert (done.returncode, "imexd observe" in said, "Kubernetes" in said) == (1, True, False)


def test_it_shows_why_pods_are_refused_which_nodes_lack_one_and_an_expired_login(node, tmp_path):
    (tmp_path / "own").mkdir()
    with Cluster(tmp_path / "own") as cluster:
        cluster.start_controllers()
        namespace = cluster.new_namespace()
        enforce = "pod-security.kubernetes.io/enforce"
        cluster.run("kubectl", "label", "namespace", namespace, f"{enforce}=baseline")
        for name, labels in (("gpu", {"gpu": "yes"}), ("cpu", {})):
            cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
        cluster.run("kubectl", "taint", "nodes", "--all", "node.kubernetes.io/not-ready-")
        cluster.run("kubectl", "-n", namespace, "create", "serviceaccount", "imexd")
        spec = {"containers": [{"name": "imexd", "image": "imexd"}], "hostNetwork": True}
        spec |= {"nodeSelector": {"gpu": "yes"}, "serviceAccountName": "imexd"}
        labels = {DOMAIN_LABEL: "x"}
        template = {"metadata": {"labels": labels}, "spec": spec}
        body = {"metadata": {"name": "imexd"}}
        body["spec"] = {"selector": {"matchLabels": labels}, "template": template}
        cluster.call("POST", path_of("daemonsets", namespace), body)

        def domain(kubeconfig=cluster.kubeconfig):
            return node.command("domain", "--kubeconfig", str(kubeconfig))

        until(lambda: 'violates PodSecurity "baseline' in domain().stdout)
        assert "--namespace" not in domain().stdout

        cluster.stop("kube-controller-manager")
        cluster.run(*shlex.split(re.search("`(kubectl label .*?)`", domain().stdout)[1]))
        cluster.call(
            "POST",
            path_of("pods", namespace),
            {"metadata": {"name": "p", "labels": labels}, "spec": spec | {"nodeName": "gpu"}},
        )
        cluster.run("kubectl", "label", "node", "cpu", "gpu=yes")
        assert "cpu: absent: the Node should have a pod" in domain().stdout
        cluster.run("kubectl", "label", "node", "cpu", "imexd/maintenance=true")
        assert "cpu: absent" not in domain().stdout

        cluster.write_kubeconfig(tmp_path / "expired", {"token": "expired"})
        refused = domain(tmp_path / "expired").stderr
        assert ("401" in refused, "log in" in refused, "verb" in refused) == (True, True, False)
