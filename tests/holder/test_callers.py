"""A real `imexd hold`, ours or that of imexd 0.2, with the test in the supervisor's place."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from imexd.holder import probe, wire
from imexd.sim.node import IMEXD
from tests.holder.test_pauses import GREEN
from tests.support import released
from tests.support.waiting import stat_fields, until


class Held:
    def __init__(self, folder, stack, command=IMEXD, socket_file="state/holder.sock"):
        self.state, self.path, self.stack = folder / "state", folder / socket_file, stack
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "hold"], env={"IMEXD_HOLDER": str(self.path)}, stderr=log
            )
        stack.callback(lambda: (self.process.kill(), self.process.wait()))
        until(lambda: "absent" not in probe.peek(str(self.path.parent)))
        self.link = self.connect()
        self.say({"is": "attach", "v": "1", "ready_file": str(self.state / "ready")})

    def connect(self):
        link = self.stack.enter_context(socket.socket(socket.AF_UNIX))
        wire.at_socket_path(link.connect, str(self.path))
        return link

    def say(self, message):
        self.link.sendall(wire.pack(message))

    def report(self, valid_for=60, **more):
        self.say(GREEN | {"public.valid_until": str(time.monotonic() + valid_for), **more})

    def passes(self, kind):
        return probe.ask(kind, str(self.state))[0]

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        until(lambda: stat_fields(self.process.pid)[0] == "T")

    def peak_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@pytest.fixture
def stack():
    with contextlib.ExitStack() as cleanup:
        yield cleanup


@pytest.fixture
def held(tmp_path, stack):
    return Held(tmp_path, stack)


@pytest.fixture(params=[released.TODAY, "0.2"])
def either(request, tmp_path, stack):
    return Held(tmp_path, stack, released.command(release=request.param))


def test_the_probe_does_not_pass_on_a_report_past_its_time(either):
    either.report()
    until(lambda: either.passes("readiness"))
    either.report(valid_for=0.2)
    until(lambda: "out of date" in probe.ask("readiness", str(either.state))[1], within=10)
    assert [either.passes(kind) for kind in probe.KINDS] == [False, True, True]
    either.report()
    until(lambda: either.passes("readiness"))


def test_300_callers_during_a_pause_all_get_their_answer(either):
    either.report()
    until(lambda: either.passes("readiness"))
    either.pause()
    with ThreadPoolExecutor(300) as pool:
        answers = [pool.submit(probe.ask, "liveness", str(either.state)) for _ in range(300)]
        threading.Timer(0.5, either.process.send_signal, [signal.SIGCONT]).start()
    assert [line for passed, line in (each.result() for each in answers) if not passed] == []


def test_idle_callers_lock_nobody_out(held):
    held.report()
    for _ in range(300):
        held.connect()
    assert held.passes("liveness")


@pytest.mark.parametrize("start", [b"", b"\x00\xff\xff\xff"], ids=["empty frames", "a huge one"])
def test_a_flood_is_cut_off_and_costs_no_memory(held, start):
    held.report()
    until(lambda: held.passes("readiness"))
    before = held.peak_mib()
    with pytest.raises(ConnectionError):
        held.connect().sendall(start + bytes(16 * 2**20 - 8))
    assert held.passes("readiness")
    assert held.peak_mib() < before + 1


def test_a_report_of_1024_nodes_with_the_longest_names_fits_and_one_over_the_limit_does_not(held):
    nodes = "x" * 1024 * (253 + 253 + 45 + 200)  # each has two names, an address and some keys
    held.report(record=nodes, **{"public.status": 2 * nodes})
    until(lambda: probe.peek(str(held.state)).get("public.status") == 2 * nodes)

    held.link.sendall((wire.LONGEST_MESSAGE + 1).to_bytes(4, "big"))
    until(lambda: probe.peek(str(held.state))["supervisor"] == "gone", within=10)
    assert "over the limit" in held.log.read_text()


def test_probes_find_a_holder_that_listens_elsewhere_also_after_a_wipe(tmp_path, stack):
    held = Held(tmp_path, stack, socket_file="elsewhere/holder.sock")
    for _ in range(2):
        held.report()
        until(lambda: held.passes("readiness") and (held.state / "ready").exists(), within=10)
        held.pause()
        shutil.rmtree(held.state)
        held.process.send_signal(signal.SIGCONT)


def test_an_error_is_logged_once_and_loses_no_other_message(held):
    held.link.sendall(wire.pack({"is": "stop"}) * 3 + wire.pack(GREEN))

    until(lambda: held.passes("readiness"), within=10)
    assert "KeyError('delay')" in probe.peek(str(held.state))["last_error"]
    assert held.log.read_text().count("KeyError('delay')") == 1


def test_out_of_descriptors_it_says_so_and_recovers(held):
    held.report()
    until(lambda: held.passes("readiness"))
    limits = resource.prlimit(held.process.pid, resource.RLIMIT_NOFILE)
    in_use = len(os.listdir(f"/proc/{held.process.pid}/fd"))
    resource.prlimit(held.process.pid, resource.RLIMIT_NOFILE, (in_use - 1, limits[1]))
    held.connect()
    until(lambda: "Too many open files" in held.log.read_text(), within=10)
    resource.prlimit(held.process.pid, resource.RLIMIT_NOFILE, limits)
    assert held.passes("readiness")


def test_the_documented_shell_test_fails_in_a_shell_that_outlives_the_holder(held, stack):
    held.report(valid_for=1.5)
    test = f"sh -c 'test {held.state}/ready -nt /proc/self'; echo $?\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    shell = stack.enter_context(subprocess.Popen(["sh"], **pipes))

    def passes():
        shell.stdin.write(test)
        return shell.stdout.readline() == "0\n"

    until(lambda: passes() or held.report(valid_for=1.5))
    held.process.kill()
    until(lambda: not passes())
    assert (held.state / "ready").exists()
