import shutil
import socket
import subprocess

import pytest

from imexd.host import defaults
from tests.support.container import SCRIPTS
from tests.support.nodes import start_ready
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


def test_an_edit_of_the_units_settings_is_a_warning_and_no_restart(node, tmp_path):
    (path := tmp_path / "defaults").write_text("IMEXD_STOP_TIMEOUT=4\n")
    start_ready(node, INVOCATION_ID="1", IMEXD_DEFAULTS_FILE=str(path), IMEXD_STOP_TIMEOUT="4")
    path.write_text("IMEXD_STOP_TIMEOUT=4\nIMEXD_SET_LOG_LEVEL=secret\n")

    warning = says(node, "config-differs")
    assert f"another IMEXD_SET_LOG_LEVEL than {path} now sets" in warning
    assert ("secret" in warning, node.ready, node.starts) == (False, True, 1)


@pytest.mark.parametrize(
    ("text", "differs"),
    [
        ("# ours\r\n\r\n IMEXD_CHANNELS = '0' \r\nIMEXD_HTTP=\r\n", False),
        ("IMEXD_CHANNELS=0\nPATH=/opt/slurm/bin\nIMEX_PROLOG_SCOPE=job\n", False),
        ("IMEXD_CHANNELS=0,1\n", True),
        ("IMEXD_CHANNELS=\n", True),
        ("IMEX_CONFIG_OVERRIDES=LOG_LEVEL=2\n", True),
    ],
)
def test_only_another_value_of_the_supervisors_own_settings_counts(text, differs, tmp_path):
    (path := tmp_path / "defaults").write_bytes(text.encode())
    running = {"IMEXD_DEFAULTS_FILE": str(path), "IMEXD_CHANNELS": "0"}

    assert bool(defaults.unapplied(running)) == differs
