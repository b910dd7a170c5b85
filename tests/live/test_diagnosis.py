"""For each fault, one command's output names the right node and the cause."""

import json
import shutil
import signal
import subprocess

import pytest

from imexd.cli.checks.cluster import PERMISSIONS
from imexd.sim.node import IMEXD
from tests.support.container import ContainedNode
from tests.support.nodes import is_linked, start_ready, tuned
from tests.support.tools import tool
from tests.support.waiting import says, until


def domain(rack, *arguments):
    """As from a workstation."""
    arguments = "domain", "--context", "test", "--namespace", rack.namespace, *arguments
    return rack.fleet.nodes[0].command(*arguments, KUBECONFIG=str(rack.cluster.kubeconfig))


def sole_problem(rack, code):
    def problems():
        found = json.loads(domain(rack, "--json").stdout)["problems"]
        # Reports arrive one by one, so the two outputs agree only between them.
        is_sole = [each["code"] for each in found] == [code]
        return is_sole and found[0]["cause"] in domain(rack).stdout and found

    def is_published():
        return all(
            "imexd/status" in pod["metadata"].get("annotations", {}) for pod in rack.items("pods")
        )

    until(is_published)
    problem = until(problems)[0]
    assert problem["fix"]
    return problem


def doctor(node, **variables):
    done = node.command("doctor", "--json", **variables)
    checks = json.loads(done.stdout)["checks"]
    failed = {check["name"]: check for check in checks if check["result"] == "fail"}
    assert done.returncode == bool(failed)
    assert all(check["fix"] for check in checks if check["result"] != "pass")
    return failed


def matrix(rack):
    """The marks in each row of a clique of three, in an order that does not depend on slots."""
    rows = [line.split()[-3:] for line in domain(rack).stdout.splitlines() if "127." in line]
    return sorted("".join(sorted(row)) for row in rows)


def partition(one, other):
    one.machine.set(blocked=other.address)
    other.machine.set(blocked=one.address)


def test_a_partitioned_pair_is_named_but_never_restarted(rack):
    nodes = one, _, other = rack.form(3)
    until(lambda: matrix(rack) == ["++."] * 3)
    assert domain(rack).returncode == 0
    partition(one, other)

    assert sole_problem(rack, "peer-unreachable")["nodes"] == [one.name, other.name]
    assert f"there is no link to {other.name}" in says(one, "peer-unreachable")
    row = next(line for line in one.command("status").stdout.splitlines() if other.address in line)
    assert row.split()[1:5] == [other.name, other.address, "unreachable", "(DISCONNECTED)"]
    until(lambda: matrix(rack) == ["++.", "+.x", "+.x"])
    assert [node.starts for node in nodes] == [1, 1, 1]


def test_a_stopped_daemon_is_named(rack):
    other, stopped = rack.form(2, IMEXD_HANG_TIMEOUT="0")
    stopped.signal_daemon(signal.SIGSTOP)

    assert sole_problem(rack, "imex-silent")["nodes"] == [stopped.name]
    assert (domain(rack).returncode, stopped.command("status").returncode) == (1, 1)
    until(lambda: other.links == {stopped.name: "down"})


def test_a_version_mismatch_is_named(rack):
    rack.form(2)
    odd = start_ready(rack.add("odd", version="580.65.06"))

    problem = sole_problem(rack, "peer-version")
    until(lambda: sole_problem(rack, "peer-version")["nodes"] == ["odd"])
    assert "580.65.06" in problem["cause"]
    until(lambda: set(odd.links.values()) == {"version-mismatch"})


def test_a_nodes_file_mismatch_is_named(fleet):
    one, two, odd = nodes = fleet.with_given_file(3)
    odd.nodes_file.write_text(odd.nodes_file.read_text() + f"{fleet.new_address()}\n")
    for node in nodes:
        node.start()

    says(one, "peer-nodes-file")
    assert f"IMEX holds another nodes file on {odd.address}" in one.command("status").stdout
    until(lambda: one.links[two.address] == "connected")


def test_a_fabric_stuck_in_progress_is_named_even_from_inside_a_pod(rack):
    member = start_ready(rack.add())
    rack.add("stuck", smi="in-progress").start()

    problem = sole_problem(rack, "fabric-pending")
    assert (problem["nodes"], "'In Progress'" in problem["cause"]) == (["stuck"], True)
    kubeconfig = member.folder / "own-namespace"
    rack.cluster.write_kubeconfig(kubeconfig, {"token": rack.token}, namespace=rack.namespace)
    assert (
        "stuck: fabric registration" in member.command("domain", KUBECONFIG=str(kubeconfig)).stdout
    )


def test_a_competing_host_daemon_is_named(rack, fleet):
    host = start_ready(fleet.with_given_file()[0])
    node = rack.add("crowded", address=host.address)
    node.start()

    problem = sole_problem(rack, "imex-in-use")
    assert (problem["nodes"], "nvidia-imex.service" in problem["cause"]) == (["crowded"], True)
    assert set(doctor(node)) == {"port 50000", "port 50005"}


def test_doctor_sees_a_host_daemon_among_the_processes(fleet, namespaces):
    node = fleet.machine(kind=ContainedNode)
    shutil.copy(shutil.which("sleep"), node.state_dir / "nvidia-imex")
    done = node.execute("sh", "-c", "/run/imexd/nvidia-imex 600 & imexd doctor")

    assert "nvidia-imex runs as pid 2: either the host's nvidia-imex.service" in done.stdout


def test_doctor_knows_its_own_imex_in_another_container_even_with_no_supervisor(node, namespaces):
    sandbox = [tool("bwrap"), "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc"]
    node.machine.set(devices="missing")
    node.start([*sandbox, "--die-with-parent", *IMEXD, "hold"])
    attached = {"IMEXD_HOLDER": str(node.state_dir / "holder.sock"), "IMEXD_CHANNELS": "0"}
    supervisor = subprocess.Popen([*IMEXD, "run"], env=node.environment | attached)
    try:
        until(lambda: node.ready)
        assert doctor(node, **attached) == {}, "the device and the channel have been created"
    finally:
        supervisor.kill()
        supervisor.wait()
    assert (doctor(node), node.starts) == ({}, 1)


def test_doctor_names_a_missing_verb_and_changes_nothing(rack):
    node = rack.add()
    files, pods = sorted(node.folder.iterdir()), rack.items("pods")
    assert doctor(node) == {}
    assert (sorted(node.folder.iterdir()), rack.items("pods")) == (files, pods)
    assert doctor(start_ready(node)) == {}, "its own daemon is no competitor"

    rack.revoke("watch", "leases")
    rack.revoke("create", "events")
    assert list(doctor(node)) == ["RBAC watch leases"]
    assert "Fix: add the verb watch on leases" in node.command("doctor").stdout


def test_a_missing_verb_is_named_from_the_workstation_too(rack):
    rack.revoke("create", "leases")
    rack.add("denied").start()

    problem = sole_problem(rack, "api-forbidden")
    assert (problem["nodes"], 'create resource "leases"' in problem["cause"]) == (["denied"], True)


def test_doctor_checks_exactly_the_verbs_of_the_shipped_role(rack):
    granted = {
        (r["apiGroups"][0], r["resources"][0]): tuple(r["verbs"]) for r in rack.role["rules"]
    }
    assert granted == PERMISSIONS["pods"]


@pytest.mark.parametrize(
    ("spoil", "check"),
    [
        (lambda node: node.machine.set(driver="570.1"), "version"),
        (lambda node: node.machine.set(smi="in-progress"), "fabric"),
        (lambda node: (node.machine.bin / "nvidia-imex-ctl").unlink(), "nvidia-imex-ctl"),
        (lambda node: (node.machine.kernel / "proc/devices").unlink(), "IMEX device"),
        (lambda node: node.config.write_text("what"), "config"),
        (lambda node: node.nodes_file.write_text("127.9.9.9"), "nodes file"),
        (lambda node: node.state_dir.write_text(""), "state folder"),
    ],
)
def test_doctor_fails_the_check_that_is_at_fault(node, spoil, check):
    assert doctor(node) == {}
    spoil(node)
    assert next(iter(doctor(node))) == check


def test_a_hanging_matrix_or_a_blocked_command_port_costs_no_readiness(fleet):
    one, other = nodes = fleet.with_given_file(2)
    one.machine.set(blocked_command=other.address)
    other.machine.set(ctl="hang-matrix")
    for node in nodes:
        node.start(tuned(nvidia__imex__links__TIMEOUT=2))

    says(other, "links-unknown")
    until(lambda: one.links == {other.address: "connected"})
    assert [(node.ready, node.starts) for node in nodes] == [(True, 1)] * 2


def test_ready_when_peers_unreadies_only_the_node_that_is_cut_off(rack):
    command = tuned(policy__link_health__SHORTAGE_BORNE=1)
    *others, lone = nodes = rack.form(4, command, IMEXD_READY_WHEN="peers")
    until(lambda: is_linked(nodes))
    lone.machine.set(blocked=" ".join(node.address for node in others))

    # Cut off, it learns that a peer is READY only from that peer's report, which may come late.
    until(lambda: "not linked to half of the 3 peers" in says(lone, "too-few-links"))
    assert [node.ready for node in nodes] == [True, True, True, False]
    lone.machine.set(blocked="")
    until(lambda: lone.ready)
    assert lone.starts == 1
