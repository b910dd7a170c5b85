"""Each docstring is one assumption. What the tools print is read with imexd's own parsers.

They run on the simulator, or through `make test-imex` on the binaries in TEST_IMEX_FOLDER.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from imexd.nvidia.imex import ctl, failures, lines, links, log, ports, version
from imexd.nvidia.imex.ctl import Outcome
from imexd.peers.model import Member
from imexd.sim.machine import Machine
from tests.imex import hosts
from tests.imex.hosts import ADDRESSES
from tests.support.waiting import until

SLOTS = [f"imexd-0123456789ab-{slot:04}" for slot in range(3)]
UNUSED = "127.0.0.2"


@pytest.fixture
def pair(tmp_path, request):
    binaries = os.environ.get("TEST_IMEX_FOLDER")
    binaries = binaries or Machine(tmp_path / "simulator", start_delay=0.1, retry=0.2).bin
    transcript = Path(os.environ.get("TEST_IMEX_REPORT", tmp_path), f"{request.node.name}.txt")
    with transcript.open("w") as file, hosts.pair(binaries, tmp_path, file) as both:
        for host in both:
            host.configure()
        yield both


@pytest.fixture
def one(pair):
    return pair[0]


def is_ready(host):
    assert host.daemon.poll() is None, f"nvidia-imex ended with status {host.daemon.returncode}"
    return host.answer().state == ctl.READY


def start(*these):
    for host in these:
        host.start()
    until(lambda: all(map(is_ready, these)))


def is_linked(pair):
    return all(host.links(n)[1 - n].word == "CONNECTED" for n, host in enumerate(pair))


def link(pair):
    start(*pair)
    until(lambda: is_linked(pair))


def version_of(host):
    return version.stated_in(host.run("nvidia-imex", "--version")[1].decode())


def failure_of(host):
    host.start()
    status, errors = host.daemon.wait(60), log.last_errors(host.log.read_bytes())
    return failures.explain(status, errors, served=False, imex="", driver="")


def test_version(one):
    """`--version` and the first lines of the log state the same version."""
    assert (stated := version_of(one))
    start(one)
    assert (logged := version.stated_in(one.log.read_text()))
    assert version.same(logged, stated)


def test_ready_alone(one):
    """With imexd's config it stays in the foreground, and is READY although its peer is absent."""
    start(one)
    assert one.daemon.poll() is None
    assert one.links(0)[1].word != "CONNECTED"


def test_no_daemon(one):
    """`ctl -q` gives error code 14 when no daemon runs."""
    assert one.answer().outcome is Outcome.REFUSED


def test_broken_ctl(one):
    """A ctl that cannot read the nodes file does not report a running daemon as unreachable."""
    start(one)
    one.nodes_file.unlink()
    assert one.answer().outcome in (Outcome.FAILED, Outcome.STATE)


def test_frozen(one):
    """`ctl -q` does not say READY for a frozen daemon, and says it again afterwards."""
    start(one)
    one.signal(signal.SIGSTOP)
    assert one.answer(within=3).outcome in (Outcome.TIMED_OUT, Outcome.REFUSED)
    one.signal(signal.SIGCONT)
    until(lambda: is_ready(one))


def test_command_socket(one):
    """With IMEX_CMD_UNIX_DOMAIN_PATH, it answers `ctl -q --u=PATH` as well as on its port."""
    one.configure(IMEX_CMD_UNIX_DOMAIN_PATH="/run/imex.sock")
    start(one)
    answer = ctl.interpret(*one.run("nvidia-imex-ctl", "-q", "--u=/run/imex.sock"))
    assert answer.state == ctl.READY
    one.configure()
    assert is_ready(one)


def test_matrix(pair):
    """`ctl -N -j` keys nodes by their line, with each one's state, version and links."""
    link(pair)
    seen = pair[0].links(0)[1]
    assert (seen.state, seen.word_back, seen.other_nodes) == (ctl.READY, "CONNECTED", False)
    assert seen.version
    assert version.same(seen.version, version_of(pair[1]))


def test_peer_comes_back(pair):
    """A peer's crash shows in the log and the matrix, and its return needs no restart."""
    one, two = pair
    link(pair)
    logged = len(one.log.read_text())
    two.signal(signal.SIGKILL)

    until(lambda: one.links(0)[1].word != "CONNECTED")
    until(lambda: lines.changes_links(one.log.read_text()[logged:]))
    start(two)
    until(lambda: is_linked(pair))


def test_nodes_file_mismatch(pair):
    """Daemons whose nodes files differ do not link, and the matrix shows why."""
    one, two = pair
    two.configure([*ADDRESSES, "192.0.2.3"])
    start(*pair)
    peer = Member(1, "two", two.address)
    until(lambda: links.classify(peer, one.links(0)[1], "", "") is links.Link.NODES_FILE)


def test_nodes_file_is_read_once(pair):
    """A running daemon ignores an edit of its nodes file."""
    one, two = pair
    start(one)
    one.configure([one.address, "192.0.2.3"])
    start(two)
    until(lambda: two.links(1)[0].word == "CONNECTED")


def test_slot_names(pair):
    """Slot names resolve through /etc/hosts, and unused ones may point at 127.0.0.2."""
    if not version.takes_names(version_of(pair[0])):
        pytest.skip("imexd gives this version no names")
    for host in pair:
        host.configure(SLOTS)
        host.resolve(dict(zip(SLOTS, [*ADDRESSES, UNUSED], strict=True)))
    link(pair)
    assert pair[0].links(0)[2].word != "CONNECTED"


def test_sigusr1(pair):
    """After SIGUSR1 the same process links to a slot that has been given an address."""
    one, two = pair
    if not version.takes_signal(version_of(one)):
        pytest.skip("imexd sends this version no SIGUSR1")
    for host, second in ((one, UNUSED), (two, two.address)):
        host.configure(SLOTS[:2])
        host.resolve({SLOTS[0]: one.address, SLOTS[1]: second})
    start(*pair)

    one.resolve(dict(zip(SLOTS, ADDRESSES, strict=False)))
    one.signal(signal.SIGUSR1)
    until(lambda: is_ready(one) and is_linked(pair))


def test_sighup_and_sigterm(one):
    """SIGHUP does not end it. SIGTERM does, with status 0 and within 5 s."""
    start(one)
    one.signal(signal.SIGHUP)
    assert is_ready(one)
    one.signal(signal.SIGTERM)
    assert one.daemon.wait(5) == 0


def test_not_listed(one):
    """It exits if the nodes file lacks its address, in words that imexd knows."""
    one.configure(["192.0.2.3", "192.0.2.4"])
    assert failure_of(one).code == "imex-not-listed"


@pytest.mark.parametrize("port", [50000, 50005])
def test_port_taken(one, port):
    """It exits if another program has this port, in words that imexd knows."""
    program = f"import socket; s = socket.create_server(('', {port})); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    assert one.spawn(sys.executable, "-IS", "-c", program, **pipes).stdout.readline() == b"\n"
    assert failure_of(one).code == ports.OTHER_PROGRAM
