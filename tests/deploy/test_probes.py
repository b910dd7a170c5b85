"""The manifests' own probe commands, which try the `ready` file before they start Python."""

import os
import re
import signal
import subprocess
import sysconfig

import pytest
import yaml

from tests.support.nodes import start_ready
from tests.support.tools import MANIFESTS
from tests.support.waiting import beats, is_alive, until

WITH_IMEXD = sysconfig.get_path("scripts")


def shipped(kind):
    daemon_set = yaml.safe_load((MANIFESTS / "base/daemonset.yaml").read_text())
    (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
    return container[f"{kind}Probe"]["exec"]["command"]


def run_probe(node, kind, path=WITH_IMEXD):
    shell, flag, script = shipped(kind)
    command = f"/bin/{shell}", flag, script.replace("/run/imexd", str(node.state_dir))
    environment = node.environment | {"PATH": path}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "path", ["chart/templates/daemonset.yaml", "dra-shell/compute-domain-daemon.tmpl.yaml"]
)
def test_every_manifest_has_the_same_script(path):
    scripts = re.findall(r'command: \[sh, -c, "(.*)"\]', (MANIFESTS / path).read_text())

    assert {script.replace("{{ $kind }}", "liveness") for script in scripts} <= {
        shipped(kind)[-1] for kind in ("readiness", "liveness")
    }
    assert scripts


def test_a_ready_node_needs_no_python_and_one_that_is_not_says_why(node):
    start_ready(node)
    beats(node, 3)
    for kind in ("readiness", "liveness"):
        until(lambda kind=kind: run_probe(node, kind, path="/nowhere").returncode == 0)

    node.signal_daemon(signal.SIGSTOP)
    until(lambda: not node.ready)

    refusal = run_probe(node, "readiness")
    assert (refusal.returncode, refusal.stdout[:10]) == (1, "not ready:")
    assert run_probe(node, "liveness").returncode == 0


def test_a_file_that_nobody_vouches_for_any_more_is_not_believed(node):
    start_ready(node)
    supervisor = node.status["supervisor"]["pid"]
    node.send(signal.SIGSTOP)
    until(lambda: "its holder did not answer" in run_probe(node, "readiness").stdout)

    os.kill(supervisor, signal.SIGKILL)
    until(lambda: not is_alive(supervisor))
    node.stop(signal.SIGKILL)

    assert (node.state_dir / "ready").exists()
    assert "no supervisor is running" in run_probe(node, "readiness").stdout
