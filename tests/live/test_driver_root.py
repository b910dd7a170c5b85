"""A real supervisor on driver 620, in a root that the GPU Operator replaces."""

import subprocess

from imexd.nvidia.tools import CTL, OPERATOR_ROOT
from imexd.sim.machine import Machine
from tests.support.waiting import until

DRIVER_620 = {"version": "620.12.01", "package_number": "version log matrix", "library": "linked"}


def test_imex_its_socket_and_the_channel_outlast_a_new_driver_root(node, tmp_path_factory):
    host = tmp_path_factory.mktemp("h")
    root = Machine(host / OPERATOR_ROOT, **DRIVER_620).root
    (libraries,) = root.glob("usr/lib/*-linux-gnu")
    (plugin := host / "plugin").mkdir()
    (plugin / "libnvidia-imex.so.1").symlink_to(libraries / "libnvidia-imex.so.1")

    def claim_would_pass():
        call = root / "usr/bin" / CTL, "-q", f"--u={root}/etc/s"
        done = subprocess.run(call, env={"LD_LIBRARY_PATH": plugin}, capture_output=True)
        channel = root / "dev/nvidia-caps-imex-channels/channel0"
        return done.stdout == b"READY\n" and channel.exists() and node.ready

    node.start(
        IMEXD_DRIVER_ROOT=str(host),
        IMEXD_CHANNELS="0",
        IMEXD_SET_IMEX_CMD_UNIX_DOMAIN_PATH=f"{host}/etc/s",
    )
    until(claim_would_pass)
    pid = node.status["daemon"]["pid"]

    root.rename(host / "old")
    Machine(root, **DRIVER_620)

    until(claim_would_pass)
    assert node.status["daemon"]["pid"] == pid
