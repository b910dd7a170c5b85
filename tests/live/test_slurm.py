"""The shipped hook script against real supervisors, with stand-ins for Slurm's commands."""

import os
import signal

import pytest

from tests.support.nodes import start_ready
from tests.support.slurm import Slurm
from tests.support.waiting import says, until


@pytest.fixture
def slurm(tmp_path):
    return Slurm(tmp_path / "slurm")


def is_down_and_blameless(node):
    status = node.status
    daemon = status["daemon"]
    blamed = daemon["last_failure"] or daemon["restarts"]["crash"]
    blamed = blamed or status["incident_counts"]
    return status["phase"] == "waiting-for-peers" and not daemon["pid"] and not blamed


def test_a_job_starts_only_once_linked_and_imex_stays_down_after_it(fleet, slurm):
    node, peer = fleet.with_given_file(2, retry=0.2)
    node.nodes_file.unlink()
    node.start()
    peer.start()
    says(node, "no-nodes-file")
    slurm.allocate(node.address, peer.address)

    for _ in range(2):
        assert slurm.hook(node).returncode == 0
        assert (node.links, node.starts, slurm.orders) == ({peer.address: "connected"}, 1, [])

    slurm.allocate(node.address, peer.address, beside="COMPLETING")
    assert (slurm.hook(node, "epilog").returncode, node.ready) == (0, True)
    slurm.allocate(node.address, peer.address)
    assert (slurm.hook(node, "epilog").returncode, node.ready) == (0, False)
    until(lambda: is_down_and_blameless(node))

    # As the released script was run: with no job, and the list in the other variable.
    slurm.allocate(node.address)
    (slurm.prefix / "jobs").write_text("")
    by_hand = {"SLURM_JOB_ID": "", "SLURM_NODELIST": "", "SLURM_JOB_NODELIST": "gpu0"}
    assert slurm.hook(node, **by_hand).returncode == 0
    assert (node.ready, node.links, node.starts) == (True, {}, 2)

    pid = node.status["daemon"]["pid"]
    node.nodes_file.write_text("")  # a vendor's epilog
    os.kill(pid, signal.SIGKILL)
    until(lambda: is_down_and_blameless(node))
    assert node.starts == 2


def test_a_missing_link_or_a_refused_file_stops_the_job_and_drains_nothing(fleet, slurm):
    node, absent = fleet.with_given_file(2)
    start_ready(node)
    slurm.allocate(node.address, absent.address)
    done = slurm.hook(node, IMEX_PROLOG_TIMEOUT=0)
    assert (done.returncode, slurm.orders) == (0, ["scontrol requeuehold 7"])
    assert "gpu1: [" in done.stderr

    # Nothing is sent to an address of a file that is refused.
    slurm.allocate(node.address, "192.0.2.1")
    node.nodes_file.write_text(f"{node.address}\n192.0.2.1\n")
    says(node, "bad-nodes-file")
    done = slurm.hook(node, IMEX_PROLOG_TIMEOUT=0)
    assert (done.returncode, slurm.orders) == (0, ["scontrol requeuehold 7"])
    assert ("loopback" in done.stderr, node.starts) == (True, 1)


def test_a_broken_node_is_drained_with_the_reason(node, slurm):
    node.machine.set(smi="in-progress")
    node.start()
    says(node, "fabric-pending")
    slurm.allocate(node.address)

    assert slurm.hook(node, IMEX_PROLOG_TIMEOUT=0).returncode == 1
    assert "NodeName=gpu0 State=DRAIN Reason=imexd: [fabric-pending]" in slurm.updates
    assert slurm.hook(node, "epilog", IMEX_PROLOG_SCOPE="wrong").returncode == 0


def test_a_node_without_imexd_or_a_fabric_is_skipped_but_not_one_whose_imexd_failed(node, slurm):
    slurm.allocate(node.address)
    assert slurm.hook(node).returncode == 0

    node.machine.set(devices="missing")  # which gives it an /etc of its own
    (wanted := node.machine.kernel / "etc/systemd/system/multi-user.target.wants").mkdir(
        parents=True
    )
    (wanted / "imexd.service").symlink_to("../imexd.service")
    assert slurm.hook(node, IMEX_PROLOG_TIMEOUT=0).returncode == 1

    node.machine.set(smi="no-fabric")
    node.nodes_file.unlink()
    node.start()
    assert (slurm.hook(node).returncode, node.nodes_file.exists()) == (0, False)


def test_a_late_prolog_never_restarts_imex_under_a_younger_job(fleet, slurm):
    node, peer = fleet.with_given_file(2)
    rack = f"{node.address}\n"
    node.nodes_file.write_text(rack)
    start_ready(node)

    slurm.allocate(node.address, younger="RUNNING")
    assert slurm.hook(node, SLURM_JOB_ID=8, SLURM_JOB_GPUS=0).returncode == 0
    slurm.allocate(node.address, peer.address, younger="RUNNING")
    done = slurm.hook(node, IMEX_PROLOG_TIMEOUT=0, SLURM_JOB_GPUS=1)

    assert (done.returncode, slurm.orders) == (0, ["scontrol requeuehold 7"])
    assert "IMEX is left alone for job 8" in done.stderr
    assert (node.nodes_file.read_text(), node.ready, node.starts) == (rack, True, 1)


def test_when_idle_spares_a_gpu_user_that_slurm_does_not_know(fleet, slurm):
    node, _ = fleet.with_given_file(2, job="visible")
    start_ready(node, IMEXD_RESTART="when-idle")
    slurm.allocate(node.address)
    slurm.hook(node, IMEX_PROLOG_TIMEOUT=0)
    says(node, "restart-waiting")

    slurm.allocate(node.address)
    assert slurm.hook(node, IMEX_PROLOG_TIMEOUT=0).returncode == 1
    assert "State=DRAIN Reason=imexd: [restart-waiting]" in slurm.updates
    assert "left alone" in slurm.hook(node, "epilog", IMEXD_RESTART="when-idle").stderr
    assert node.starts == 1

    node.machine.set(job="")
    assert (slurm.hook(node).returncode, slurm.orders, node.starts) == (0, [], 2)
    slurm.hook(node, "epilog", IMEXD_RESTART="when-idle")
    assert (node.nodes_file.read_text(), node.ready) == ("", False)
