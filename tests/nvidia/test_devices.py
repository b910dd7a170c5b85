import os
import shutil
import stat
import subprocess

import pytest

from imexd.cli.checks import devices as checks
from imexd.common import settings
from imexd.nvidia import devices, mknod
from imexd.nvidia.imex import failures
from imexd.sim.machine import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "run/nvidia/driver", devices="missing", start_delay=0, faults="crash")


def settings_of(machine, channels="", peers="pods"):
    host = str(machine.root.parents[2])
    variables = {"DRIVER_ROOT": host, "CHANNELS": channels, "PEERS": peers}
    return settings.load({f"IMEXD_{name}": value for name, value in variables.items()})


def ensure(*arguments):
    return mknod.ensure(settings_of(*arguments))


def doctor(*arguments, running=False):
    return checks.examine(settings_of(*arguments), running=running)[1]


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
    kernel.simulated = False
    device = kernel.management()
    try:
        mknod.create(kernel, device)
    except PermissionError:
        pytest.skip("mknod needs CAP_MKNOD")

    about = machine.management_device.stat()
    assert (about.st_mode, about.st_rdev) == (stat.S_IFCHR | 0o400, os.makedev(511, 4323))
    assert not kernel.fault(device)
    assert "511:4323, and should have 510:4323" in kernel.fault(
        device._replace(number=os.makedev(510, 4323))
    )


def test_the_operators_root_gets_the_channel_too_and_again_when_it_is_replaced(machine):
    channel = machine.root / "dev" / devices.CHANNELS / "channel0"
    for _ in range(2):
        assert ensure(machine, "0") == []
        assert (channel.read_text(), channel.stat().st_mode & 0o777) == ("234:0", 0o666)
        shutil.rmtree(machine.root)
        Machine(machine.root)
    assert [problem.blocks for problem in devices.channel_problems(settings_of(machine, "0"))] == [
        1
    ]


@pytest.mark.parametrize(
    ("numbers", "mode", "words"),
    [
        ("234:0", 0o600, "has mode 0600, and needs 0666"),
        ("234:0", 0o644, "has mode 0644, and needs 0666"),
        ("511:4323", 0o400, "has the numbers 511:4323, and should have 234:0"),
    ],
)
def test_a_wrong_channel_is_reported_and_with_the_setting_put_right(machine, numbers, mode, words):
    ensure(machine, "0")
    (machine.channels / "channel0").write_text(numbers)
    (machine.channels / "channel0").chmod(mode)

    (warning,) = ensure(machine)
    (blocker,) = devices.channel_problems(settings_of(machine, "0"))
    assert (warning.code, warning.blocks, blocker.blocks) == ("channel-unusable", False, True)
    assert words in warning.cause
    assert doctor(machine, "0").result == "warn"
    assert doctor(machine, "0", running=True).result == "fail"
    assert nodes(machine)["channel0"] == (numbers, mode)

    assert ensure(machine, "0") == []
    assert (nodes(machine)["channel0"], doctor(machine, "0").result) == (("234:0", 0o666), "pass")


def test_no_channel_on_bare_metal_is_a_warning_unless_slurm_makes_them(machine):
    assert [(each.code, each.blocks) for each in ensure(machine, "", "file")] == [
        ("channel-missing", False)
    ]
    (config := machine.kernel / "etc/slurm/slurm.conf").parent.mkdir(parents=True)
    config.write_text("#SwitchType=switch/nvidia_imex\n")
    assert ensure(machine, "", "file")
    config.write_text("ClusterName=a\nswitchtype = switch/nvidia_imex\n")
    assert (ensure(machine, "", "file"), doctor(machine, "", "file").result) == ([], "pass")
