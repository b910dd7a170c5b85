"""Build the stand-in libcuda, and run `imexd verify` over it on simulated nodes."""

import contextlib
import importlib.metadata
import json
import shutil
import socket
import subprocess
from pathlib import Path

from imexd.sim.knobs import DEFAULTS
from imexd.sim.node import IMEXD
from tests.support.tools import UnavailableError
from tests.support.waiting import until


def build(folder):
    """Compile FOLDER/libcuda.so.1 against NVIDIA's cuda.h. Put FOLDER on LD_LIBRARY_PATH."""
    if not shutil.which("cc"):
        raise UnavailableError("the stand-in libcuda needs a C compiler")
    runtime = importlib.metadata.distribution("nvidia-cuda-runtime-cu12")
    headers = runtime.locate_file("nvidia/cuda_runtime/include")
    options = "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"
    inputs = f"-I{headers}", f'-DDEFAULT_CLIQUE="{DEFAULTS["clique"]}"'
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", *options, *inputs, "-o", folder / "libcuda.so.1", source], check=True)
    return folder


class Ranks(contextlib.ExitStack):
    """Nodes that share a nodes file, each with a plain simulated IMEX and no imexd."""

    def __init__(self, nodes, library):
        super().__init__()
        self.nodes, self.library, self.command = nodes, library, IMEXD
        with socket.create_server((nodes[0].address, 0)) as unused:
            self.leader = unused.getsockname()

    def start_imex(self, *nodes):
        for node in nodes:
            node.config.write_text(
                f"DAEMONIZE=0\nLOG_FILE_NAME=\nIMEX_NODE_CONFIG_FILE={node.nodes_file}\n"
            )
            node.start([str(node.machine.bin / "nvidia-imex"), "-c", str(node.config)])
        until(lambda: all(node.machine.journal("ready") for node in nodes))

    def wait_for_links(self):
        others = len(self.nodes) - 1
        until(lambda: all(len(node.machine.journal("connected")) >= others for node in self.nodes))

    def start(self, rank, *arguments, node=None, **variables):
        environment = (node or self.nodes[rank]).environment | {
            "LD_LIBRARY_PATH": str(self.library),
            "RANK": str(rank),
            "WORLD_SIZE": str(len(self.nodes)),
            "MASTER_ADDR": self.leader[0],
            "MASTER_PORT": str(self.leader[1]),
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = *self.command, "verify", *arguments
        process = self.enter_context(
            subprocess.Popen(command, env=environment | variables, **pipes)
        )
        self.callback(process.kill)
        return process

    def start_all(self, *arguments, faults=()):
        """`faults` maps a rank to its STAND_IN_FAULT."""
        return [
            self.start(rank, "--json", *arguments, STAND_IN_FAULT=dict(faults).get(rank, ""))
            for rank in range(len(self.nodes))
        ]


def agreed(processes):
    """The one result that all ranks print."""
    outputs = [process.communicate(timeout=90) for process in processes]
    assert not any("Traceback" in errors for _, errors in outputs), outputs
    assert len({printed for printed, _ in outputs}) == 1, outputs
    result = json.loads(outputs[0][0])
    assert {process.returncode for process in processes} == {0 if result["passed"] else 1}
    return result
