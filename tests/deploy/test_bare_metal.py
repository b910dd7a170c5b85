import shutil
import socket
import subprocess

from tests.support.container import SCRIPTS
from tests.support.tools import MANIFESTS, UnavailableError
from tests.support.waiting import says


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        raise UnavailableError("systemd-analyze is not on PATH")
    text = (MANIFESTS / "systemd/imexd.service").read_text()
    (unit := tmp_path / "imexd.service").write_text(text.replace("/opt/imexd/bin", str(SCRIPTS)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)

    assert (done.returncode, "imexd" in done.stderr) == (0, False), done.stderr


def test_systemd_is_told_of_the_start_the_state_and_that_it_lives(node):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0imexd-{node.address}")
        systemd.settimeout(60)
        node.start(NOTIFY_SOCKET=f"@imexd-{node.address}")
        heard = []
        while heard.count("WATCHDOG=1") < 2 or not any("IMEX is READY" in line for line in heard):
            heard += systemd.recv(4096).decode().splitlines()

    assert "READY=1" in heard


def test_the_slurm_prolog_returns_only_once_imex_has_the_jobs_nodes(fleet, node):
    (scontrol := node.folder / "scontrol").write_text('#!/bin/sh\necho "$3" | tr , "\\n"\n')
    scontrol.chmod(0o755)
    # The real getent would read the machine's own files, and may ask its DNS.
    (getent := node.folder / "getent").write_text('#!/bin/sh\necho "$2 STREAM"\necho "$2 DGRAM"\n')
    getent.chmod(0o755)
    node.nodes_file.unlink()
    node.start()
    says(node, "unreadable")

    def prolog(*addresses, **variables):
        variables |= {
            "SLURM_JOB_NODELIST": ",".join(addresses),
            "PATH": f"{node.folder}:{SCRIPTS}:/usr/bin:/bin",
        }
        script = MANIFESTS / "systemd/slurm-prolog.sh"
        return subprocess.run(
            [script], env=node.environment | variables, capture_output=True, text=True
        )

    for job, peer in enumerate((fleet.new_address(), fleet.new_address()), 1):
        assert prolog(node.address, peer).returncode == 0
        assert (list(node.links), len(node.machine.journal("ready"))) == ([peer], job)
    refused = prolog(fleet.new_address(), IMEX_PROLOG_TIMEOUT="4")
    assert (refused.returncode, "is on none of its lines" in refused.stderr) == (1, True)
