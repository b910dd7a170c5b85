"""Simulated nodes with addresses of their own, and their clean-up."""

import itertools
import random
import signal
import sys

from imexd.sim.node import SimulatedNode
from tests.support.waiting import until


def tuned(**constants):
    """`imexd run` with shorter built-in times, such as kube__mirror__WATCH_SECONDS=(2, 3)."""
    lines = []
    for name, value in constants.items():
        module, _, constant = f"imexd.{name.replace('__', '.')}".rpartition(".")
        lines += [f"import {module} as m", f"assert m.{constant}", f"m.{constant} = {value!r}"]
    program = "\n".join([*lines, "from imexd.entry import imexd", "imexd()"])
    return sys.executable, "-P", "-c", program, "run"


class Fleet:
    def __init__(self, folder):
        self.folder, self.nodes = folder, []
        # Tests that run side by side use the same ports, so each takes its own part of 127/8.
        chance = random.SystemRandom()
        self._subnet = f"127.{chance.randrange(1, 250)}", chance.randrange(200)
        self._numbers = itertools.count()

    def new_address(self):
        high, low = divmod(next(self._numbers), 200)
        return f"{self._subnet[0]}.{self._subnet[1] + high}.{low + 10}"

    def machine(self, name=None, address=None, kind=SimulatedNode, **knobs):
        name = name or f"node-{len(self.nodes):02d}"
        folder = self.folder / f"{len(self.nodes):02d}-{name}"
        node = kind(folder, name, address or self.new_address(), **{"start_delay": 0.1, **knobs})
        self.nodes.append(node)
        return node

    def with_given_file(self, count=1, **knobs):
        """Nodes that share a nodes file, not yet started."""
        nodes = [self.machine(**knobs) for _ in range(count)]
        for node in nodes:
            node.nodes_file.write_text("".join(f"{each.address}\n" for each in nodes))
        return nodes

    def close(self):
        for node in self.nodes:
            node.send(signal.SIGKILL)
        for node in self.nodes:
            node.stop()


def is_linked(nodes):
    for node in nodes:
        peers = node.status.get("peers", [])
        linked = {peer["address"] for peer in peers if peer["link"] == "connected"}
        if not node.ready or not linked >= {each.address for each in nodes if each is not node}:
            return False
    return True


def start_ready(node, *command, **variables):
    node.start(*command, **variables)
    until(lambda: node.ready)
    return node
