"""The soak's faults. Each says how many restarts of IMEX it justifies, and how it is undone."""

import contextlib
import itertools
import json
import os
import signal
import threading
import time
from collections import Counter

from benchmarks import meters
from imexd.peers.model import CLIQUE_LABEL
from imexd.sim.node import wait_for
from tests.support.cluster import RefusedError
from tests.support.rack import CLIQUE

HANG_TIMEOUT, FABRIC_INTERVAL = 10, 6
GARBAGE_ADDRESS = "127.255.6.6"


def _send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _supervisor(node):
    """A child's command line cannot be read at every moment."""
    return meters.wait(lambda: meters.supervisor_pid(node))


class Faults:
    # Name -> weight, by the largest thing that the fault ends.
    ON_POD = (("replace_pod", 5), ("replace_pod_at_same_address", 2), ("kill_holder", 2))
    ON_SUPERVISOR = (
        ("kill_supervisor", 6),
        ("kill_supervisor_as_it_starts", 2),
        ("reload_supervisor", 3),
        ("freeze_supervisor_for_good", 2),
        ("freeze_supervisor", 2),
    )
    ON_DAEMON = (
        ("kill_imex", 5),
        ("stop_imex", 2),
        ("deadlock_imex", 2),
        ("deadlock_imex_on_full_folder", 1),
        ("wipe_hosts_and_kill_imex", 1),
    )
    ON_BOTH = (("kill_imex_and_supervisor", 3), ("deadlock_imex_and_kill_supervisor", 1))
    HARMLESS = (
        ("freeze_pod", 2),
        ("break_smi", 3),
        ("blip_clique", 2),
        ("break_ctl", 2),
        ("slow_ctl", 2),
        ("ctl_error_12", 2),
        ("wait_state", 2),
        ("wipe_hosts", 1),
        ("wipe_folder", 2),
        ("fill_folder", 2),
        ("partition", 2),
        ("delete_lease", 2),
        ("spoil_lease", 2),
        ("spoil_claim", 2),
        ("garbage_peer", 1),
        ("fail_api", 1.5),
        ("proxy_404", 1),
        ("silence_api", 0.2),
        ("restart_api", 0.1),
    )

    def __init__(self, rack, proxy, chance):
        self.rack, self.proxy, self.chance = rack, proxy, chance
        self.justified = Counter()
        self.unreachable = set()  # nodes whose holder we have ended, frozen or hidden
        self.ended = []  # processes that must be gone before the rack counts as whole
        self.undo = contextlib.ExitStack()
        self._numbers = itertools.count(1)

    def replace_pod(self, node, address=None):
        self.unreachable.add(node)
        self.justified[node] += 1
        self.rack.replace(node, address=address)

    def replace_pod_at_same_address(self, node):
        self.replace_pod(node, node.address)

    def kill_holder(self, node):
        self.unreachable.add(node)
        self.justified[node] += 1
        node.stop(signal.SIGKILL)
        self.wipe_hosts(node)
        node.start()

    def kill_supervisor(self, node, number=signal.SIGKILL):
        self.ended.append(pid := _supervisor(node))
        os.kill(pid, number)

    def kill_supervisor_as_it_starts(self, node):
        for _ in range(3):
            self.ended.append(pid := _supervisor(node))
            _send(pid, signal.SIGKILL)
            time.sleep(self.chance.uniform(0, 1.5))

    def reload_supervisor(self, node):
        self.ended.append(_supervisor(node))
        node.send(signal.SIGHUP)

    def freeze_supervisor_for_good(self, node):
        self.kill_supervisor(node, signal.SIGSTOP)

    def freeze_supervisor(self, node):
        os.kill(pid := _supervisor(node), signal.SIGSTOP)
        self.undo.callback(_send, pid, signal.SIGCONT)

    def freeze_pod(self, node):
        """Parents stop first and wake last, so that none sees a child stand still."""
        self.unreachable.add(node)
        pids = [node.process.pid]
        for pid in pids:
            _send(pid, signal.SIGSTOP)
            self.undo.callback(_send, pid, signal.SIGCONT)
            pids += sorted(meters.children(pid), key=meters.daemon_pid(node).__eq__)

    def kill_imex(self, node, number=signal.SIGKILL):
        self.justified[node] += 1
        os.kill(meters.daemon_pid(node), number)

    def stop_imex(self, node):
        self.kill_imex(node, signal.SIGSTOP)

    def deadlock_imex(self, node):
        def spare_the_next_one(start):
            wait_for(lambda: not meters.still_runs(start), 300, poll=0.2)
            node.machine.set(faults="")

        self.justified[node] += 1
        node.machine.set(faults="deadlock")
        last = node.machine.journal("start")[-1]
        threading.Thread(target=spare_the_next_one, args=(last,), daemon=True).start()

    def deadlock_imex_on_full_folder(self, node):
        self.fill_folder(node)
        self.deadlock_imex(node)

    def wipe_hosts_and_kill_imex(self, node):
        self.wipe_hosts(node)
        self.kill_imex(node)

    def kill_imex_and_supervisor(self, node):
        for kill in self.chance.sample([self.kill_imex, self.kill_supervisor], 2):
            kill(node)
            time.sleep(self.chance.uniform(0, 0.05))

    def deadlock_imex_and_kill_supervisor(self, node):
        self.deadlock_imex(node)
        self.kill_supervisor(node)

    def _turn(self, node, **knobs):
        node.machine.set(**knobs)
        self.undo.callback(node.machine.set, **dict.fromkeys(knobs, ""))

    def break_smi(self, node):
        modes = ["hang", "exit-9", "in-progress", "absent", "lost", "all-na"]
        self._turn(node, smi=self.chance.choice(modes))

    def blip_clique(self, node):
        """Always another clique: two blips to one would rightly pass for a move."""
        node.machine.set(clique=f"{CLIQUE.partition('.')[0]}.{next(self._numbers)}")
        time.sleep(FABRIC_INTERVAL / 2)
        node.machine.set(clique="")

    def break_ctl(self, node):
        if self.chance.random() < 0.5:
            self._turn(node, ctl=self.chance.choice(["hang", "hang-matrix"]))
        else:
            (node.machine.bin / "nvidia-imex-ctl").unlink()
            self.undo.callback(node.machine.install)

    def slow_ctl(self, node):
        self._turn(node, ctl_delay=3.5)

    def ctl_error_12(self, node):
        self._turn(node, ctl="error-12")

    def wait_state(self, node):
        self._turn(node, state=self.chance.choice(["WAITING_FOR_PEERS", "WAITING_FOR_RECOVERY"]))

    def partition(self, node):
        self._turn(node, blocked=self.chance.choice(self.rack.fleet.nodes).address)

    def wipe_hosts(self, node):
        with node.hosts_file.open("r+") as file:
            file.truncate(len(file.readline()))

    def wipe_folder(self, node):
        self.unreachable.add(node)
        for path in list(node.state_dir.iterdir()):
            path.unlink(missing_ok=True)

    def fill_folder(self, node):
        filler = node.state_dir / "filler"
        assert node.state_dir.is_mount()  # never the machine's own disk
        with contextlib.suppress(OSError):
            filler.write_bytes(
                bytes(os.statvfs(node.state_dir).f_blocks * os.sysconf("SC_PAGESIZE"))
            )
        self.undo.callback(filler.unlink)

    def _on_lease(self, node, method, body=None):
        for lease in self.rack.items("leases"):
            if lease["spec"]["holderIdentity"] == node.name:
                with contextlib.suppress(RefusedError):
                    self.rack.call(method, "leases", lease["metadata"]["name"], body)

    def delete_lease(self, node):
        self._on_lease(node, "DELETE")

    def spoil_lease(self, node):
        text = self.chance.choice([None, json.dumps({"v": 2, "at": node.address})])
        self._on_lease(node, "PATCH", {"metadata": {"annotations": {"imexd/lease": text}}})

    def spoil_claim(self, node):
        self.rack.annotate(node, slot=self.chance.choice([None, "garbage"]))

    def garbage_peer(self, _):
        pod = self.rack.create_pod(
            "garbage", GARBAGE_ADDRESS, {CLIQUE_LABEL: CLIQUE}, {"imexd/slot": "{"}
        )
        self.undo.callback(
            self.rack.call, "DELETE", "pods", pod["metadata"]["name"], {"gracePeriodSeconds": 0}
        )

    def fail_api(self, _, how=None):
        self.proxy.fail(how or self.chance.choice(["down", 429, 500]))
        self.undo.callback(self.proxy.fail, None)

    def proxy_404(self, node):
        self.fail_api(node, 404)
        self.wait_state(node)  # so that it has a report to write meanwhile

    def silence_api(self, _):
        self.proxy.silence()

    def restart_api(self, _):
        self.rack.cluster.stop("kube-apiserver")
        self.rack.cluster.start_apiserver()
