"""The supervisor itself dies, freezes, or is given bad input; nvidia-smi misbehaves."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.container import SCRIPTS
from tests.support.nodes import start_ready
from tests.support.waiting import beats, is_alive, log_of, says, until


def kill_survivors(pids):
    for pid in filter(is_alive, pids):
        os.kill(int(pid), signal.SIGKILL)


def test_after_sigkill_the_probes_fail_and_imex_is_gone(node, request):
    node.machine.set(faults="ignore-term children")
    start_ready(node)
    pids = [node.status["daemon"]["pid"], node.machine.journal("child")[0].detail]
    request.addfinalizer(lambda: kill_survivors(pids))
    node.stop(signal.SIGKILL)

    assert (node.state_dir / "ready").exists()
    for arguments in (["probe"], ["probe", "startup"], ["probe", "liveness"], ["status"]):
        done = node.command(*arguments)
        assert (done.returncode, "no supervisor is running" in done.stdout) == (1, True)
    until(lambda: not any(map(is_alive, pids)), within=20)

    node.machine.set(smi="in-progress")
    node.start()
    says(node, "fabric-pending")
    assert not (node.state_dir / "ready").exists()
    assert node.command("probe", "startup").returncode == 1


def test_a_frozen_supervisor_fails_the_probes_and_restarts_nothing_when_it_thaws(node):
    start_ready(node, IMEXD_HANG_TIMEOUT="2")
    node.send(signal.SIGSTOP)
    assert node.command("probe", "liveness").returncode == 0

    until(lambda: not node.ready, within=30)
    assert "frozen" in node.command("probe", "liveness").stdout
    node.send(signal.SIGCONT)
    until(lambda: node.ready)
    beats(node, 2)
    assert node.starts == 1


def test_a_second_supervisor_refuses_and_disturbs_nothing(node):
    start_ready(node)
    second = node.command("run")

    assert (second.returncode, "another imexd is running" in second.stderr) == (1, True)
    assert (node.ready, node.starts) == (True, 1)


def test_stray_signals_do_not_end_it(node):
    start_ready(node)
    node.send(signal.SIGHUP)
    node.send(signal.SIGUSR1)
    beats(node, 1)

    assert (node.ready, node.starts, node.stop(signal.SIGINT)) == (True, 1, 0)


def test_the_probe_imports_nothing_and_starts_nothing(node):
    start_ready(node)

    def imports(*arguments):
        command = [sys.executable, "-X", "importtime", *arguments]
        done = subprocess.run(command, env=node.environment, capture_output=True, text=True)
        assert done.returncode == 0
        return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    program = (
        "import sys; sys.addaudithook(lambda event, _: event.startswith(('os.exec', 'os.fork', "
        "'os.posix_spawn', 'os.system', 'subprocess')) and sys.exit(9)); "
        "from imexd.entry import imexd; imexd()"
    )
    added = imports("-c", program, "probe", "liveness") - imports("-c", "pass")
    assert added == {"imexd", "imexd.entry", "imexd.probe"}
    flag = subprocess.run([SCRIPTS / "imexd", "probe", "--state-dir", node.state_dir], env={})
    assert flag.returncode == 0


def test_without_a_fabric_it_is_ready_starts_nothing_and_keeps_checking(node):
    node.machine.set(smi="no-fabric")
    start_ready(node, IMEXD_FABRIC_INTERVAL="0.3")
    marker = node.folder / "null"

    until(lambda: marker.exists() and any("no ClusterUUID" in e["event"] for e in log_of(node)))
    assert node.starts == 0
    node.machine.set(smi="fabric")
    until(lambda: node.status["phase"] == "ready")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("mode", "code"),
    [
        ("hang", "smi-timeout"),
        ("exit-9", "smi-failed"),
        ("in-progress", "fabric-pending"),
        ("failed", "fabric-failed"),
        ("absent", "fabric-lost"),
    ],
)
def test_a_bad_reading_blocks_the_start_but_never_stops_a_running_daemon(node, mode, code):
    node.machine.set(smi=mode)
    node.start(IMEXD_FABRIC_INTERVAL="0.3", IMEXD_SMI_TIMEOUT="2", IMEXD_EXPECT_FABRIC="true")
    says(node, code)
    assert (node.starts, node.ready, node.command("probe", "liveness").returncode) == (0, False, 0)

    node.machine.set(smi="fabric")
    until(lambda: node.ready)
    node.machine.set(smi=mode)
    says(node, code)
    calls = len(node.machine.journal("smi"))
    until(lambda: len(node.machine.journal("smi")) > calls + 1)
    assert (node.starts, node.ready) == (1, True)
    assert sum(is_alive(call.detail) for call in node.machine.journal("smi")) <= 2


def test_a_hung_nvidia_smi_does_not_hold_up_the_stop(node):
    node.machine.set(smi="hang")
    node.start(IMEXD_SMI_TIMEOUT="1h")
    call = until(lambda: node.machine.journal("smi"))[0]

    assert node.stop() == 0
    until(lambda: not is_alive(call.detail))


def test_no_fabric_is_an_error_after_a_container_restart_too(node):
    start_ready(node).stop(signal.SIGKILL)
    node.machine.set(smi="absent")
    node.start()

    assert "it was in clique" in says(node, "fabric-lost")
    assert (node.ready, (node.folder / "null").exists()) == (False, False)


def test_clique_id_stands_in_for_nvidia_smi(node):
    start_ready(node, CLIQUE_ID="rack.7")
    assert node.status["clique"] == "rack.7"
    node.stop()
    (node.state_dir / "saved.json").unlink()

    assert start_ready(node, CLIQUE_ID="").status["phase"] == "no-fabric"
    assert node.machine.journal("smi") == []


@pytest.mark.parametrize(
    ("variables", "status", "words"),
    [
        ({"IMEXD_HANG_TIMEOUT": "soon"}, 2, "IMEXD_HANG_TIMEOUT is 'soon'"),
        ({"IMEXD_PEERS": "pods"}, 2, "needs POD_NAME and POD_NAMESPACE"),
        ({"IMEXD_SET_DAEMONIZE": "1"}, 2, "forks away"),
        ({"IMEXD_CONFIG": "/nonexistent/config.cfg"}, 1, "cannot read IMEX config"),
        ({"IMEXD_STATE_DIR": "/dev/null/state"}, 1, "cannot use the state folder"),
        (
            {"IMEXD_DRIVER_ROOT": "", "CLIQUE_ID": "a.1", "PATH": "/x"},
            1,
            "nvidia-imex is not on PATH",
        ),
    ],
)
def test_bad_input_gives_one_message_which_reaches_the_termination_log(
    node, variables, status, words
):
    (last_words := node.folder / "termination-log").touch()
    done = node.command("run", **variables)

    assert (done.returncode, done.stderr.count(words)) == (status, 1)
    assert "Traceback" not in done.stderr
    assert words in last_words.read_text()
    assert "Fix:" in last_words.read_text()
