"""A pod's containers, as a kubelet runs them: one for all, or the chart's two."""

import signal

from tests.simulation import product
from tests.simulation.node import HOSTS, Disk

RESTART_TIME = 2
FAILED_PROBES_TO_KILL = 12  # one each 5 s: the chart's minute


class Pod:
    def __init__(self, rack, node, name, uid, address):
        self.rack, self.node, self.name, self.uid, self.address = rack, node, name, uid, address
        self.disk, self.hosts_since_order = Disk(node), []
        self.ending = self.stuck = False
        self.imex = self.supervisor = None
        self.holder, self._failed_probes = product.HolderProcess(self), 0
        if rack.setup.two_containers:
            self.start_supervisor()

    def __str__(self):
        return self.name

    def start_supervisor(self):
        self.supervisor = product.SupervisorProcess(self)
        return self.supervisor

    def supervisor_ended(self):
        self.supervisor = None
        if self.rack.setup.two_containers:
            self.rack.clock.after(RESTART_TIME, lambda: self.ending or self.start_supervisor())
        self.rack.oracle.look()

    def reload(self):
        """`systemctl reload`, or `kubectl set image`."""
        if not self.rack.setup.two_containers:
            self.holder.reload()
        elif self.supervisor:
            self.supervisor.send(signal.SIGTERM)

    def probe_liveness(self):
        """Only where failing it spares IMEX. Elsewhere the oracle sees that it never fails."""
        passes = not self.supervisor or self.holder.probe("liveness")
        self._failed_probes = 0 if passes else self._failed_probes + 1
        if self._failed_probes == FAILED_PROBES_TO_KILL:
            self._failed_probes = 0
            self.supervisor.end(-signal.SIGKILL)

    def terminate(self):
        self.ending = True
        self.holder.terminate()
        if self.rack.setup.two_containers and self.supervisor:
            self.supervisor.send(signal.SIGTERM)

    def kill(self):
        if self.supervisor:
            self.supervisor.end(-signal.SIGKILL)
        self.holder_ended()

    def holder_ended(self, back_in=RESTART_TIME):
        """Its container ends with it."""
        if not self.holder.alive:
            return
        self.holder.alive = False
        if self.imex:
            self.imex.close()
        if self.supervisor and self.rack.setup.two_containers:
            self.supervisor.lose_holder()
        elif self.supervisor:
            self.supervisor.end(-signal.SIGKILL)
        self.rack.clock.after(back_in, self._restart_holder)
        self.rack.oracle.look()

    def _restart_holder(self):
        if self.ending:
            return
        if not self.rack.setup.two_containers:  # the chart's two share a copy, which lasts
            self.disk.remove(HOSTS)
        self.holder = product.HolderProcess(self)
        self.rack.oracle.look()
