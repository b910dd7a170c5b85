import json
import subprocess

import pytest

from imexd.sim.knobs import DEFAULTS
from imexd.sim.node import IMEXD


@pytest.mark.parametrize(
    ("mode", "verdict", "status", "words"),
    [
        ("fabric", "fabric", 0, DEFAULTS["clique"]),
        ("exit-14", "fabric", 0, DEFAULTS["clique"]),
        ("no-fabric", "no-fabric", 0, "no ClusterUUID"),
        ("in-progress", "pending", 1, "In Progress"),
        ("exit-6", "error", 1, "No devices"),
        ("exit-18", "error", 1, "version mismatch"),
        ("exit-255", "error", 1, "status 255"),
    ],
)
def test_it_asks_the_nodes_nvidia_smi(node, mode, verdict, status, words):
    node.machine.set(smi=mode)
    done = node.command("fabric", "--json")

    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (status, verdict)
    assert words in node.command("fabric").stdout


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("-", "is empty"),
        ("/nonexistent", "No such file"),
        ("/", "Is a directory"),
        ("/dev/zero", "8 MiB"),
    ],
)
def test_unusable_input_is_an_error_with_a_fix(source, words):
    done = subprocess.run(
        [*IMEXD, "fabric", "--from", source], input="", capture_output=True, text=True
    )
    assert (done.returncode, words in done.stdout, "Fix:" in done.stdout, done.stderr) == (
        1,
        True,
        True,
        "",
    )


def test_text_that_does_not_fit_the_locale_is_still_shown(node):
    node.machine.replay("Completed, Fehlgeschlägen, 0, [N/A]".encode())
    done = node.command("fabric", PYTHONIOENCODING="ascii")

    assert ("Fehlgeschl?gen" in done.stdout, done.stderr) == (True, "")


def test_a_flag_beats_its_variable_and_wrong_usage_exits_2(node):
    node.machine.set(smi="absent")

    assert node.command("fabric", "--expect-fabric", IMEXD_EXPECT_FABRIC="false").returncode == 1
    assert node.command("fabric", "--smi-timeout", "never").returncode == 2
    assert node.command("probe", "sideways").returncode == 2


def test_one_pdsh_command_shows_a_rack(node):
    uuid = DEFAULTS["clique"].partition(".")[0]
    paste = node.folder / "paste"
    paste.write_text(f"t1: {uuid}, 7\nt2: In Progress, [N/A]\nt3: {uuid}, 7\n")
    shown = node.command("fabric", "--from", str(paste))
    found = json.loads(node.command("fabric", "--from", str(paste), "--json").stdout)

    assert (shown.returncode, found["verdict"], found["clique"]) == (1, "pending", None)
    assert [host["verdict"] for host in found["hosts"]] == ["fabric", "pending", "fabric"]
    assert "* t2: fabric registration is 'In Progress'" in shown.stdout
    assert shown.stdout.split()[-4:] == ["t3", "fabric", "1", f"{uuid}.7"]
