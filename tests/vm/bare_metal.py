"""imexd on the guests themselves, under their systemd."""

import contextlib

from tests.support.manual import blocks
from tests.vm.guest import on_each

NODES_FILE = "/etc/nvidia-imex/nodes_config.cfg"
STOCK_CONFIG = f"""DAEMONIZE=1
LOG_FILE_NAME=/var/log/nvidia-imex.log
IMEX_NODE_CONFIG_FILE={NODES_FILE}
SERVER_PORT=50000
IMEX_CMD_ENABLED=1
IMEX_CMD_PORT=50005
"""


def install_lines():
    return blocks("deploy-bare-metal.md", "Install")[0]


@contextlib.contextmanager
def installed(guests):
    def install(guest):
        guest.install_driver()
        guest.write("/etc/nvidia-imex/config.cfg", STOCK_CONFIG)
        guest.write("/etc/default/imexd", "IMEXD_CTL_TIMEOUT=60\nIMEXD_HANG_TIMEOUT=10m\n")
        if guest.succeeds("test -L /usr/local/bin/imexd"):  # once is slow enough
            guest.run("systemctl start imexd")
        else:
            # As when pasted into a shell, a line that fails does not stop the next.
            said = guest.run(f"cd /root/current; exec 2>&1; set +e\n{install_lines()}")
            assert guest.succeeds("systemctl is-active imexd"), said

    def remove(guest):
        guest.run("systemctl stop imexd; rm -rf /etc/nvidia-imex /etc/default/imexd")
        guest.remove_driver()

    try:
        on_each(guests, install)
        yield
    finally:
        on_each(guests, remove)
