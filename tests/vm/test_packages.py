"""docs/deploy-bare-metal.md with the .deb, in order: from NVIDIA's service to imexd, and back.

The first guest starts with only NVIDIA's service. Its peer runs release 0.2.0 from a venv.
"""

import subprocess

import pytest

from tests.support.released import COMMITS
from tests.support.tools import ROOT
from tests.vm.bare_metal import NODES_FILE, lines, linked, prepare
from tests.vm.guest import eventually, on_each
from tests.vm.images import CURRENT, NEXT

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]

_NO_IMEXD = """for unit in imexd imexd-observe; do systemctl disable --now $unit || true; done
rm -f /usr/local/bin/imexd /etc/systemd/system/imexd*.service /etc/needrestart/conf.d/imexd.conf
systemctl unmask nvidia-imex"""
_RELEASED_INSTALL = """cp -al /opt/venv /opt/imexd
cd /root/released
/opt/imexd/bin/pip install --no-deps .
ln -s /opt/imexd/bin/imexd /usr/local/bin/imexd
cp manifests/systemd/imexd.service /etc/systemd/system/
systemctl mask nvidia-imex
systemctl enable --now imexd"""
# On a real host, the driver's own tools make this device node.
_STOCK_SERVICE = """mkdir -p /dev/nvidia-caps
major=$(awk '$2 == "nvidia-caps" {print $1}' /proc/devices)
mknod -m 400 /dev/nvidia-caps/nvidia-cap4323 c $major 4323
systemctl enable --now nvidia-imex"""
_NVIDIAS_FILES = "stat -c '%n %a %i %Y' /etc/nvidia-imex/*; cat /etc/nvidia-imex/*"


def deb(version):
    return f"/root/debs/imexd_{version}_amd64.deb"


@pytest.fixture(scope="module")
def rack(guests, debs):
    first, second = guests

    def set_up(guest):
        prepare(guest)
        # The simulator takes the system's Python, since /opt/imexd is about to change.
        guest.run("sed -i 's|python=/opt/imexd/[^ ]*|python=/usr/bin/python3|' /usr/bin/nvidia-*")
        guest.run(f"{_NO_IMEXD}; mv /opt/imexd /opt/venv")
        guest.write(NODES_FILE, "".join(f"{each.address}\n" for each in guests))
        for version in (CURRENT, NEXT) if guest is first else (NEXT,):
            data = next(debs.glob(f"imexd_{version}_*")).read_bytes()
            guest.run(f"install -D /dev/stdin {deb(version)}", data=data)
        if guest is first:
            guest.run(f"{_STOCK_SERVICE}; printf visible >/knobs/job")
        else:
            released = subprocess.check_output(["git", "-C", ROOT, "archive", COMMITS["0.2"]])
            guest.run("mkdir /root/released; tar -xm -C /root/released", data=released)
            guest.run(_RELEASED_INSTALL)

    def tear_down(guest):
        guest.run(f"{_NO_IMEXD}; systemctl disable --now nvidia-imex; dpkg --purge imexd")
        guest.run("rm -rf /opt/imexd /root/{debs,released} /etc/nvidia-imex /etc/default/imexd")
        guest.run("mv /opt/venv /opt/imexd")
        guest.remove_driver()

    try:
        on_each(guests, set_up)
        linked(second, "0.2.0")
        first.nvidias_files = first.run(_NVIDIAS_FILES)
        yield guests
    finally:
        on_each(guests, tear_down)


@pytest.fixture
def undisturbed(rack):
    """Each IMEX keeps its PID and its connections."""
    before = on_each(rack, lambda guest: guest.imex_state())
    yield
    assert on_each(rack, lambda guest: guest.imex_state()) == before


def test_installing_disturbs_neither_nvidias_service_nor_a_released_imexd(rack, undisturbed):
    first, second = rack
    scripts = {
        first: lines("Install", PACKAGE=deb(CURRENT)).replace("doctor", "doctor || true"),
        second: lines("Move to the package", PACKAGE=deb(NEXT)),
    }
    said, _ = on_each(rack, lambda guest: guest.run(scripts[guest], timeout=1500))

    assert all(words in said for words in ("the GPUs are in use", "imexd observe")), said
    assert not first.succeeds("systemctl is-active imexd imexd-observe")
    assert "IMEXD_RESTART=when-idle" in first.run("cat /etc/default/imexd")
    linked(second, NEXT)
    unit = second.run("systemctl is-enabled imexd; systemctl show imexd -p FragmentPath")
    assert unit.endswith("lib/systemd/system/imexd.service")


def test_the_observer_sees_the_stock_daemon_from_its_sandbox(rack, undisturbed):
    first, second = rack
    first.run(lines("Observe").replace("imexd status", ""))

    assert linked(first)["observing"]
    first.run("imexd wait")
    holder = first.run("systemctl show imexd-observe -p MainPID --value")
    assert not first.succeeds(f"nsenter -m -t {holder} touch /etc/nvidia-imex/config.cfg")
    first.run("systemctl reload imexd-observe")
    eventually(lambda: linked(first)["supervisor"]["restarts"] == 1)

    second.run("systemctl start imexd-observe")  # beside imexd.service, by mistake
    assert not second.succeeds("systemctl is-active imexd-observe")
    second.run("imexd probe")


def test_the_takeover_waits_for_the_job(rack):
    first = rack[0]
    stock = first.imex_pids()
    first.write("/root/take-over", lines("Take over"))
    first.run("systemd-run --unit=take-over bash -e /root/take-over")
    eventually(lambda: first.succeeds("pgrep -fx 'sleep 10'"))
    assert first.imex_pids() == stock

    first.run("rm /knobs/job")

    eventually(lambda: not first.succeeds("systemctl is-active take-over"))
    assert not linked(first)["observing"]
    assert first.imex_pids() != stock
    first.run("imexd doctor")


def test_an_upgrade_a_rollback_and_a_removal_all_spare_a_job(rack, undisturbed):
    first = rack[0]
    first.run("printf visible >/knobs/job")
    for version in (NEXT, CURRENT):
        first.run(lines("Upgrade and roll back", PACKAGE=deb(version)), timeout=1500)
        linked(first, version)

    refused = first.attempt("dpkg --remove imexd")
    assert (refused.returncode, "job" in refused.stdout + refused.stderr) == (1, True)
    linked(first)


def test_going_back_leaves_nvidias_service_with_its_files_as_they_were(rack):
    first, second = rack
    first.run(lines("Go back to NVIDIA's service"))
    first.run("dpkg --purge imexd; test ! -e /opt/imexd", timeout=1500)

    first.run("systemctl is-active nvidia-imex; systemctl is-enabled nvidia-imex")
    linked(second, NEXT)
    assert first.run(_NVIDIAS_FILES) == first.nvidias_files
