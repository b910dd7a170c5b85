import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from imexd.common.problem import ImexdError
from imexd.common.settings import Settings
from imexd.nvidia import tools
from imexd.sim.machine import Machine


@pytest.fixture(autouse=True)
def nothing_on_path(monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")


def put(path, link=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(link) if link else path.touch()
    return str(path)


def command_in(root, name, *arguments):
    return tools.command(Settings(driver_root=root, state_dir=root), name, *arguments)


def linked(command):
    folder = Path(command.environment["LD_LIBRARY_PATH"].split(":")[0])
    return {link.name: str(link.readlink()) for link in folder.iterdir()}


def test_a_program_linked_as_620s_loads_nvidias_library_and_not_the_hosts_libc(tmp_path):
    lib, program = tmp_path / "usr/lib64", tmp_path / "usr/bin/nvidia-imex"
    put(program)
    put(lib / "libnvme.so.1")

    def compile_c(source, *flags):
        command, path = ["cc", "-x", "c", "-", "-x", "none", *flags], {"PATH": os.defpath}
        subprocess.run(command, input=source, text=True, check=True, env=path)

    real = lib / "libnvidia-imex.so.620.12.01"
    soname = "-Wl,-soname,libnvidia-imex.so.1"
    compile_c("int f(void) { return 62; }", "-shared", "-fPIC", soname, "-o", real)
    compile_c("int f(void); int main(void) { return f(); }", real, "-o", program)
    put(lib / "libnvidia-imex.so.1", f"/usr/lib64/{real.name}")
    (lib / "libc.so.6").write_text("another distribution's")
    command = command_in(tmp_path, tools.IMEX)

    assert subprocess.run(command.arguments, env=command.environment).returncode == 62
    assert set(linked(command)) == {"libnvidia-imex.so.1", real.name}
    assert Path(command.environment["LD_LIBRARY_PATH"].split(":")[0]).parent == tmp_path


def test_without_a_state_folder_the_links_work_and_are_gone_afterwards(tmp_path):
    machine = Machine(tmp_path / "root", version="620.12.01", library="linked")
    (temporary := tmp_path / "tmp").mkdir()
    paths = {"DRIVER_ROOT": machine.root, "STATE_DIR": tmp_path / "absent"}
    environ = {f"IMEXD_{name}": str(path) for name, path in paths.items()}
    command = [sys.executable, "-m", "imexd", "doctor"]
    done = subprocess.run(command, env=environ | {"TMPDIR": str(temporary)}, capture_output=True)

    assert re.search(rb"pass .* 620\.12\.01", done.stdout), done.stdout
    assert (list(temporary.iterdir()), (tmp_path / "absent").exists()) == ([], False)


def test_a_driver_that_the_operator_installs_later_replaces_all_of_the_hosts(tmp_path):
    operators = tmp_path / "run/nvidia/driver"
    operators.mkdir(parents=True)
    put(tmp_path / "usr/bin/nvidia-imex-ctl")
    put(tmp_path / "usr/lib64/libnvidia-ml.so.1")
    leftover = put(tmp_path / "opt/bin/nvidia-imex")
    assert tools.find(tools.IMEX, tmp_path) == leftover

    installed = put(operators / "usr/bin/nvidia-imex")
    nvml = put(operators / "usr/lib/libnvidia-ml.so.1")
    command = command_in(tmp_path, tools.IMEX)

    assert command.arguments == [installed]
    assert linked(command) == {"libnvidia-ml.so.1": nvml}
    with pytest.raises(ImexdError, match=f"under {operators}"):
        tools.find(tools.CTL, tmp_path)


def test_absolute_links_stay_inside_a_mounted_root(tmp_path):
    put(tmp_path / "usr/bin/nvidia-smi", "/etc/alternatives/smi")
    put(tmp_path / "etc/alternatives/smi", "../../../../usr/lib/current/nvidia-smi")
    put(tmp_path / "usr/lib/current", "/usr/lib/580")
    put(tmp_path / "usr/lib64/libnvidia-ml.so.1", "/usr/lib/current/libnvidia-ml.so.580")
    smi = put(tmp_path / "usr/lib/580/nvidia-smi")
    nvml = put(tmp_path / "usr/lib/580/libnvidia-ml.so.580")
    command = command_in(tmp_path, tools.SMI)

    assert command.arguments == [smi]
    assert linked(command) == {"libnvidia-ml.so.1": nvml, "libnvidia-ml.so.580": nvml}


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
