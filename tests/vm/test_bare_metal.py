"""The unit under a real systemd, installed from a checkout as docs/deploy-bare-metal.md says."""

import re

import pytest

from tests.vm.bare_metal import NODES_FILE, lines, linked
from tests.vm.guest import eventually, on_each
from tests.vm.images import CURRENT, NEXT

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def pair(bare_metal):
    for guest in bare_metal:
        guest.write(NODES_FILE, "".join(f"{each.address}\n" for each in bare_metal))
    on_each(bare_metal, linked)
    return bare_metal


def test_the_documented_install_forms_a_linked_domain(pair):
    for guest in pair:
        guest.run("imexd doctor; imexd probe; test -c /dev/nvidia-caps/nvidia-cap4323")
        assert "READY" in guest.run("systemctl show imexd -p StatusText")
        assert guest.run("nvidia-imex-ctl -c /etc/nvidia-imex/config.cfg -q") == "READY"


def test_pip_and_a_reload_upgrade_and_roll_back_under_the_same_imex(pair):
    guest = pair[0]
    before = [each.imex_state() for each in pair]
    (install,) = re.findall(r"(?m)^.*pip install.* \.$", lines("Without a package"))

    for checkout, version in {"next": NEXT, "current": CURRENT}.items():
        guest.run(f"cd /root/{checkout}; {install}; systemctl reload imexd")
        linked(guest, version)
        assert [each.imex_state() for each in pair] == before


def test_an_edit_of_the_units_settings_is_a_warning_until_it_is_undone(pair):
    guest = pair[0]
    before, usual = guest.imex_state(), guest.status()["warnings"]
    assert [each["code"] for each in usual] == ["channel-missing"]

    guest.run("echo IMEXD_STOP_TIMEOUT=9 >>/etc/default/imexd")
    eventually(lambda: "another IMEXD_STOP_TIMEOUT than" in str(guest.status()["warnings"]))
    guest.run("sed -i /IMEXD_STOP_TIMEOUT/d /etc/default/imexd")
    eventually(lambda: guest.status()["warnings"] == usual)
    assert guest.imex_state() == before


def test_an_out_of_memory_kill_of_the_supervisor_does_not_stop_the_unit(pair):
    guest = pair[0]
    before, supervisor = guest.imex_state(), linked(guest)["supervisor"]["pid"]

    guest.run(f"echo 1000 >/proc/{supervisor}/oom_score_adj; echo f >/proc/sysrq-trigger")

    eventually(lambda: "killed by the OOM killer" in guest.run("journalctl -u imexd"))
    eventually(lambda: linked(guest)["supervisor"]["pid"] != supervisor)
    assert guest.imex_state() == before


def test_a_killed_holder_leaves_no_ready_file_and_no_imex(pair):
    guest = pair[1]
    (old,) = guest.imex_pids()
    guest.write("/run/systemd/system/imexd.service.d/slow.conf", "[Service]\nRestartSec=1h\n")
    guest.run("systemctl daemon-reload; test -f /run/imexd/ready")

    guest.run("kill -KILL $(systemctl show imexd -p MainPID --value)")

    eventually(lambda: guest.run("systemctl show imexd -p SubState --value") == "auto-restart")
    assert not guest.succeeds("test -f /run/imexd/ready")
    assert not guest.imex_pids()
    guest.run("rm -r /run/systemd/system/imexd.service.d; systemctl daemon-reload")
    guest.run("systemctl restart imexd")
    linked(guest)
    assert guest.imex_pids() != [old]


def test_with_the_drop_in_for_a_mask_a_vendors_hook_cannot_start_nvidias_service(pair):
    guest = pair[0]
    before = guest.imex_pids()
    guest.run(f"systemctl unmask nvidia-imex\n{lines('Without a mask')}")
    for verb in ("start", "restart"):
        assert not guest.succeeds(f"systemctl {verb} nvidia-imex")
    assert "refuses to be started" in guest.run("imexd doctor")
    assert guest.imex_pids() == before
    limits, variables = (guest.run(f"cat /proc/{before[0]}/{x}") for x in ("limits", "environ"))
    assert re.search("core file size +unlimited", limits)
    assert "KRB5_CLIENT_KTNAME=/etc/krb5.keytab" in variables
