"""`imexd observe` beside daemons that were started as NVIDIA's unit starts them."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from imexd.observer.log_file import LogFile
from imexd.sim.node import IMEXD
from tests.support.cluster import free_port
from tests.support.waiting import is_alive, log_of, says, until


def start_stock(node):
    node.config.write_text(
        f"DAEMONIZE=1\nLOG_FILE_NAME={node.folder}/imex.log\nIMEX_CMD_ENABLED=1\n"
        f"IMEX_NODE_CONFIG_FILE={node.nodes_file}\nIMEX_CMD_BIND_INTERFACE_IP={node.address}\n"
    )
    before = len(node.machine.journal("ready"))
    subprocess.run([node.machine.bin / "nvidia-imex", "-c", node.config], env=node.environment)
    until(lambda: len(node.machine.journal("ready")) > before)
    return pid_of(node)


def pid_of(node):
    return int(node.machine.journal("ready")[-1].detail)


@pytest.fixture
def stock(fleet):
    """Two linked nodes under the stock daemon."""
    nodes = fleet.with_given_file(2, retry=0.2)
    try:
        for node in nodes:
            start_stock(node)
        yield nodes
    finally:
        for node in nodes:
            for entry in node.machine.journal("ready")[-1:]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(entry.detail), signal.SIGKILL)


def files_of(node):
    """All but what the simulated binaries write."""
    theirs = "journal", "imex.log", "log"
    found = (path for path in node.folder.rglob("*") if path.name not in theirs)
    return {
        p: p.is_file() and p.read_bytes() for p in found if not p.is_relative_to(node.state_dir)
    }


def once(node):
    done = node.command("observe", "--once", "--json")
    return done.returncode, json.loads(done.stdout)


def test_one_look_gives_the_links_and_leaves_nothing_behind(stock):
    node, peer = stock
    before = files_of(node)
    code, status = once(node)

    assert (code, status["observing"], status["daemon"]["pid"]) == (0, True, pid_of(node))
    assert [(each["address"], each["link"]) for each in status["peers"]] == [
        (peer.address, "connected")
    ]
    assert (files_of(node), node.state_dir.exists()) == (before, False)

    shown = node.command("observe", "--once").stdout
    assert f"pid {pid_of(node)}, seen for " in shown
    assert "Restarts" not in shown  # one look knows no history

    os.kill(pid_of(peer), signal.SIGKILL)
    assert "peer-down" in [each["code"] for each in once(node)[1]["warnings"]]
    code, status = once(peer)
    assert (code, status["reason"]["code"]) == (1, "imex-absent")


def would_restart(node):
    return [each["cause"] for each in node.status["incidents"] if each["code"] == "would-restart"]


def test_as_a_service_it_answers_like_run_and_only_records_what_run_would_do(stock, fleet):
    node, peer = stock
    imex, before = pid_of(node), files_of(node)
    variables = {"IMEXD_HTTP": f"{node.address}:{free_port()}", "IMEXD_HANG_TIMEOUT": "2"}
    node.start((*IMEXD, "observe"), IMEXD_CHANNELS="", IMEXD_CTL_TIMEOUT="1", **variables)
    until(lambda: node.ready)
    assert node.command("wait", "--nodes", peer.address).returncode == 0
    assert peer.address in node.command("domain").stdout

    node.machine.set(faults="import-errors")
    until(lambda: node.status["daemon"]["import_errors"])
    node.machine.set(faults="")
    assert any(entry.get("source") == "nvidia-imex" for entry in log_of(node))

    os.kill(imex, signal.SIGSTOP)
    until(lambda: would_restart(node))
    assert "did not answer for 2 s" in would_restart(node)[0]
    os.kill(imex, signal.SIGCONT)
    node.send(signal.SIGHUP)
    until(lambda: node.ready and node.status["supervisor"]["restarts"] == 1)

    given = node.nodes_file.read_text()
    node.nodes_file.write_text(f"{fleet.new_address()}\n{given}")
    says(node, "config-differs")
    until(lambda: "nodes file has changed" in str(would_restart(node)))
    until(lambda: node.ready and node.links == {peer.address: "connected"})
    node.nodes_file.write_text(given)

    assert (node.stop(), is_alive(imex), node.starts) == (0, True, 1)
    assert not node.machine.journal("signal") + node.machine.journal("verbose-log")
    del (after := files_of(node))[node.machine.root / "knobs/faults"]
    assert after == before


def test_it_follows_an_imex_that_ends_and_is_started_again(stock):
    node, _ = stock
    node.start((*IMEXD, "observe"))
    until(lambda: node.ready)
    os.kill(pid_of(node), signal.SIGKILL)

    says(node, "imex-absent")
    assert "has ended" in until(lambda: would_restart(node))[0]
    assert node.starts == 1
    again = start_stock(node)
    until(lambda: node.ready and node.status["daemon"]["pid"] == again)
    assert node.status["daemon"]["restarts"]["crash"] == 1


def test_the_log_is_followed_through_every_kind_of_rotation(tmp_path):
    path = tmp_path / "imex.log"
    path.write_text("from before\n")
    log = LogFile(path)

    def append(text):
        with path.open("a") as file:
            file.write(text)

    append("one\n")
    assert log.read() == (b"one\n", 0)
    append("two\n")
    path.rename(tmp_path / "imex.log.1")
    append("three\n")
    assert log.read() == (b"two\nthree\n", 0)
    path.write_text("emptied, and longer than it was\n")
    assert log.read() == (b"emptied, and longer than it was\n", 0)
    append("x" * (2**20 + 5))
    assert log.read() == (b"x" * 2**20, 5)
    path.unlink()
    assert log.read() == (b"", 0)
