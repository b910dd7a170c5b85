import argparse
import json

import pytest

from imexd.cli import doctor
from imexd.cli.checks import devices, rivals
from imexd.common import files, settings
from imexd.host import defaults


def put(node, path, text=""):
    """A simulated machine has its own /etc and /proc."""
    files.replace(node.machine.kernel / path, text, "")
    return node.machine.kernel / path


def results(checks):
    return {check.name: check.result for check in checks}


def rivals_of(node, own_pid=None):
    return rivals.examine(settings.load(node.environment), node.environment, own_pid)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("# A=1\n; A=2\n\n  A = b c  \r\n", "b c"),
        ("A=1\nA=2", "2"),
        ("A=b # kept", "b # kept"),
        ("A='b \\n\nA=c' \"d\"", "b \\n\nA=cd"),
        ('A="b \\" \\n \\$ \\\nc"', 'b " \\n $ c'),
        ('A=b\\\n"c"\\\\', 'b"c"\\'),
        ("export A=1", None),
    ],
)
def test_the_units_file_is_read_as_systemd_reads_it(tmp_path, text, value):
    (tmp_path / "file").write_text(text)
    environ = {"IMEXD_DEFAULTS_FILE": str(tmp_path / "file")}

    assert defaults.with_unit_defaults(environ).get("A") == value
    assert defaults.with_unit_defaults(environ | {"A": "own"})["A"] == "own"
    assert "A" not in defaults.with_unit_defaults(environ | {"KUBERNETES_SERVICE_HOST": "x"})


def test_before_the_first_job_it_warns_of_the_nodes_file_that_the_unit_names(node, capsys):
    put(node, "etc/default/imexd", f"IMEXD_NODES_FILE={node.folder}/by-job\nexport IMEXD_HTTP=:1")
    status = doctor.main(argparse.Namespace(json=True), node.environment | {"IMEXD_NODES_FILE": ""})

    checks = json.loads(capsys.readouterr().out)["checks"]
    warned = {check["name"]: check["detail"] for check in checks if check["result"] == "warn"}
    assert (status, list(warned)) == (0, ["unit settings", "nodes file", "IMEX channels"])
    assert "by-job is missing" in warned["nodes file"]


@pytest.mark.parametrize(
    ("knob", "channels", "running", "wanted"),
    [
        ("", "", False, ["pass", "warn"]),
        ("missing", "0", False, ["pass", "pass"]),
        ("missing", "0", True, ["fail", "fail"]),
    ],
)
def test_a_missing_node_fails_unless_run_will_create_it(node, knob, channels, running, wanted):
    node.machine.set(devices=knob)
    before = sorted(node.machine.kernel.rglob("*"))
    loaded = settings.load(node.environment | {"IMEXD_CHANNELS": channels})

    assert [check.result for check in devices.examine(loaded, running=running)] == wanted
    assert sorted(node.machine.kernel.rglob("*")) == before


@pytest.mark.parametrize(("numbers", "result"), [("234:3", "pass"), ("235:3", "warn")])
def test_a_stale_channel_is_no_channel(node, numbers, result):
    put(node, "dev/nvidia-caps-imex-channels/channel3", numbers)
    checks = devices.examine(settings.load(node.environment), running=True)
    assert results(checks)["IMEX channels"] == result


def test_our_imex_in_another_pid_namespace_is_no_rival(node):
    put(node, "proc/4000/comm", "nvidia-imex\n")
    put(node, "proc/4000/status", "NSpid:\t4000\t7\nNSpgid:\t4000\t7\n")

    assert results(rivals_of(node, 7)) == {"other IMEX": "pass"}
    assert results(rivals_of(node, 8)) == results(rivals_of(node)) == {"other IMEX": "fail"}


def test_the_service_must_be_masked(node):
    put(node, "run/systemd/system/other.service")
    put(node, "usr/lib/systemd/system/nvidia-imex.service", "[Unit]")
    assert results(rivals_of(node))["nvidia-imex.service"] == "warn"

    put(node, "etc/systemd/system/x").with_name("nvidia-imex.service").symlink_to("/dev/null")
    assert results(rivals_of(node))["nvidia-imex.service"] == "pass"


def test_slurm_hooks_that_handle_imex_are_found(node):
    put(node, "etc/slurm/slurm.conf", "Prolog=/hooks/ours\ninclude more.conf\n#Epilog=/hooks/old")
    put(node, "hooks/ours", "# not systemctl start nvidia-imex\nexec imexd slurm prolog")
    put(node, "hooks/old", "pkill nvidia-imex")
    assert results(rivals_of(node))["Slurm hooks"] == "pass"

    put(node, "etc/slurm/more.conf", 'Include ../slurm/more.conf\nepilog = "/site/*"')
    named = put(node, "site/clean", "pkill -9 nvidia-imex")
    muxed = put(node, "opt/slurm/etc/scripts/prolog.d/91", "timeout 9 systemctl start nvidia-imex")
    check = rivals_of(node)[-1]
    assert (check.result, check.detail.endswith(f"by {muxed} and {named}")) == ("warn", True)
