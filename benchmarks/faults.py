"""The soak's faults. Each says how many restarts of IMEX it justifies, and how it is undone."""

import contextlib
import os
import signal
from collections import Counter

from benchmarks.meters import daemon_pid
from imexd.peers.model import CLIQUE_LABEL
from tests.support.cluster import RefusedError
from tests.support.nodes import tuned
from tests.support.rack import CLIQUE

# Short watches, so that a silent connection is found within a round.
RUN = tuned(kube__mirror__WATCH_SECONDS=(15, 20))


class Faults:
    # Name -> weight.
    ON_DAEMON = (("kill_imex", 6), ("hang_imex", 2), ("wipe_hosts_and_kill_imex", 1))
    ON_SUPERVISOR = (("kill_supervisor", 3), ("replace_pod", 5), ("replace_pod_at_same_address", 2))
    HARMLESS = (
        ("freeze_supervisor", 2),
        ("break_smi", 4),
        ("break_ctl", 3),
        ("wait_state", 2),
        ("wipe_hosts", 1),
        ("partition", 2),
        ("delete_lease", 3),
        ("spoil_claim", 2),
        ("garbage_peer", 1),
        ("fail_api", 2),
        ("silence_api", 0.5),
        ("restart_api", 0.2),
    )

    def __init__(self, rack, proxy, chance):
        self.rack, self.proxy, self.chance = rack, proxy, chance
        self.justified = Counter()
        self.unsupervised = set()  # nodes whose supervisor we have killed or frozen
        self.undo = contextlib.ExitStack()

    def _signal_daemon(self, node, number):
        os.kill(daemon_pid(node), number)
        self.justified[node] += 1

    def kill_imex(self, node):
        self._signal_daemon(node, signal.SIGKILL)

    def hang_imex(self, node):
        self._signal_daemon(node, signal.SIGSTOP)

    def wipe_hosts(self, node):
        with node.hosts_file.open("r+") as file:
            file.truncate(len(file.readline()))

    def wipe_hosts_and_kill_imex(self, node):
        self.wipe_hosts(node)
        self.kill_imex(node)

    def kill_supervisor(self, node):
        self.unsupervised.add(node)
        node.stop(signal.SIGKILL)
        self.wipe_hosts(node)
        node.start(RUN)
        self.justified[node] += 1

    def replace_pod(self, node, address=None):
        self.unsupervised.add(node)
        self.rack.replace(node, RUN, address=address)
        self.justified[node] += 1

    def replace_pod_at_same_address(self, node):
        self.replace_pod(node, node.address)

    def freeze_supervisor(self, node):
        self.unsupervised.add(node)
        node.send(signal.SIGSTOP)
        self.undo.callback(node.send, signal.SIGCONT)

    def _turn(self, node, **knobs):
        node.machine.set(**knobs)
        self.undo.callback(node.machine.set, **dict.fromkeys(knobs, ""))

    def break_smi(self, node):
        self._turn(
            node, smi=self.chance.choice(["hang", "exit-9", "in-progress", "absent", "lost"])
        )

    def break_ctl(self, node):
        if self.chance.random() < 0.5:
            self._turn(node, ctl=self.chance.choice(["hang", "hang-matrix"]))
        else:
            (node.machine.bin / "nvidia-imex-ctl").unlink()
            self.undo.callback(node.machine.install)

    def wait_state(self, node):
        self._turn(node, state=self.chance.choice(["WAITING_FOR_PEERS", "WAITING_FOR_RECOVERY"]))

    def partition(self, node):
        self._turn(node, blocked=self.chance.choice(self.rack.fleet.nodes).address)

    def delete_lease(self, node):
        for lease in self.rack.items("leases"):
            if lease["spec"]["holderIdentity"] == node.name:
                with contextlib.suppress(RefusedError):
                    self.rack.call("DELETE", "leases", lease["metadata"]["name"])

    def spoil_claim(self, node):
        self.rack.annotate(node, slot=self.chance.choice([None, "garbage"]))

    def garbage_peer(self, _):
        pod = self.rack.create_pod(
            "garbage", "127.6.6.6", {CLIQUE_LABEL: CLIQUE}, {"imexd/slot": "{"}
        )
        self.undo.callback(
            self.rack.call, "DELETE", "pods", pod["metadata"]["name"], {"gracePeriodSeconds": 0}
        )

    def fail_api(self, _):
        self.proxy.fail(self.chance.choice(["down", 429, 500]))
        self.undo.callback(self.proxy.fail, None)

    def silence_api(self, _):
        self.proxy.silence()

    def restart_api(self, _):
        self.rack.cluster.stop("kube-apiserver")
        self.rack.cluster.start_apiserver()
