"""Build the image with buildah, and run it as PID 1 on a read-only root. Needs root.

BASE names the base image. Without it, one is made with debootstrap, which needs no registry.
"""

import os
import shlex
import shutil

import pytest

from tests.support.layers import BUILD_OPTIONS, import_base, require, run
from tests.support.tools import ROOT
from tests.support.waiting import until

pytestmark = [pytest.mark.image, pytest.mark.timeout(1800)]
IMAGE = "localhost/imexd-test"
# Some sandboxes mount cgroups in a way that crun refuses, so podman gets its own.
OWN_CGROUPS = "mount -t cgroup2 none /sys/fs/cgroup 2>/dev/null; exec "


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    require("buildah", "podman", "crun")
    folder = tmp_path_factory.mktemp("image")
    store = "--root", folder / "store", "--runroot", folder / "run", "--storage-driver", "vfs"

    def buildah(*arguments):
        return run("buildah", *store, *arguments).stdout.strip()

    base = os.environ.get("BASE") or import_base(buildah)
    buildah("build", *BUILD_OPTIONS, f"--build-arg=BASE={base}", "--tag", IMAGE, ROOT)

    def command(*arguments):
        words = "podman", *store, "--runtime", "crun", "--cgroup-manager", "cgroupfs", *arguments
        return "unshare", "--mount", "sh", "-c", OWN_CGROUPS + shlex.join(map(str, words))

    yield command
    run(*command("rm", "--all", "--force"), check=False)
    shutil.rmtree(folder, ignore_errors=True)


def start(podman, *arguments):
    isolation = "--read-only", "--network=none", "--cgroups=disabled", "--cap-drop=all"
    limits = "--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"
    return podman("run", *isolation, *limits, *arguments)


def test_it_has_both_scripts_and_bytecode_but_no_build_tool_or_nvidia_binary(podman):
    names = "imexd compute-domain-daemon pip pip3 gcc cc make nvidia-smi nvidia-imex"
    script = f"for name in {names}; do command -v $name; done; "
    script += "find /opt/imexd -path '*/imexd/holder/__pycache__/probe.*'"
    found = run(*start(podman, IMAGE, "sh", "-c", script)).stdout.split()

    assert [os.path.basename(path).partition(".")[0] for path in found] == [
        "imexd",
        "compute-domain-daemon",
        "probe",
    ]


def test_the_dry_run_works(podman):
    assert "4 of 4 nodes ended ready" in run(*start(podman, IMAGE, "imexd", "dry-run")).stdout


def test_it_supervises_as_pid_1_and_stops_on_sigterm(podman, tmp_path):
    (tmp_path / "nodes").write_text("127.0.0.1\n")
    shared = "--volume", f"{tmp_path}:/driver"
    run(*start(podman, *shared, IMAGE, "python", "-m", "imexd.sim", "/driver"))
    variables = "--env", "IMEXD_DRIVER_ROOT=/driver", "--env", "IMEXD_NODES_FILE=/driver/nodes"
    run(*start(podman, "--detach", "--name", "imexd", *shared, *variables, IMAGE))

    def inside(*command):
        # `podman exec` needs cgroups. Entering the namespaces is what it would do.
        return run(
            "nsenter", "--target", pid, "--mount", "--pid", "--net", "--root", *command, check=False
        )

    pid = run(*podman("inspect", "--format", "{{.State.Pid}}", "imexd")).stdout.strip()
    until(lambda: inside("/opt/imexd/bin/imexd", "probe").returncode == 0)
    for kind in ("startup", "liveness"):
        assert inside("/opt/imexd/bin/imexd", "probe", kind).returncode == 0
    assert inside("/opt/imexd/bin/compute-domain-daemon", "-v", "4", "check").returncode == 0
    assert "imexd\0run" in inside("/bin/cat", "/proc/1/cmdline").stdout
    assert "Read-only" in inside("/bin/touch", "/opt/x").stderr

    run(*podman("kill", "--signal", "TERM", "imexd"))
    assert run(*podman("wait", "imexd")).stdout.strip() == "0"
    assert " stop " in (tmp_path / "journal").read_text()
