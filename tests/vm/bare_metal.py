"""imexd on the guests themselves, under their systemd."""

import contextlib

from tests.support.manual import blocks
from tests.vm.guest import eventually, is_linked, on_each
from tests.vm.images import CURRENT

NODES_FILE = "/etc/nvidia-imex/nodes_config.cfg"
STOCK_CONFIG = f"""DAEMONIZE=1
LOG_FILE_NAME=/var/log/nvidia-imex.log
IMEX_NODE_CONFIG_FILE={NODES_FILE}
SERVER_PORT=50000
IMEX_CMD_ENABLED=1
IMEX_CMD_PORT=50005
"""


def lines(heading, **placeholders):
    return blocks("deploy-bare-metal.md", heading, **placeholders)[0]


def linked(guest, version=CURRENT):
    return eventually(
        lambda: is_linked(now := guest.status()) and now["supervisor"]["version"] == version and now
    )


def prepare(guest):
    guest.install_driver()
    guest.write("/etc/nvidia-imex/config.cfg", STOCK_CONFIG)


@contextlib.contextmanager
def installed(guests):
    def install(guest):
        prepare(guest)
        if guest.succeeds("test -L /usr/local/bin/imexd"):  # once is slow enough
            guest.run("echo IMEXD_RESTART=when-idle >>/etc/default/imexd")
        else:
            guest.run(f"cd /root/current\n{lines('Without a package')}")
        guest.run(lines("Take over"))

    def remove(guest):
        guest.run("systemctl unmask nvidia-imex; systemctl disable --now imexd nvidia-imex")
        guest.run("rm -rf /etc/nvidia-imex /etc/default/imexd /etc/systemd/system/nvidia-imex.*")
        guest.remove_driver()

    try:
        on_each(guests, install)
        yield
    finally:
        on_each(guests, remove)
