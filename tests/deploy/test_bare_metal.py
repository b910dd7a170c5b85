import re
import shutil
import socket
import subprocess

import pytest

from tests.support.container import SCRIPTS
from tests.support.nodes import start_ready
from tests.support.tools import MANIFESTS, UnavailableError
from tests.support.waiting import says


@pytest.mark.parametrize("name", ["imexd.service", "imexd-observe.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    if not shutil.which("systemd-analyze"):
        raise UnavailableError("systemd-analyze is not on PATH")
    text = (MANIFESTS / "systemd" / name).read_text()
    (unit := tmp_path / name).write_text(text.replace("/opt/imexd/bin", str(SCRIPTS)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)

    assert (done.returncode, "imexd" in done.stderr) == (0, False), done.stderr


def test_systemd_is_told_of_the_start_the_state_that_it_lives_and_how_long_a_stop_takes(node):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0imexd-{node.address}")
        systemd.settimeout(60)
        node.start(NOTIFY_SOCKET=f"@imexd-{node.address}", IMEXD_STOP_TIMEOUT="100")
        heard = []
        while heard.count("WATCHDOG=1") < 2 or not any("IMEX is READY" in line for line in heard):
            heard += systemd.recv(4096).decode().splitlines()
        assert "READY=1" in heard

        node.stop()
        while not (extended := re.search(rb"EXTEND_TIMEOUT_USEC=(\d+)", systemd.recv(4096))):
            pass
    assert int(extended[1]) > 100e6


def test_an_edit_of_the_units_settings_is_a_warning_and_no_restart(node, tmp_path):
    (path := tmp_path / "defaults").write_text("IMEXD_STOP_TIMEOUT=4\n")
    start_ready(node, INVOCATION_ID="1", IMEXD_DEFAULTS_FILE=str(path), IMEXD_STOP_TIMEOUT="4")
    path.write_text("IMEXD_STOP_TIMEOUT=4\nIMEXD_SET_LOG_LEVEL=secret\n")

    warning = says(node, "config-differs")
    assert f"another IMEXD_SET_LOG_LEVEL than {path} now sets" in warning
    assert ("secret" in warning, node.ready, node.starts) == (False, True, 1)
