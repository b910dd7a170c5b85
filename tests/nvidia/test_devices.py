import os
import stat
import subprocess

import pytest

from imexd.common import settings
from imexd.nvidia import devices
from imexd.nvidia.imex import failures
from imexd.sim.machine import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "run/nvidia/driver", devices="missing", start_delay=0, faults="crash")


def ensure(machine, channels=""):
    host = str(machine.root.parents[2])
    return devices.ensure(settings.load({"IMEXD_DRIVER_ROOT": host, "IMEXD_CHANNELS": channels}))


def nodes(machine):
    files = [path for path in (machine.kernel / "dev").rglob("*") if path.is_file()]
    return {path.name: (path.read_text(), stat.S_IMODE(path.stat().st_mode)) for path in files}


def why_imex_ends(machine, device_problems=()):
    (machine.root / "nodes").write_text("127.1.1.1\n")
    (machine.root / "cfg").write_text(f"DAEMONIZE=0\nIMEX_NODE_CONFIG_FILE={machine.root}/nodes\n")
    command = [machine.bin / "nvidia-imex", "-c", machine.root / "cfg"]
    done = subprocess.run(command, env={}, capture_output=True, text=True)
    errors = done.stderr.splitlines()[-1:]
    return failures.explain(
        done.returncode, errors, served=False, imex="", driver="", device_problems=device_problems
    )


def test_imex_gets_past_its_device_only_once_that_is_created(machine):
    problem = why_imex_ends(machine)
    assert (problem.code, "fabric-imex-mgmt" in problem.cause) == ("imex-no-device", True)

    assert ensure(machine) == []
    assert nodes(machine) == {"nvidia-cap4323": ("511:4323", 0o400)}
    assert "simulated crash" in why_imex_ends(machine).cause


def test_channels_are_open_to_jobs_whatever_the_umask(machine):
    umask = os.umask(0o077)
    try:
        assert ensure(machine, "0,7") == []
    finally:
        os.umask(umask)
    assert nodes(machine)["channel7"] == ("234:7", 0o666)
    assert stat.S_IMODE((machine.kernel / "dev" / devices.CHANNELS).stat().st_mode) == 0o755


def test_after_a_driver_reload_stale_nodes_get_the_new_major_and_keep_their_mode(machine):
    ensure(machine, "0")
    (machine.kernel / "dev" / devices.CHANNELS / "channel0").chmod(0o660)
    untouched = machine.management_device.stat()
    listing = machine.kernel / "proc/devices"
    listing.write_text(listing.read_text().replace("234", "240") + "9 nvidia-caps\n")

    assert ensure(machine, "0") == []
    assert nodes(machine)["channel0"] == ("240:0", 0o660)
    assert machine.management_device.stat().st_ctime_ns == untouched.st_ctime_ns


def test_gpu_nodes_that_only_the_operators_root_has_are_copied(machine):
    (machine.root / "dev").mkdir()
    for name, number in {"nvidiactl": "195:255", "nvidia3": "195:3", "nvidia-uvm": "9:0"}.items():
        (machine.root / "dev" / name).write_text(number)
        (machine.root / "dev" / name).chmod(0o660)

    assert ensure(machine) == []
    assert set(nodes(machine)) == {"nvidiactl", "nvidia3", "nvidia-cap4323"}
    assert nodes(machine)["nvidia3"] == ("195:3", 0o660)


def test_what_cannot_be_created_is_named_also_by_the_failed_start(machine):
    machine.management_device.mkdir(parents=True)
    (machine.kernel / "dev" / devices.CHANNELS).touch()
    device, channel = ensure(machine, "0,1")

    assert (device.code, channel.code) == ("imex-no-device", "channel-missing")
    assert "channel1: Not a directory" in channel.cause
    assert "nvidia-cap4323: Is a directory" in why_imex_ends(machine, [channel, device]).cause
    assert list(nodes(machine)) == [devices.CHANNELS], "no draft is left"


def test_without_a_loaded_driver_only_wanted_channels_are_missed(machine):
    (machine.kernel / "proc/devices").write_text("Character devices:\n  1 mem\n")

    assert ensure(machine) == []
    assert [problem.code for problem in ensure(machine, "0")] == ["channel-missing"]


def test_only_a_real_imex_leads_to_the_machines_dev(machine, monkeypatch):
    monkeypatch.setenv("PATH", str(machine.bin))
    assert devices.kernel_of(settings.load({})).top == machine.kernel
    monkeypatch.setenv("PATH", "/nonexistent")
    assert devices.kernel_of(settings.load({})) is None


def test_a_real_character_device_is_made(machine):
    kernel = devices.Kernel(machine.kernel, None)
    device = kernel.management()
    try:
        kernel.create(device)
    except PermissionError:
        pytest.skip("mknod needs CAP_MKNOD")

    about = machine.management_device.stat()
    assert (about.st_mode, about.st_rdev) == (stat.S_IFCHR | 0o400, os.makedev(511, 4323))
    assert kernel.has(device)
    assert not kernel.has(device._replace(number=os.makedev(510, 4323)))
