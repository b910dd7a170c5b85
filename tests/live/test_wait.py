"""`imexd wait` against real supervisors."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from imexd.holder.wire import at_socket_path
from imexd.sim.node import IMEXD
from imexd.status import waiting
from tests.support.cluster import free_port
from tests.support.nodes import start_ready
from tests.support.rack import OTHER_CLIQUE
from tests.support.waiting import PATIENCE, log_of, until


def wait(node, *arguments, timeout=PATIENCE, **variables):
    done = node.command("wait", "--json", f"--timeout={timeout}", *arguments, **variables)
    found = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0 if found["passed"] else 1, "")
    why = {each["node"]: each["code"] for each in found["missing"]}
    return why | ({"": found["problem"]["code"]} if found["problem"] else {})


def test_it_sees_a_cut_at_once_and_minds_only_the_named_nodes(fleet):
    node, peer, other = nodes = fleet.with_given_file(3, retry=0.2)
    url, closed = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    # A workload has no state folder, and often a proxy.
    workload = {"IMEXD_STATE_DIR": str(node.folder / "none"), "http_proxy": closed}
    assert wait(node, timeout=0) == {"": "not-running"}
    assert wait(node, "--url", url, timeout=0) == {"": "no-answer"}
    for each in nodes:
        each.start(IMEXD_HTTP=url.removeprefix("http://") if each is node else "off")
    assert wait(node) == wait(node, "--url", url, **workload) == {}

    other.stop()
    for way in ([], ["--url", url]):
        assert other.address in wait(node, *way, timeout=0)
        assert wait(node, *way, "--nodes", f"{node.name},{peer.address}") == {}
    told = node.command("wait", "--timeout=0", "--nodes", f"{peer.address},127.0.0.3")
    assert "127.0.0.3: [not-a-member]" in told.stderr

    node.machine.set(ctl="hang-matrix")
    assert wait(node, "--nodes", peer.address, timeout=0) == {peer.address: "links-unknown"}


def test_it_waits_through_a_wiped_folder_and_a_new_supervisor(fleet):
    node, peer = fleet.with_given_file(2, retry=0.2)
    start_ready(node)
    command = [*IMEXD, "wait", f"--timeout={3 * PATIENCE}"]
    with subprocess.Popen(command, env=node.environment) as caller, contextlib.ExitStack() as ends:
        ends.callback(caller.kill)
        node.send(signal.SIGHUP)
        until(lambda: node.ready and node.status.get("supervisor", {}).get("restarts"))
        shutil.rmtree(node.state_dir, ignore_errors=True)
        until(lambda: wait(node, timeout=0) == {peer.address: "peer-down"})
        assert caller.poll() is None
        peer.start()
        assert caller.wait(PATIENCE) == 0

    assert node.starts == 1
    assert os.stat(node.state_dir / "gate.sock").st_mode & 0o777 == 0o666


def test_callers_share_a_reading_and_idle_ones_hold_up_nobody(fleet):
    node, peer = fleet.with_given_file(2, retry=0.2)
    node.start(IMEXD_LOG_LEVEL="debug")
    peer.start()
    assert wait(node) == {}

    def readings():
        return sum(entry.get("question") == "LINKS" for entry in log_of(node))

    before, began, ask = readings(), time.monotonic(), waiting.local(node.state_dir)
    assert before

    def call(_):
        return list(waiting.verdicts(partial(waiting.look, ask, []), began, began + PATIENCE))[-1]

    with ThreadPoolExecutor(50) as pool:
        assert all(verdict.passed for verdict in pool.map(call, range(100)))
    assert readings() - before <= 2, "one for the callers, and perhaps the periodic one"

    with contextlib.ExitStack() as clients:
        for number in range(300):
            client = clients.enter_context(socket.socket(socket.AF_UNIX))
            at_socket_path(client.connect, f"{node.state_dir}/gate.sock")
            client.sendall([b"", b"\xff" * 99, b"-1\n"][number % 3])
        assert wait(node) == {}
    assert node.status["supervisor"]["restarts"] == 0
    assert "Traceback" not in node.log_file.read_text()


def test_a_link_that_is_up_in_one_direction_only_does_not_pass(fleet):
    node, peer = fleet.with_given_file(2)
    peer.machine.set(retry=3600)
    start_ready(peer)
    start_ready(node)

    until(lambda: wait(node, timeout=0) == {peer.address: "peer-unreachable"})
    assert node.links == {peer.address: "connected"}


def test_in_a_pod_a_peer_goes_by_its_node_its_address_and_its_slot_name(rack):
    node, peer = start_ready(rack.add()), start_ready(rack.add())
    (line,) = until(lambda: [line for line, address in node.lines if address == peer.address])

    assert wait(node, "--nodes", f"{node.name},{peer.name},{peer.address},{line}") == {}


def test_what_would_fail_a_job_fails_wait_and_domain_on_bare_metal(fleet):
    first, second, third, fourth = nodes = fleet.with_given_file(4, retry=0.2)
    port = free_port()
    for node in nodes:
        node.start(IMEXD_HTTP=f"{node.address}:{port}", IMEXD_FABRIC_INTERVAL="2")

    def is_told(expected):
        until(lambda: wait(first, timeout=0) == expected)
        done = first.command("domain", "--json", "--nodes", ",".join(n.address for n in nodes))
        found = json.loads(done.stdout)
        blocking = {each["code"] for each in found["problems"] if each["blocks"]}
        assert (done.returncode, blocking) == (bool(expected), set(expected.values()))
        return found

    assert is_told({})["unchecked"] == []

    first.machine.set(smi="low-bandwidth", channels="")
    for code in ("[fabric-degraded]", "[channel-missing]"):
        until(lambda code=code: code in first.command("wait", "--timeout=0").stdout)
    first.machine.set(smi="degraded")
    is_told({"": "fabric-degraded"})
    assert "Blocks jobs: " in first.command("status").stdout
    assert (first.status["ready"], first.status["usable"]) == (True, False)

    first.machine.set(smi="fabric")
    third.machine.set(smi="lost")
    is_told({third.address: "fabric-failed"})
    assert wait(first, "--nodes", second.address) == {}

    third.machine.set(smi="fabric")
    second.machine.set(blocked=fourth.address)
    fourth.machine.set(blocked=second.address)
    is_told({second.address: "peer-unreachable", fourth.address: "peer-unreachable"})
    assert first.command("domain").stdout.startswith("3 of 4 nodes can run a job")

    third.signal_daemon(signal.SIGKILL)
    until(lambda: third.starts == 2)
    told = first.command("domain", "--json", "--nodes", third.name, "--since", "1h").stdout
    events = [(e["code"], *e["nodes"], e["ends_jobs"]) for e in json.loads(told)["incidents"]]
    assert ("imex-exited", third.address, True) in events


def test_nodes_of_two_racks_fail_if_they_can_be_asked_and_are_unchecked_if_not(fleet):
    node, stranger, mute = nodes = fleet.with_given_file(3, retry=0.2)
    stranger.machine.set(clique=OTHER_CLIQUE)
    port = free_port()
    for each in nodes:
        each.start(IMEXD_HTTP="off" if each is mute else f"{each.address}:{port}")

    until(lambda: wait(node, timeout=0) == {stranger.address: "clique-split"})
    assert "[clique-split]" in node.command("domain").stdout
    passed = node.command("wait", f"--timeout={PATIENCE}", "--nodes", mute.address).stdout
    assert f"warning: {mute.address}: [unchecked] clique, GPUs and channel" in passed


def test_a_replaced_nodes_file_stops_a_caller_over_http_at_once(fleet):
    (node,), port = fleet.with_given_file(), free_port()
    start_ready(node, IMEXD_HTTP=f"{node.address}:{port}")
    ask = waiting.remote(node.address, port, "", tls=False)
    until(lambda: waiting.look(ask, [node.name], time.monotonic()).passed)

    node.nodes_file.write_text(f"{node.address}\n{fleet.new_address()}\n")
    assert not waiting.look(ask, [node.name], time.monotonic()).passed
