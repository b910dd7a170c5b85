"""`make test-imex` tells a wrong IMEX from a right one, and keeps away from the machine's."""

import os
import socket
import subprocess
import sys

import pytest

from imexd.sim.machine import Machine
from tests.imex import hosts
from tests.support.tools import ROOT


@pytest.fixture
def binaries(tmp_path):
    return Machine(tmp_path / "simulator", start_delay=0.1).bin


@pytest.fixture
def host(binaries, tmp_path):
    with open(os.devnull, "w") as transcript, hosts.pair(binaries, tmp_path, transcript) as both:
        yield both[0]


def check(*arguments):
    command = sys.executable, "-m", "tests.imex", *arguments
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.usefixtures("host")  # skips where there are no namespaces
def test_a_wrong_copy_is_reported_with_its_raw_output(binaries, tmp_path):
    (wrong := tmp_path / "wrong").mkdir()
    (wrong / "nvidia-imex").symlink_to(binaries / "nvidia-imex")
    (ctl := wrong / "nvidia-imex-ctl").write_text(
        f'#!/bin/sh\n{binaries}/nvidia-imex-ctl "$@" | sed "s/code: 14/code: 2/"\n'
    )
    ctl.chmod(0o755)
    done = check(wrong, "--report", tmp_path / "report", "-k", "no_daemon or not_listed")

    assert done.returncode == 1
    assert "\nDID NOT HOLD  `ctl -q` gives error code 14" in done.stdout
    assert "\nheld          It exits if the nodes file lacks its address" in done.stdout
    assert (tmp_path / "report/report.txt").read_text() == done.stdout
    assert "error code: 2" in (tmp_path / "report/test_no_daemon.txt").read_text()


def test_a_folder_without_the_binaries_is_refused():
    done = check("")
    assert (done.returncode, "Fix: make test-imex IMEX=" in done.stderr) == (2, True)


def test_a_host_has_none_of_the_machines_ports_devices_or_state(host):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        program = f"import socket; socket.create_connection({ours.getsockname()})"
        assert b"ConnectionRefusedError" in host.run(sys.executable, "-c", program)[1]
    found = host.run("find", "/dev", "/run", "/var/log", "-mindepth", "1", "-printf", "%f ")[1]
    assert sorted(found.split()) == [b"null", b"nvidia-imex", b"random", b"urandom", b"zero"]
