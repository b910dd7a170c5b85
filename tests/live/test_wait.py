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

    def readings_wanted():
        return sum("LinksWanted" in str(entry) for entry in log_of(node))

    before, began, ask = readings_wanted(), time.monotonic(), waiting.local(node.state_dir)
    assert before

    def call(_):
        return list(waiting.verdicts(partial(waiting.look, ask, []), began, began + PATIENCE))[-1]

    with ThreadPoolExecutor(50) as pool:
        assert all(verdict.passed for verdict in pool.map(call, range(100)))
    assert readings_wanted() - before <= 1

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
