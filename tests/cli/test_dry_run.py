import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from imexd.sim.node import IMEXD
from imexd.sim.scenarios import SCENARIOS
from tests.support.tools import ROOT

# Scenario -> words in its timeline, and how often each node's IMEX was started.
OUTCOMES = {
    "no-fabric": ("no ClusterUUID", [0, 0]),
    "slow-fabric": ("'In Progress'", [1, 1]),
    "crash": ("killed by SIGKILL", [1, 2]),
    "hang": ("does not answer", [1, 2]),
    "replace-node": ("gets a new pod", [1, 2]),
    "partition": ("node-01 has no link to node-02", [1, 1]),
    "two-racks": ("5a1e0000-2222", [1, 1]),
    "api-outage": ("answered 503", [1, 2]),
}


def dry_run(tmp_path, *arguments, imexd=IMEXD):
    environment = {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path)}
    command = [*imexd, "dry-run", *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)


def test_it_shows_a_rack_forming_and_leaves_nothing_behind(tmp_path):
    done = dry_run(tmp_path)

    assert (done.returncode, done.stderr) == (0, "")
    for words in (
        "node-04  fabric",
        "-0003  127.",
        "nvidia-imex runs as pid",
        "readiness ok",
        "4 of 4",
    ):
        assert words in done.stdout
    assert done.stdout.isascii()
    assert "\x1b" not in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_scenario_plays_its_fault_and_heals(tmp_path, scenario):
    done = dry_run(tmp_path, "--scenario", scenario, "--nodes", 2, "--json")
    result, (words, starts) = json.loads(done.stdout), OUTCOMES[scenario]

    assert (done.returncode, result["problem"]) == (0, None)
    assert any(words in moment["what"] for moment in result["timeline"])
    assert [node["daemon_starts"] for node in result["nodes"]] == starts
    assert scenario in dry_run(tmp_path, "--help").stdout


def test_it_gives_up_on_a_capture_that_stays_pending(tmp_path):
    (capture := tmp_path / "capture").write_text("In Progress, [N/A], [N/A], [N/A]\n")
    done = dry_run(tmp_path, "--smi-output", capture, "--nodes", 1)

    assert (done.returncode, "giving up" in done.stdout, "pending" in done.stdout) == (
        1,
        True,
        True,
    )


def test_every_real_capture_gets_its_verdict_through_both_commands(tmp_path, samples):
    def verdicts(name):
        path = samples / "smi" / name
        alone = subprocess.run([*IMEXD, "fabric", "--json", "--from", path], capture_output=True)
        played = dry_run(tmp_path, "--json", "--nodes", 1, "--smi-output", path)
        assert played.returncode == alone.returncode
        both = json.loads(alone.stdout), json.loads(played.stdout)["nodes"][0]
        return [{key: each[key] for key in ("verdict", "clique")} for each in both]

    expected = json.loads((samples / "smi/expected.json").read_text())
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(verdicts, expected)) == [[wanted] * 2 for wanted in expected.values()]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(tmp_path, source):
    def run(*command):
        done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    # The dependencies are borrowed, so that nothing is downloaded. The checkout is not among them.
    run("venv", "--without-pip", "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", *offline, ROOT)
        (wanted,) = tmp_path.glob("imexd-*.whl")
    run("pip", "--python", "venv/bin/python", "install", *offline, "--ignore-installed", wanted)
    done = dry_run(tmp_path, "--nodes", 2, imexd=[tmp_path / "venv/bin/imexd"])

    assert (packages / "imexd/holder/probe.py").exists()
    assert "2 of 2 nodes ended ready" in done.stdout, done.stderr
