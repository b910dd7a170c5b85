"""IMEX misbehaves. Real processes and signals; no cluster."""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from imexd.nvidia.imex import ports
from imexd.sim.knobs import read
from tests.support.container import ContainedNode
from tests.support.nodes import start_ready, tuned
from tests.support.waiting import is_alive, log_of, reason, says, until


def probes(node):
    return [node.command("probe", kind).returncode for kind in ("readiness", "startup", "liveness")]


def more_queries(node, count):
    """Needs the debug log."""

    def asked():
        return sum(entry.get("question") == "STATE" for entry in log_of(node))

    enough = asked() + count
    until(lambda: asked() >= enough)


def test_it_runs_in_the_foreground_with_its_log_in_ours_and_stops_cleanly(node):
    original = (
        f"DAEMONIZE=1\nLOG_FILE_NAME={node.folder}/imex.log\nIMEX_CMD_ENABLED=0\nLOG_LEVEL=3\n"
    )
    node.config.write_text(original)
    start_ready(node)
    pid = node.status["daemon"]["pid"]

    assert probes(node) == [0, 0, 0]
    assert "LOG_LEVEL=3\n" in (node.state_dir / "imex.cfg").read_text()
    carried = [entry["event"] for entry in log_of(node) if entry.get("source") == "nvidia-imex"]
    assert any(line.startswith("Identified this node as ID 0") for line in carried)
    assert node.stop() == 0
    assert [entry.detail for entry in node.machine.journal("stop")] == [str(pid)]
    assert not (node.state_dir / "ready").exists()
    assert node.config.read_text() == original


def test_a_crash_loop_backs_off_and_the_probe_gives_status_and_last_error(node):
    start_ready(node)
    node.machine.set(faults="crash")
    node.signal_daemon(signal.SIGKILL)

    until(lambda: not (node.state_dir / "ready").exists())
    until(lambda: node.starts >= 5)
    line = node.command("probe").stdout
    assert "exited with status 1; its last error: simulated crash" in line
    assert line.count("\n") == 1
    assert probes(node) == [1, 0, 0]
    starts = [entry.at for entry in node.machine.journal("start")][1:5]
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert all(gap >= least for gap, least in zip(gaps, (0.5, 1, 2), strict=True))
    node.machine.set(faults="")
    until(lambda: node.ready)


def test_a_daemon_that_never_stays_up_ends_the_run_with_its_cause(node):
    node.machine.set(faults="no-device")
    (last_words := node.folder / "termination-log").touch()
    node.start(tuned(policy__decide__GIVE_UP_AFTER=2))

    until(lambda: node.process.poll() is not None)
    assert node.process.returncode == 1
    assert "has not stayed up for 2 s" in last_words.read_text()
    assert "fabric-imex-mgmt" in last_words.read_text()


def test_a_hung_daemon_is_unready_and_then_replaced(node):
    start_ready(node, IMEXD_HANG_TIMEOUT="4", IMEXD_CTL_TIMEOUT="1")
    hung = node.status["daemon"]["pid"]
    node.signal_daemon(signal.SIGSTOP)

    says(node, "imex-silent")
    assert not (node.state_dir / "ready").exists()
    until(lambda: node.ready)
    assert (node.status["daemon"]["restarts"]["hang"], is_alive(hung)) == (1, False)
    assert "imex-hung" in [each["code"] for each in node.status["incidents"] if each["ended_at"]]


def test_a_deadlocked_daemon_writes_its_verbose_log_and_is_replaced(node):
    """Not stopped, so only ctl's prompt answer for a closed port shows whose fault it is."""
    start_ready(node, IMEXD_HANG_TIMEOUT="3")
    node.machine.set(faults="deadlock")

    until(lambda: node.machine.journal("verbose-log"))
    node.machine.set(faults="")
    until(lambda: node.ready)
    assert "did not answer for 3 s" in node.status["daemon"]["last_failure"]["cause"]


@pytest.mark.parametrize("fault", ["missing", "not-executable", "hangs", "fails"])
def test_a_broken_ctl_is_no_evidence_of_a_hang(node, fault):
    start_ready(node, IMEXD_HANG_TIMEOUT="1", IMEXD_CTL_TIMEOUT="1", IMEXD_LOG_LEVEL="debug")
    ctl = node.machine.bin / "nvidia-imex-ctl"
    {
        "missing": ctl.unlink,
        "not-executable": lambda: ctl.chmod(0o644),
        "hangs": lambda: node.machine.set(ctl="hang"),
        "fails": lambda: ctl.write_text("#!/bin/sh\necho no such library; exit 127\n"),
    }[fault]()

    until(lambda: "nvidia-imex-ctl" in reason(node)["cause"])
    more_queries(node, 2)
    assert probes(node) == [1, 0, 0]
    node.machine.install()
    node.machine.set(ctl="")
    until(lambda: node.ready)
    assert node.starts == 1


def test_a_ctl_that_recovers_as_the_hang_timeout_ends_costs_no_restart(node):
    start_ready(node, IMEXD_CTL_TIMEOUT="2", IMEXD_HANG_TIMEOUT="4")
    ctl = node.machine.bin / "nvidia-imex-ctl"
    works = ctl.rename(ctl.with_name("works"))
    ctl.write_text(
        f'#!/bin/sh\nif mkdir "$0.1" || mkdir "$0.2"; then exec sleep 600; fi 2>/dev/null\n'
        f'exec {works} "$@"\n'
    )
    ctl.chmod(0o755)

    until(ctl.with_suffix(".2").exists)
    until(lambda: node.ready)
    assert node.starts == 1


def test_a_slow_answer_costs_readiness_and_never_the_daemon(node):
    start_ready(node, IMEXD_CTL_TIMEOUT="0.5", IMEXD_HANG_TIMEOUT="6", IMEXD_LOG_LEVEL="debug")
    node.machine.set(ctl_delay=1)

    until(lambda: not node.ready)
    more_queries(node, 2)
    until(lambda: node.ready)
    assert node.starts == 1


@pytest.mark.parametrize("starved", ["nvidia-imex-ctl", "nvidia-imex"])
def test_a_node_that_is_short_of_cpu_says_so_and_is_not_taken_for_hung(node, starved):
    core = str(min(os.sched_getaffinity(0)))
    # At a low priority beside a busy loop on one core, a program mostly waits for its turn.
    slowly = f"#!/bin/sh\nexec taskset -c {core} nice -n 10 {sys.executable} -IS -c "
    listen = f"import socket; s = socket.create_server(('{node.address}', 50005))"
    program = f"{listen}\nwhile 1: pass" if starved == "nvidia-imex" else "while 1: pass"
    start_ready(node, IMEXD_CTL_TIMEOUT="2", IMEXD_HANG_TIMEOUT="4", IMEXD_LOG_LEVEL="debug")
    (node.machine.bin / starved).write_text(slowly + shlex.quote(program))
    if starved == "nvidia-imex":
        node.signal_daemon(signal.SIGKILL)
        until(
            lambda: (
                node.status["daemon"]["restarts"]["crash"] and ports.is_open(node.address, 50005)
            )
        )
    with subprocess.Popen(["taskset", "-c", core, "sh", "-c", "while :; do :; done"]) as hog:
        try:
            assert "IMEXD_CTL_TIMEOUT" in says(node, "short-of-cpu")
            more_queries(node, 2)  # so one of them has had the whole hang timeout
        finally:
            hog.kill()
    assert "imex-hung" not in [entry.get("code") for entry in log_of(node)]


def test_import_errors_of_a_ready_daemon_are_counted_and_remembered(node):
    node.machine.set(faults="import-errors")
    start_ready(node)

    until(lambda: "import-failed" in read(f"{node.state_dir}/history.json"))
    node.machine.set(faults="")
    node.stop(signal.SIGKILL)
    start_ready(node)
    assert [each["code"] for each in node.status["incidents"]] == ["import-failed", "imex-lost"]
    assert node.status["daemon"]["restarts"]["crash"] == 1
    assert "import-failed" in node.command("status").stdout


def test_files_deleted_under_ctl_are_written_again(node):
    start_ready(node)
    (in_use := node.state_dir / "nodes_in_use.cfg").unlink()

    until(lambda: in_use.exists() and node.ready)
    assert node.starts == 1


def test_recovery_is_waited_for_and_then_skipped_once(fleet):
    node, _never_returns = fleet.with_given_file(2, importers="1")
    start_ready(node, IMEXD_RECOVERY_TIMEOUT="5", IMEXD_HANG_TIMEOUT="1")
    node.signal_daemon(signal.SIGKILL)

    assert "WAITING_FOR_RECOVERY" in says(node, "imex-recovering")
    until(lambda: node.ready)
    assert "IMEX_WAIT_FOR_QUORUM=NONE" in (node.state_dir / "imex.cfg").read_text()
    assert any("once without that wait" in entry["event"] for entry in log_of(node))
    assert node.starts == 3
    node.signal_daemon(signal.SIGKILL)
    says(node, "imex-recovering")


def test_a_daemon_that_ignores_sigterm_is_killed_with_its_children(node):
    node.machine.set(faults="ignore-term children")
    start_ready(node, IMEXD_STOP_TIMEOUT="2")
    pids = [node.status["daemon"]["pid"], node.machine.journal("child")[0].detail]
    node.send(signal.SIGTERM)

    until(lambda: not (node.state_dir / "ready").exists())
    assert node.process.wait(60) == 0
    assert any("was killed" in entry["event"] for entry in log_of(node))
    until(lambda: not any(map(is_alive, pids)))


def test_as_pid_1_it_leaves_no_zombie_or_orphan(fleet, namespaces):
    node = fleet.machine(kind=ContainedNode, faults="children crash")
    node.mounts[str(node.nodes_file)] = node.nodes_file
    node.nodes_file.write_text(node.address)
    node.start(POD_IP=node.address, IMEXD_NODES_FILE=str(node.nodes_file))
    until(lambda: node.starts >= 3)
    node.machine.set(faults="children")
    until(lambda: node.ready)

    def children():
        inside = Path(f"/proc/{node.main_pid()}/root/proc").glob("[0-9]*/stat")
        return [
            read(str(stat)).rpartition(") ")[2][:1] for stat in inside if stat.parent.name != "1"
        ]

    until(lambda: children() == ["S"] * 3)  # the supervisor, the last daemon and its child
    assert node.stop() == 0


def test_a_flood_of_log_output_takes_no_memory_and_stays_text(node):
    def peak():
        lines = Path(f"/proc/{node.status['supervisor']['pid']}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))

    start_ready(node)
    before = peak()
    node.machine.set(faults="flood")
    node.signal_daemon(signal.SIGKILL)
    until(lambda: node.machine.journal("flooded"))

    until(lambda: node.ready)
    assert peak() - before < 8 * 1024
    assert node.stop() == 0
    assert node.log_file.stat().st_size < 5_000_000
    assert any(entry.get("dropped_lines") for entry in log_of(node))
    assert all(entry["event"].isprintable() for entry in log_of(node))


def test_it_waits_for_another_imex_to_free_the_port(fleet, node):
    host = fleet.machine(address=node.address)
    shutil.copy(node.nodes_file, host.nodes_file)
    start_ready(host)
    node.start()

    message = says(node, "imex-in-use")
    assert "nvidia-imex.service" in message
    assert "previous pod is still terminating" in message
    assert (node.starts, probes(node)) == (0, [1, 1, 0])
    host.stop()
    until(lambda: node.ready)


def test_it_is_never_ready_on_the_answer_of_a_daemon_that_took_the_port_meanwhile(fleet, node):
    node.machine.set(start_delay=600)
    node.start()
    until(lambda: node.starts)
    host = fleet.machine(address=node.address)
    shutil.copy(node.nodes_file, host.nodes_file)
    start_ready(host)

    says(node, "imex-in-use")
    assert probes(node) == [1, 1, 0]


@pytest.mark.parametrize(
    ("knobs", "code", "fix"),
    [
        ({"driver": "580.65.06"}, "imex-version", "exactly the driver's version"),
        ({"faults": "no-device"}, "imex-no-device", "the host's /dev"),
        ({"address": "127.3.3.3"}, "imex-not-listed", "one of its interfaces"),
    ],
)
def test_each_start_failure_has_its_own_cause_and_fix(node, knobs, code, fix):
    node.machine.set(**knobs)
    node.start()

    assert fix in says(node, code).partition("Fix:")[2]


def test_an_imex_in_another_network_namespace_is_named_from_its_error(fleet, node):
    host = fleet.with_given_file()[0]
    start_ready(host, IMEXD_DRIVER_ROOT=str(node.machine.root))  # one kernel, other ports
    node.start()

    assert "NV_ERR_IN_USE" in says(node, "imex-in-use")
