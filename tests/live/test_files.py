"""Given files as people save and change them, and disks that refuse."""

import contextlib
import os
import signal
import subprocess

import pytest

from imexd.common.problem import ImexdError
from imexd.holder import probe
from imexd.nvidia.imex import hosts
from tests.support.container import ContainedNode
from tests.support.nodes import start_ready, tuned
from tests.support.waiting import says, until

NAMES = {f"imexd-0123456789ab-{slot:04d}": "127.0.0.2" for slot in range(400)}


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def fill(folder):
    with contextlib.suppress(OSError), (folder / "ballast").open("ab") as ballast:
        ballast.write(bytes(2**20))


def test_imex_gets_clean_copies_of_files_saved_on_windows(fleet, node):
    other = fleet.new_address()
    given = f"\ufeff# rack 1\r\n\r\n  {other}  \r\n{node.address} # us".encode()
    node.nodes_file.write_bytes(given)
    node.config.write_bytes("\ufeffSERVER_PORT = 50010 \r\n\r\n # note\r\nLOG_LEVEL=3".encode())
    start_ready(node)

    assert (
        node.state_dir / "nodes_in_use.cfg"
    ).read_bytes() == f"{other}\n{node.address}\n".encode()
    config = (node.state_dir / "imex.cfg").read_bytes()
    assert (b"\nSERVER_PORT=50010\n" in config, b"\r" in config) == (True, False)
    assert (node.status["slot"], node.nodes_file.read_bytes()) == (1, given)


def test_a_changed_nodes_file_costs_one_restart_and_a_bad_one_none(fleet, node):
    start_ready(node)
    node.nodes_file.write_text(f"{fleet.new_address()}\n{node.address}\n")
    assert not node.ready, "a prolog that probes at once must not see the old daemon's READY"
    until(lambda: node.ready)
    assert (node.starts, node.status["slot"]) == (2, 1)

    node.nodes_file.write_text(f"{node.address}\n\n{node.address}\n")
    assert f"line 3 repeats {node.address} of line 1" in says(node, "bad-nodes-file")
    node.nodes_file.unlink()
    says(node, "no-nodes-file")
    assert (node.starts, node.ready) == (2, True)


def test_when_idle_a_changed_nodes_file_waits_for_a_job_that_shows_no_process(fleet, node):
    node.machine.set(job="hidden")
    start_ready(node, tuned(policy__decide__JOBS_INTERVAL=0.2), IMEXD_RESTART="when-idle")
    node.nodes_file.write_text(f"{fleet.new_address()}\n{node.address}\n")

    assert "a job is on its GPUs" in says(node, "restart-waiting")
    node.machine.set(job="", smi="exit-9")
    until(lambda: "does not show its GPUs idle" in says(node, "restart-waiting"))
    assert node.starts == 1
    node.machine.set(smi="fabric")
    until(lambda: node.ready and node.starts == 2)


def test_a_stalled_history_file_does_not_keep_imex_down(node):
    os.mkfifo(history := node.folder / "history.json")
    start_ready(node, tuned(watch__keeper__STALLED_AFTER=1), IMEXD_HISTORY_FILE=str(history))
    for starts in (2, 3):
        node.signal_daemon(signal.SIGKILL)
        until(lambda: node.ready and node.starts == starts)  # noqa: B023

    assert "writing the history" in says(node, "task-stalled")


def test_a_comment_added_to_the_nodes_file_restarts_nothing(node):
    start_ready(node)
    node.nodes_file.write_text(f"# job 12\n{node.address}\n")

    until(lambda: node.ready)
    assert node.starts == 1


def test_it_waits_for_a_nodes_file_that_names_this_node(fleet, node):
    node.nodes_file.write_text(f"{fleet.new_address()}\n")
    node.start()
    assert f"this node ({node.address}) is on none of its lines" in says(node, "bad-nodes-file")

    node.hosts_file.write_text(f"{node.address} tray-1\n")
    node.nodes_file.write_text("Tray-1\n")
    until(lambda: node.ready)


def test_slot_names_reach_a_hosts_file_that_is_a_bind_mount(rack, namespaces):
    node = rack.add(kind=ContainedNode)
    del node.variables["KUBECONFIG"]
    node.mount_token(rack.cluster, rack.namespace, rack.token)
    node.read_only = True
    inode = node.hosts_file.stat().st_ino
    start_ready(node, IMEXD_NODES_FILE="/run/imexd/nodes", POD_IP=node.address)

    assert (node.address in node.hosts_file.read_text(), node.hosts_file.stat().st_ino) == (
        True,
        inode,
    )


def test_a_hosts_file_that_cannot_be_written_gives_the_way_out(rack):
    node = rack.add()
    node.start(IMEXD_HOSTS_FILE=str(node.folder))

    assert "IMEXD_ADDRESSING=ips" in says(node, "hosts-unwritable")
    assert node.starts == 0


@pytest.mark.isolated
def test_a_read_only_or_full_disk_leaves_the_hosts_file_whole(tmp_path):
    mount("-t", "tmpfs", "-o", "size=16k", "tmpfs", tmp_path)
    (path := tmp_path / "hosts").write_text("127.0.0.1 localhost\n")
    fill(tmp_path)
    with pytest.raises(ImexdError, match=r"No space left on device\. Fix: free space"):
        hosts.write(path, NAMES)
    assert path.read_text() == "127.0.0.1 localhost\n"

    mount("-o", "remount,ro", tmp_path)
    with pytest.raises(ImexdError, match=r"Read-only file system\. Fix: .*IMEXD_ADDRESSING=ips"):
        hosts.write(path, NAMES)
    assert path.read_text() == "127.0.0.1 localhost\n"


@pytest.mark.isolated
def test_the_probes_are_true_and_a_hang_is_mended_whatever_happens_to_the_state_folder(node):
    def passes():
        return [
            probe.ask(kind, str(node.state_dir))[0] for kind in ("readiness", "check", "liveness")
        ]

    os.mkdir(node.state_dir)
    mount("-t", "tmpfs", "-o", "size=128k", "tmpfs", node.state_dir)
    start_ready(node, IMEXD_HANG_TIMEOUT="3")
    for path in node.state_dir.iterdir():
        path.unlink()
    until(
        lambda: (
            node.ready
            and {"ready", "imex.cfg", "status.json", "ctl-check.cfg"}
            <= set(os.listdir(node.state_dir))
        )
    )

    fill(node.state_dir)
    node.machine.set(ctl="error-12")
    until(lambda: passes() == [False, True, True])
    fill(node.state_dir)
    node.machine.set(ctl="")
    until(lambda: passes() == [True, True, True])
    assert "No space left" in says(node, "unwritable")

    node.machine.set(faults="deadlock")
    until(lambda: passes() == [False, False, True])
    assert not (node.state_dir / "ready").exists()
    until(lambda: node.starts == 2)
    node.machine.set(faults="")
    until(lambda: passes() == [True, True, True])
