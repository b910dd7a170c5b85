"""IMEX outlives its supervisor. Real processes and signals."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from imexd.holder import probe
from imexd.sim.knobs import read
from imexd.sim.node import IMEXD
from tests.support.nodes import is_linked, start_ready, tuned
from tests.support.tools import ROOT
from tests.support.waiting import beats, is_alive, says, until


def peek(node):
    return probe.peek(str(node.state_dir))


def replacements(node):
    return node.status.get("supervisor", {}).get("restarts")


def supervisor_pid(node):
    """The holder's child that is not IMEX, also before it has reported."""
    holder = node.process.pid
    children = Path(f"/proc/{holder}/task/{holder}/children").read_text().split()
    for pid in filter(is_alive, children):
        if read(f"/proc/{pid}/cmdline").endswith("\0run\0"):
            return int(pid)
    return None


def kill_supervisor(node):
    os.kill(pid := until(lambda: supervisor_pid(node)), signal.SIGKILL)
    until(lambda: not is_alive(pid))


def living_daemons(node):
    return [entry.detail for entry in node.machine.journal("start") if is_alive(entry.detail)]


def test_kills_at_any_moment_never_cost_a_restart_or_make_a_second_imex(fleet, node):
    """Every fifth kill falls into a start or stop. `make bench` does a hundred, and times them."""
    chance = random.Random(1)
    node.machine.set(faults="ignore-term")
    start_ready(node, IMEXD_STOP_TIMEOUT="0.5")
    for kill in range(15):
        if kill % 10 == 4:
            os.kill(int(living_daemons(node)[0]), signal.SIGKILL)
        elif kill % 10 == 9:
            node.nodes_file.write_text(f"{fleet.new_address()}\n{node.address}\n")
            until(lambda: node.status.get("phase") == "stopping" or node.starts == 3)
        time.sleep(chance.uniform(0, 0.4) * (kill % 5 != 4))  # picks the moment, and awaits nothing
        kill_supervisor(node)
        assert len(living_daemons(node)) <= 1
        if kill % 5 in (3, 4):
            until(lambda: node.ready)

    restarts = {cause: n for cause, n in node.status["daemon"]["restarts"].items() if n}
    assert (node.starts, restarts) == (4, {"crash": 2, "nodes-changed": 1})
    assert replacements(node) == 15


def test_peers_notice_nothing_and_an_adopted_imex_is_fully_supervised(rack, proxy):
    node, peer = rack.form(2, IMEXD_HANG_TIMEOUT="3")

    def seen_by_peers():
        notes = rack.call("GET", "pods", node.variables["POD_NAME"])["metadata"]["annotations"]
        return notes["imexd/slot"], json.loads(notes.get("imexd/status", "{}")) | {"at": 0}

    until(lambda: is_linked([node, peer]) and seen_by_peers()[1].get("links"))
    before, daemon = seen_by_peers(), node.status["daemon"]
    kill_supervisor(node)
    until(lambda: replacements(node) == 1 and is_linked([node, peer]))
    beats(node, 2)
    assert (seen_by_peers(), node.status["daemon"]) == (before, daemon)

    proxy.fail("down")
    kill_supervisor(node)
    until(lambda: replacements(node) == 2 and is_linked([node, peer]))
    proxy.fail(None)
    newcomer = start_ready(rack.add())
    until(lambda: is_linked([node, peer, newcomer]))
    assert node.status["daemon"]["pid"] == daemon["pid"]

    node.signal_daemon(signal.SIGSTOP)
    until(lambda: node.starts == 2 and node.ready)
    assert (node.status["daemon"]["restarts"]["hang"], peer.starts) == (1, 1)


def test_ready_is_gone_with_the_supervisor_and_with_the_holder(node):
    node.machine.set(faults="ignore-term children")
    start_ready(node)
    pids = [node.status["daemon"]["pid"], node.machine.journal("child")[0].detail]
    node.machine.set(ctl="hang")  # so that no successor brings the file back
    kill_supervisor(node)
    assert not node.ready
    assert not (node.state_dir / "ready").exists()

    node.machine.set(ctl="")
    until(lambda: node.ready)
    pids.append(supervisor_pid(node))
    node.stop(signal.SIGKILL)
    until(lambda: not any(map(is_alive, pids)))
    until(lambda: not (node.state_dir / "ready").exists())
    for arguments in (["probe"], ["probe", "startup"], ["probe", "liveness"], ["status"]):
        done = node.command(*arguments)
        assert (done.returncode, "no supervisor is running" in done.stdout) == (1, True)


def test_a_frozen_supervisor_is_replaced_with_the_same_imex(node):
    start_ready(node, tuned(holder__holder__FROZEN_AFTER=3), IMEXD_HANG_TIMEOUT="1")
    frozen = node.status["supervisor"]["pid"]
    os.kill(frozen, signal.SIGSTOP)

    until(lambda: not is_alive(frozen) and node.ready)
    assert "frozen" in peek(node)["last_end"]
    assert node.starts == 1


def test_a_pod_that_is_frozen_whole_during_a_late_query_keeps_its_imex(node):
    start_ready(node, IMEXD_HANG_TIMEOUT="6", IMEXD_CTL_TIMEOUT="1")
    pids = [node.status["supervisor"]["pid"], node.process.pid, node.status["daemon"]["pid"]]
    node.signal_daemon(signal.SIGSTOP)
    says(node, "imex-silent")
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(7)  # the fault itself: longer than the hang timeout
    for pid in pids[:2]:
        os.kill(pid, signal.SIGCONT)
    beats(node, 1)
    os.kill(pids[2], signal.SIGCONT)

    until(lambda: node.ready)
    assert node.starts == 1


def test_sighup_runs_the_code_now_installed_and_broken_code_only_costs_readiness(node):
    installed = shutil.copytree(ROOT / "imexd", node.folder / "installed/imexd")
    start_ready(node, PYTHONPATH=str(installed.parent))
    (installed / "version.py").write_text("raise RuntimeError('half installed')\n")
    node.send(signal.SIGHUP)

    until(lambda: int(peek(node)["restarts"]) >= 4)
    passed, line = probe.ask("readiness", str(node.state_dir))
    assert (passed, "RuntimeError('half installed'); IMEX runs on" in line) == (False, True)
    assert not (node.state_dir / "ready").exists()
    # Either would end the container, and IMEX with it.
    assert [probe.ask(kind, str(node.state_dir))[0] for kind in ("liveness", "check")] == [True] * 2
    node.machine.set(state="UNAVAILABLE")
    until(lambda: not probe.ask("check", str(node.state_dir))[0])
    node.machine.set(state="")

    (installed / "version.py").write_text("VERSION = '9.9.9'\n")
    node.send(signal.SIGHUP)
    until(lambda: node.ready)
    assert (node.status["supervisor"]["version"], node.starts) == ("9.9.9", 1)


@pytest.mark.parametrize("name", ["state/holder.sock", "elsewhere/imex.sock"])
def test_a_holder_of_its_own_keeps_imex_while_supervisors_come_and_go(node, request, name):
    def hold():
        holder = subprocess.Popen([*IMEXD, "hold"], env=node.environment)
        request.addfinalizer(lambda: (holder.kill(), holder.wait()))
        return holder

    node.start(IMEXD_HOLDER=str(node.folder / name))
    holder = hold()
    until(lambda: node.ready)
    pid = node.status["daemon"]["pid"]
    second = node.command("run")
    assert (second.returncode, "another imexd is running" in second.stderr) == (1, True)

    assert node.stop() == 0
    assert "no supervisor is attached; IMEX runs on" in node.command("probe", "liveness").stdout
    assert (is_alive(pid), (node.state_dir / "ready").exists()) == (True, False)
    assert start_ready(node).status["daemon"]["pid"] == pid

    holder.kill()
    until(lambda: not is_alive(pid) and not (node.state_dir / "ready").exists())
    holder = hold()
    until(lambda: node.ready)
    assert node.status["daemon"]["restarts"]["crash"] == 1
    holder.terminate()
    assert (holder.wait(60), len(node.machine.journal("stop"))) == (0, 1)
    assert node.process.wait(60) == 0, "a pod must not wait for its grace period to end"


def test_a_second_imexd_refuses_and_stray_signals_end_nothing(node):
    start_ready(node)
    second = node.command("run")
    assert (second.returncode, "another imexd is running" in second.stderr) == (1, True)
    node.send(signal.SIGUSR1)
    node.signal_supervisor(signal.SIGUSR1)
    beats(node, 1)

    assert (node.ready, node.starts, replacements(node)) == (True, 1, 0)
    assert node.stop(signal.SIGINT) == 0


def test_the_holder_loads_only_its_own_modules_and_a_few_of_pythons():
    program = (
        "import sys; a = set(sys.modules); import imexd.holder.loop; print(*set(sys.modules) - a)"
    )
    added = subprocess.check_output([IMEXD[0], "-c", program], text=True).split()
    assert {name for name in added if not name.startswith("imexd.holder")} <= {
        "imexd",
        "_socket",
        "fcntl",
        "select",
    }
