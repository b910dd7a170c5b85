"""The idle cost of `imexd observe`, on one node of a rack whose daemons something else started."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import meters
from benchmarks.contenders import use_stand_in
from tests.support.nodes import Fleet


def idle(folder, image, size, seconds):
    with contextlib.closing(Fleet(folder)) as fleet, contextlib.ExitStack() as daemons:
        nodes = fleet.with_given_file(size)
        for node in nodes:
            use_stand_in(node, image)
            node.config.write_text(
                f"\nIMEX_CMD_BIND_INTERFACE_IP={node.address}\nLOG_FILE_NAME={node.folder}/imex.log\n"
            )
            command = [node.machine.bin / "nvidia-imex", "-c", node.config]
            daemon = daemons.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            daemons.callback(daemon.kill)
        node = nodes[0]
        node.start((os.fspath(Path(sys.executable).with_name("imexd")), "observe"))
        meters.wait(lambda: list(node.links.values()) == ["connected"] * (size - 1))
        holder, observer = node.process.pid, meters.supervisor_pid(node)

        def used():
            own = meters.cpu_seconds(holder) + meters.cpu_seconds(observer)
            return own + meters.children_cpu_seconds(observer)

        time.sleep(16)  # past the one full garbage collection after the imports
        before = used()
        time.sleep(seconds)
        return (used() - before) / seconds * 1000
