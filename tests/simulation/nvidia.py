"""Models of nvidia-imex, nvidia-imex-ctl and nvidia-smi. The tools print what the real ones do."""

import functools
import json
import math
import signal

from tests.simulation.clock import Process
from tests.simulation.node import HOSTS, STATE, WRONG_CLIQUE
from tests.simulation.oracle import HANG_TIMEOUT

VERSION, START_TIME, CALL_TIME = "580.95.05", 1, 0.03
CONFIG, NODES_FILE, COMMAND_PORT = STATE + "imex.cfg", STATE + "nodes.cfg", 50005
_UNREACHABLE = 1, b"Query Status returned error code: 14, connection refused\n"


class Imex(Process):
    def __init__(self, pod, pid):
        super().__init__(pod.rack.clock)
        self.pod, self.node, self.address, self.pid = pod, pod.node, pod.address, pid
        self.started_at, self.log_level = self.clock.now, self.node.log_level
        self.nodes = tuple(pod.disk.get(NODES_FILE).split())
        self.state, self.state_since, self.told_to_stop = "", -math.inf, False
        self.hung, self._queries = "", {}  # the unanswered: when each came, and when it gives up
        self._starved_since, self._starved_before = None, 0.0
        self.answered_at = self.silent_since = self.clock.now
        self._unhung_at = self.long_query_lost_at = -math.inf
        self.known, self.new_addresses, self.signals = {}, 0, 0
        first, *later = pod.hosts_since_order
        self.note_addresses(first)
        self.new_addresses = 0
        for hosts in later:  # the supervisor cannot know which of them it has read
            self.note_addresses(hosts)
        lines = [self.resolve(line) for line in self.nodes]
        self.id = lines.index(self.address) if self.address in lines else None
        if self.id is None or self.node.imex or self.node.crashes:
            self.after(0.05, lambda: self.end(1))
        else:
            self.node.imex = self
            skips = "IMEX_WAIT_FOR_QUORUM=NONE" in pod.disk.get(CONFIG)
            state = "WAITING_FOR_RECOVERY" if self.node.lost_importers and not skips else "READY"
            self.after(START_TIME, lambda: self._enter(state))

    def _enter(self, state):
        self.state, self.state_since = state, self.clock.now
        self.node.lost_importers &= state != "READY"
        self.pod.rack.links_changed()

    @property
    def answers(self):
        return self.runs and not self.hung and self._starved_since is None

    @property
    def serves(self):
        return self.state == "READY" and self.answers and not self.told_to_stop

    @property
    def cpu_wait(self):
        return self._starved_before + self.clock.now - (self._starved_since or self.clock.now)

    @property
    def unanswered_since(self):
        waiting_since = min((at for at, _ in self._queries.values()), default=self.clock.now)
        return max(waiting_since, self.answered_at)

    @property
    def has_just_lost_its_cpu(self):
        """Or went from a hang straight into that. It takes a whole check to tell the two apart."""
        since = self._starved_since and max(self._starved_since, self._unhung_at)
        return self.clock.now < (since or -math.inf) + 3

    def starve(self):
        self._starved_since = self._starved_since or self.clock.now

    def feed(self):
        self._starved_before, self._starved_since = self.cpu_wait, None
        self._catch_up()

    def hang(self, how="stuck"):
        if not self.hung:
            self.hung, self.silent_since = how, self.unanswered_since

    def unhang(self):
        if self.hung:
            self.hung, self._unhung_at = "", self.clock.now
        self._catch_up()

    def _catch_up(self):
        for reply in list(self._queries):
            self.after(0, lambda reply=reply: self._answer(reply))

    def query(self, reply, patience):
        self._queries[reply] = self.clock.now, self.clock.now + patience
        self.after(self.node.imex_delay, lambda: self._answer(reply))

    def _answer(self, reply):
        if self.answers and (times := self._queries.pop(reply, None)):
            if self.clock.now < times[1]:  # later, its ctl has been killed
                self.answered_at = self.clock.now
            reply(self)

    def resolve(self, line):
        return self.pod.disk.get(HOSTS, {}).get(line, line)

    def note_addresses(self, hosts):
        known = self.known | {name: at for name, at in hosts.items() if at != "127.0.0.2"}
        self.known, self.new_addresses = known, self.new_addresses + (known != self.known)

    def can_reach(self, other):
        """Whether its ctl gets through to the other's command port."""
        return other is self or not (self.node.cut_off or other.node.cut_off)

    def is_linked_to(self, other):
        return bool(
            self.state
            and other.state
            and self.nodes == other.nodes
            and self.id != other.id
            and self.resolve(self.nodes[other.id]) == other.address
            and self.can_reach(other)
            and {self.node, other.node} not in self.pod.rack.cut_links
        )

    def send(self, number, all_of_it=True):
        self.pod.rack.oracle.signalled(self, number)
        if number == signal.SIGKILL or (number == signal.SIGTERM and self.hung != "stuck"):
            self.clock.after(0.05, lambda: self.end(-number if number == signal.SIGKILL else 0))
        self.told_to_stop |= number == signal.SIGTERM
        self.pod.rack.oracle.look()

    def close(self):
        if not self.alive:
            return
        self.alive, self.pod.imex = False, None
        while self._queries:
            self._queries.popitem()[0](None)
        if self.node.imex is self:
            self.node.imex = None
            self.pod.rack.links_changed()

    def end(self, status):
        if self.alive:
            self.pod.rack.oracle.ended(self, status)
            self.close()
            self.pod.holder.reap(status)


def run(pod, command, patience, ended):
    """Calls `ended` with the tool's exit status and output, unless it hangs."""
    tool, *arguments = command
    clock = pod.rack.clock
    if tool == "nvidia-smi":
        if pod.node.smi_delay > 1:
            pod.node.smi_slow_until = clock.now + pod.node.smi_delay
        pod.supervisor.after(pod.node.smi_delay, lambda: ended(_smi(pod)))
    elif tool == "nvidia-imex-ctl":
        _ctl(
            pod, arguments, patience, lambda *result: clock.after(CALL_TIME, lambda: ended(result))
        )
    else:
        clock.after(CALL_TIME, lambda: ended((0, f"IMEX version is: {VERSION}\n".encode())))


def _ctl(pod, arguments, patience, finish):
    node, config = pod.node, pod.disk.get(arguments[1])

    def reply(imex):
        if not imex:
            finish(*_UNREACHABLE)
        else:
            finish(0, _matrix(imex) if "-N" in arguments else f"{imex.state}\n".encode())

    if node.ctl_hangs_on in arguments:
        if pod.imex and patience >= HANG_TIMEOUT:
            pod.imex.long_query_lost_at = pod.rack.clock.now
        return
    if node.ctl_says or not config:
        finish(1, node.ctl_says or b"Failed to read the config")
    elif f"IMEX_CMD_PORT={COMMAND_PORT}\n" in config and (imex := listener(pod)):
        imex.query(reply, patience)
    else:
        reply(None)


def listener(pod):
    """The IMEX that has the command port at the pod's address."""
    imex = pod.node.imex
    return imex if imex and imex.state and imex.address == pod.address else None


def _matrix(asker):
    daemons = {each.address: each for each in asker.pod.rack.daemons() if each.state}

    def is_connected(imex, line):
        other = daemons.get(imex.resolve(line))
        return other is imex or bool(other and imex.is_linked_to(other))

    rows = []
    for line in asker.nodes:
        imex = daemons.get(asker.resolve(line))
        if imex and imex.answers and asker.can_reach(imex):
            rows.append((imex.state, tuple((at, is_connected(imex, at)) for at in imex.nodes)))
        else:
            rows.append(("UNAVAILABLE", tuple((at, False) for at in asker.nodes)))
    return _matrix_json(asker.nodes, tuple(rows))


@functools.lru_cache(maxsize=1024)
def _matrix_json(lines, rows):
    nodes = {
        number: {
            "status": state,
            "host": lines[number],
            "version": "" if state == "UNAVAILABLE" else VERSION,
            "connections": {
                n: {"host": host, "status": "CONNECTED" if connected else "INVALID"}
                for n, (host, connected) in enumerate(row)
            },
        }
        for number, (state, row) in enumerate(rows)
    }
    return json.dumps({"nodes": nodes}).encode()


def _smi(pod):
    node = pod.node
    shown = node.smi_shows or node.clique
    node.smi_last_lied = shown == WRONG_CLIQUE
    if shown == "error":
        return 18, b"Failed to initialize NVML: Driver/library version mismatch\n"
    if node.gpu_fault != "lost":
        pod.rack.oracle.fabric_shown(pod, shown)
    uuid, _, number = shown.partition(".")
    fabric = f"<state>Completed</state><status>Success</status><cliqueId>{number}</cliqueId>"
    fabric += f"<clusterUuid>{uuid}</clusterUuid>"
    if node.gpu_fault == "lost":
        fabric = "<state>GPU is lost</state><status>GPU is lost</status>"
    elif shown == "none":
        fabric = "<state>N/A</state><status>N/A</status>"
    elif node.gpu_fault == "unhealthy":
        fabric += "<health><summary>Unhealthy</summary>"
        fabric += "<route_unhealthy>True</route_unhealthy></health>"
    used = 4096 if pod.rack.scheduler.jobs_on(node) else 0
    report = (
        f'<?xml version="1.0" ?>\n<nvidia_smi_log><driver_version>{VERSION}</driver_version>'
        f'<attached_gpus>1</attached_gpus><gpu id="00000008:01:00.0"><fabric>{fabric}</fabric>'
        f"<fb_memory_usage><used>{used} MiB</used></fb_memory_usage><processes></processes>"
        "</gpu></nvidia_smi_log>\n"
    )
    return 0, report.encode()
