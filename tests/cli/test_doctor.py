import argparse
import json
from types import SimpleNamespace

import pytest

from imexd.cli import doctor
from imexd.cli.checks import devices, rivals, slurm
from imexd.cli.checks import node as node_checks
from imexd.common import files, settings
from imexd.policy.slurm import NoImex
from imexd.slurm.nodes_file import NodesFile
from tests.support.tools import MANIFESTS


def put(node, path, text=""):
    """A simulated machine has its own /etc and /proc."""
    files.replace(node.machine.kernel / path, text, "")
    return node.machine.kernel / path


def results(checks):
    return {check.name: check.result for check in checks}


def run_doctor(node, capsys, **variables):
    status = doctor.main(argparse.Namespace(json=True), node.environment | variables)
    return status, {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}


def test_before_the_first_job_it_warns_of_the_nodes_file_that_the_unit_names(node, capsys):
    put(node, "etc/default/imexd", f"IMEXD_NODES_FILE={node.folder}/by-job\n")
    status, checks = run_doctor(node, capsys, IMEXD_NODES_FILE="")
    warned = [name for name, check in checks.items() if check["result"] == "warn"]
    assert (status, warned) == (0, ["nodes file"])
    assert "by-job" in checks["nodes file"]["detail"]

    NodesFile(node.folder / "by-job").replace("", NoImex())  # as the epilog leaves it
    put(node, "etc/default/imexd", f"IMEXD_NODES_FILE={node.folder}/by-job\nexport IMEXD_HTTP=:1")
    status, checks = run_doctor(node, capsys, IMEXD_NODES_FILE="")
    assert (status, checks["nodes file"]["result"]) == (1, "pass")
    assert "systemd misreads IMEXD_HTTP" in checks["unit settings"]["detail"]


def test_beside_a_stock_imex_it_says_whether_taking_over_would_end_a_job(node, capsys):
    put(node, "proc/4000/comm", "nvidia-imex\n")
    put(node, "proc/4000/status", "NSpgid:\t4000\n")
    _, idle = run_doctor(node, capsys, IMEXD_RESTART="when-idle")
    node.machine.set(job="hidden")
    _, busy = run_doctor(node, capsys)

    assert [each["jobs"]["result"] for each in (idle, busy)] == ["pass", "warn"]
    assert all(words in busy["other IMEX"]["fix"] for words in ("ends the jobs", "imexd observe"))
    assert (idle["restart"]["fix"], busy["restart"]["fix"]) == ("", "set IMEXD_RESTART=when-idle")


@pytest.mark.parametrize(
    ("local", "reserved", "exposed"),
    [
        ("32768\t60999", "", "50000,50005"),
        ("32768\t60999", "8080,50000", "50005"),
        ("32768\t60999", "49990-50005", ""),
        ("1024\t49999", "", ""),
    ],
)
def test_ports_that_a_connection_can_take_are_named(node, local, reserved, exposed):
    put(node, "proc/sys/net/ipv4/ip_local_port_range", local)
    put(node, "proc/sys/net/ipv4/ip_local_reserved_ports", reserved)
    ports = SimpleNamespace(server_port=50000, command_port=50005)

    (check,) = node_checks._reservation(node.machine.kernel, ports)
    assert "".join(check.fix.split()[1:2]) == exposed


@pytest.mark.parametrize(
    ("knob", "channels", "running", "wanted"),
    [
        ("", "", False, ["pass", "warn"]),
        ("missing", "0", False, ["pass", "pass"]),
        ("missing", "0", True, ["fail", "fail"]),
    ],
)
def test_a_missing_node_fails_unless_run_will_create_it(node, knob, channels, running, wanted):
    node.machine.set(devices=knob, channels="")
    before = sorted(node.machine.kernel.rglob("*"))
    loaded = settings.load(node.environment | {"IMEXD_CHANNELS": channels})

    assert [check.result for check in devices.examine(loaded, running=running)] == wanted
    assert sorted(node.machine.kernel.rglob("*")) == before


def test_our_imex_in_another_pid_namespace_is_no_rival(node):
    put(node, "proc/4000/comm", "nvidia-imex\n")
    put(node, "proc/4000/status", "NSpid:\t4000\t7\nNSpgid:\t4000\t7\n")

    found = [rivals.processes(node.machine.kernel, own).result for own in (7, 8, None)]
    assert found == ["pass", "fail", "fail"]


def test_the_service_must_be_masked_or_refuse_to_start(node):
    def result():
        return results(rivals.service(node.machine.kernel))["nvidia-imex.service"]

    put(node, "run/systemd/system/other.service")
    put(node, "usr/lib/systemd/system/nvidia-imex.service", "[Unit]")
    assert result() == "warn"

    shipped = (MANIFESTS / "systemd/no-manual-start.conf").read_text()
    put(node, "etc/systemd/system/nvidia-imex.service.d/imexd.conf", shipped)
    assert result() == "pass"
    put(node, "etc/systemd/system/multi-user.target.wants/nvidia-imex.service")
    assert result() == "warn"

    (node.machine.kernel / "etc/systemd/system/nvidia-imex.service").symlink_to("/dev/null")
    assert result() == "pass"


def slurm_checks(node, nodes_file=None):
    return list(slurm.examine(node.machine.kernel, node.environment, nodes_file))


def test_slurm_hooks_that_handle_imex_are_found(node):
    put(node, "etc/slurm/slurm.conf", "Prolog=/hooks/imex\ninclude more.conf\n#Epilog=/hooks/old")
    put(node, "hooks/imex", "# not systemctl start nvidia-imex\nexec imexd slurm prolog")
    put(node, "hooks/old", "pkill nvidia-imex")
    assert results(slurm_checks(node)) == {"Slurm hooks": "pass"}

    put(node, "etc/slurm/more.conf", 'Include ../slurm/more.conf\nepilog = "/site/*"')
    named = put(node, "site/clean", "pkill -9 nvidia-imex")
    muxed = put(node, "opt/slurm/etc/scripts/prolog.d/91", "timeout 9 systemctl start nvidia-imex")
    bcm = put(node, "cm/local/apps/slurm/var/epilogs/50-epilog-imex.sh", "exec /cm/some-tool")
    (check,) = slurm_checks(node)
    assert (check.result, check.detail.endswith(f"by {bcm}, {muxed} and {named}")) == ("warn", True)


@pytest.mark.parametrize(
    ("conf", "settings_file", "wanted"),
    [
        ("", "", ["warn"]),
        ("SwitchType=switch/nvidia_imex", "", []),
        ("", "export IMEX_PROLOG_SCOPE=rack", []),
        ("", "IMEX_PROLOG_SCOPE rack", ["fail"]),
    ],
)
def test_it_warns_before_the_hooks_replace_a_racks_nodes_file(node, conf, settings_file, wanted):
    put(node, "etc/slurm/slurm.conf", conf)
    put(node, "etc/default/imexd", settings_file)

    assert [check.result for check in slurm_checks(node, node.nodes_file)] == wanted
