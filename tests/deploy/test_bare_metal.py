import shutil
import socket
import subprocess

from tests.support.container import SCRIPTS
from tests.support.tools import MANIFESTS, UnavailableError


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
