"""SIGKILL of one node's supervisor, again and again, under a living IMEX."""

import os
import random
import signal
import time

from benchmarks.meters import supervisor_pid, wait
from imexd.holder import probe
from imexd.sim.node import wait_for


def kill_supervisors(run, kills):
    """One kill hits a ready supervisor. The next hits its successor as it starts, and is timed."""
    node, chance, times = run.nodes[0], random.Random(1), []
    starts, pid = sum(each.starts for each in run.nodes), None
    hosts = [each.hosts_file.stat().st_mtime_ns for each in run.nodes[1:]]

    def successor():
        return wait(lambda: (found := supervisor_pid(node)) != pid and found, poll=0.005)

    def is_ready(since):
        seen = probe.peek(str(node.state_dir))
        return int(seen["restarts"]) > since and probe.judge("readiness", seen)[0]

    for number in range(kills):
        pid = successor()
        time.sleep(chance.uniform(0, 0.4 if number % 2 else 0.1))
        restarts, began = int(probe.peek(str(node.state_dir))["restarts"]), time.monotonic()
        os.kill(pid, signal.SIGKILL)
        if number % 2 or number == kills - 1:
            assert wait_for(lambda r=restarts: is_ready(r), 60, poll=0.02), node.status
            times.append(time.monotonic() - began)
    rewritten = [each.hosts_file.stat().st_mtime_ns for each in run.nodes[1:]]
    return {
        "ready": max(times),
        "starts": sum(each.starts for each in run.nodes) - starts,
        "peers": sum(a != b for a, b in zip(hosts, rewritten, strict=True)),
    }
