"""The supervisor is given bad input, its side tasks fail, or nvidia-smi misbehaves."""

import fcntl
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from tests.support.container import SCRIPTS
from tests.support.nodes import start_ready, tuned
from tests.support.waiting import is_alive, log_of, says, until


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
    assert added == {
        "_socket",
        "imexd",
        "imexd.entry",
        "imexd.holder.probe",
        "imexd.holder",
        "imexd.holder.wire",
    }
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
    until(lambda: not marker.exists())


@pytest.mark.parametrize(
    ("mode", "code"),
    [
        ("hang", "smi-timeout"),
        ("exit-9", "smi-failed"),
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
    start_ready(node)
    until((node.state_dir / "saved.json").exists)
    node.stop(signal.SIGKILL)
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


def test_running_out_of_descriptors_costs_readiness_and_nothing_else(node):
    start_ready(node, IMEXD_HANG_TIMEOUT="1")
    pid = node.status["supervisor"]["pid"]
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (4, limits[1]))

    assert "Too many open files" in says(node, "task-failed")
    until(lambda: not node.ready)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    until(lambda: node.ready and not node.status["warnings"])
    assert (node.starts, node.status["supervisor"]["pid"]) == (1, pid)


def test_a_log_that_nobody_reads_loses_lines_and_holds_nothing_up(node):
    node.machine.set(faults="flood")
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    command = tuned(report__logs__BACKLOG=50)
    node.process = subprocess.Popen(command, env=node.environment, stdout=writer, stderr=writer)
    os.close(writer)
    until(lambda: node.machine.journal("flooded") and node.ready)
    node.machine.set(faults="")
    node.signal_daemon(signal.SIGKILL)
    until(lambda: node.starts == 2 and node.ready)

    assert node.status["supervisor"]["restarts"] == 0
    with open(reader) as lines:
        note = next(line for line in lines if "fell behind" in line)
    assert json.loads(note)["dropped_lines"] > 1000


def test_warnings_reach_the_journal_as_warnings_and_debug_says_more(node):
    node.log_file.touch()
    stream = node.log_file.stat()
    node.machine.set(smi="degraded")
    start_ready(node, JOURNAL_STREAM=f"{stream.st_dev}:{stream.st_ino}", IMEXD_LOG_LEVEL="debug")
    node.stop()

    lines = node.log_file.read_text().splitlines()
    assert {(line[:3], json.loads(line[3:])["level"]) for line in lines} >= {
        ("<4>", "warning"),
        ("<6>", "info"),
        ("<7>", "debug"),
    }


def test_a_changed_config_is_a_warning_that_names_its_keys_and_restarts_nothing(node):
    start_ready(node)
    original = node.config.read_text()
    node.config.write_text(original + "LOG_LEVEL=2\n")

    assert "another LOG_LEVEL than" in says(node, "config-differs")
    node.config.write_text("spoilt\n")
    node.send(signal.SIGHUP)
    until(lambda: node.status.get("supervisor", {}).get("restarts") and node.ready)
    says(node, "bad-config")
    node.config.write_text(original)
    until(lambda: not node.status["warnings"])
    assert node.starts == 1
