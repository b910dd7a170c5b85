import subprocess
import sys

import pytest

from imexd.common.problem import ImexdError
from imexd.nvidia import tools
from imexd.sim.machine import Machine


@pytest.fixture(autouse=True)
def nothing_on_path(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")


def put(path, link=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(link) if link else path.touch()
    return str(path)


def test_a_driver_that_the_operator_installs_later_replaces_all_of_the_hosts(tmp_path):
    operators = tmp_path / "run/nvidia/driver"
    operators.mkdir(parents=True)
    put(tmp_path / "usr/bin/nvidia-imex-ctl")
    put(tmp_path / "usr/lib64/libnvidia-ml.so.1")
    leftover = put(tmp_path / "opt/bin/nvidia-imex")
    assert tools.find(tools.IMEX, tmp_path) == leftover

    installed = put(operators / "usr/bin/nvidia-imex")
    put(operators / "usr/lib/libnvidia-ml.so.1")
    command = tools.command(tmp_path, tools.IMEX)

    assert command.arguments == [installed]
    assert command.environment["LD_LIBRARY_PATH"].split(":")[0] == f"{operators}/usr/lib"
    with pytest.raises(ImexdError, match=f"under {operators}"):
        tools.find(tools.CTL, tmp_path)


def test_absolute_links_stay_inside_a_mounted_root(tmp_path):
    put(tmp_path / "usr/bin/nvidia-smi", "/etc/alternatives/smi")
    put(tmp_path / "etc/alternatives/smi", "../../../../usr/lib/current/nvidia-smi")
    put(tmp_path / "usr/lib/current", "/usr/lib/580")
    put(tmp_path / "usr/lib64/libnvidia-ml.so.1", "/usr/lib/current/libnvidia-ml.so.580")
    smi = put(tmp_path / "usr/lib/580/nvidia-smi")
    nvml = put(tmp_path / "usr/lib/580/libnvidia-ml.so.580")
    command = tools.command(tmp_path, tools.SMI)

    assert (command.arguments, command.environment["LD_PRELOAD"].split(":")[0]) == ([smi], nvml)


def test_a_link_may_leave_the_root_but_a_loop_leads_nowhere(tmp_path):
    link = put(tmp_path / "root/bin/nvidia-smi", put(tmp_path / "elsewhere"))
    put(tmp_path / "root/bin/nvidia-imex", "/bin/nvidia-imex.loop")
    put(tmp_path / "root/bin/nvidia-imex.loop", "nvidia-imex")

    assert tools.find(tools.SMI, tmp_path / "root") == link
    with pytest.raises(ImexdError, match="not on PATH"):
        tools.find(tools.IMEX, tmp_path / "root")


def test_a_simulated_root_works_at_another_path_with_another_python(tmp_path, monkeypatch):
    put(tmp_path / "path/python3", sys.executable)
    monkeypatch.setattr(sys, "executable", "/gone/python")
    Machine(tmp_path / "made", version="1.2.3").pack()
    moved = (tmp_path / "made").rename(tmp_path / "seen here")

    command = [tools.find(tools.IMEX, moved), "--version"]
    said = subprocess.check_output(command, env={"PATH": str(tmp_path / "path")})
    assert said == b"IMEX version is: 1.2.3\n"
