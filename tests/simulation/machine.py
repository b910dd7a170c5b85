"""Models of a node's disk and of NVIDIA's binaries."""

import itertools
import math
import signal
from pathlib import Path

from imexd.common.problem import ImexdError, Problem
from imexd.holder import probe
from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex import ctl
from imexd.nvidia.imex.config import Config
from imexd.nvidia.imex.links import LinkReading, unreadable
from imexd.peers.saved import Saved
from imexd.process.spawn import Command
from imexd.supervisor.policy import events
from imexd.supervisor.policy.events import Question
from tests.simulation.clock import Process

STATE, SHARED, HOSTS = "/run/imexd/", "/shared/", "/pod/hosts"
START_TIME = 1
_signatures = itertools.count()
_REFUSED = b"Query Status returned error code: 14"


class Disk:
    """What a supervisor takes for its Machine."""

    def __init__(self, pod):
        self._pod, self._node, self.files = pod, pod.node, {}
        self.hosts_since_order = []

    def get(self, path, default=""):
        return self._volume(path).get(path, (default,))[0]

    def put(self, path, content):
        self._volume(path)[path] = content, str(next(_signatures))

    def _volume(self, path):
        return self._node.shared_files if path.startswith(SHARED) else self.files

    def signature(self, path):
        if path == self._node.given_file:
            return probe.signature(path)
        if path == "/etc/nvidia-imex/config.cfg":
            return self._node.log_level
        return self._volume(path).get(path, (None, "absent"))[1]

    def read(self, path):
        return self.get(str(path)).encode()

    def replace(self, path, text, setting=""):
        if self.get(path, None) == text:
            return False
        if self._node.disk_fault and path != HOSTS:
            raise ImexdError(
                "unwritable", f"cannot write {path}: {self._node.disk_fault}", "free it"
            )
        self.put(path, text)
        return True

    def remove(self, path):
        if self._node.disk_fault != "read-only":
            self._volume(str(path)).pop(str(path), None)

    def write_hosts(self, names):
        if self._node.disk_fault == "read-only" and self.get(HOSTS) != names:
            raise ImexdError("hosts-unwritable", "read-only", "mend it")
        if imex := self._pod.imex:
            imex.note_addresses(names)
        else:
            self.hosts_since_order.append(names)
        return self.replace(HOSTS, names)

    def load_config(self):
        if self._node.log_level == "spoilt":
            raise ImexdError("bad-config", "line 1 is not KEY=value", "correct it")
        values = {
            "SERVER_PORT": "50000",
            "IMEX_CMD_PORT": "50005",
            "LOG_LEVEL": self._node.log_level,
        }
        shared = Path(SHARED, "imexd.cfg"), Path(SHARED, "nodes.cfg")
        given_file = Path(self._node.given_file) if self._node.given_file else None
        paths = Path(STATE, "imex.cfg"), Path(STATE, "nodes.cfg")
        return Config(values, *paths, given_file, shared if self._pod.rack.under_driver else None)

    def unapplied_settings(self):
        return []

    def load_saved(self):
        return self.get(self._saved_path, Saved())

    def store_saved(self, saved):
        self.replace(self._saved_path, saved)

    @property
    def _saved_path(self):
        return f"{SHARED if self._pod.rack.under_driver else STATE}saved.json"

    def make_room(self, config, address):
        if (imex := self._node.imex) and imex.address == address:
            raise ImexdError("imex-in-use", "another IMEX holds the port", "wait")

    def ensure_devices(self):
        return []

    def command(self, name, *arguments):
        return Command([name, *arguments], {})


class Imex(Process):
    def __init__(self, pod):
        super().__init__(pod.rack.clock)
        self.pid = pod.holder.core.daemon.run
        self.pod, self.node, self.address = pod, pod.node, pod.address
        self.clique, self.started_at = (
            pod.holder.core.child.process.core.state.run.roster.clique,
            self.clock.now,
        )
        self.nodes = tuple(pod.disk.get(STATE + "nodes.cfg").split())
        self.log_level = self.node.log_level
        self.state, self.hung_since, self.unhung = "", None, (0, 0)
        self.ready_until = self.state_since = -math.inf
        self.known, self.new_addresses, self.signals, self.told_to_stop = {}, 0, 0, False
        self.excuses = set()  # why the oracle would let it be stopped
        first, *later = pod.disk.hosts_since_order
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
            skips = "IMEX_WAIT_FOR_QUORUM=NONE" in pod.disk.get(STATE + "imex.cfg")
            waits = self.node.lost_importers and not skips
            self.after(
                START_TIME, lambda: self._enter("WAITING_FOR_RECOVERY" if waits else "READY")
            )

    def _enter(self, state):
        self.state, self.state_since = state, self.clock.now
        self.node.lost_importers &= state != "READY"
        self.pod.rack.links_changed()

    @property
    def serves(self):
        return (
            self.alive
            and self.state == "READY"
            and self.hung_since is None
            and not self.told_to_stop
        )

    def hang(self):
        if self.hung_since is None:
            self.ready_until = self.clock.now if self.serves else self.ready_until
            self.hung_since = self.clock.now

    def unhang(self):
        if self.hung_since is not None:
            self.unhung, self.hung_since = (self.hung_since, self.clock.now), None

    def resolve(self, line):
        return self.pod.disk.get(HOSTS, {}).get(line, line)

    def note_addresses(self, hosts):
        known = self.known | {name: at for name, at in hosts.items() if at != "127.0.0.2"}
        self.known, self.new_addresses = known, self.new_addresses + (known != self.known)

    def is_linked_to(self, other):
        return (
            bool(self.state and other.state)
            and self.nodes == other.nodes
            and self.id != other.id
            and self.resolve(self.nodes[other.id]) == other.address
            and not (self.node.cut_off or other.node.cut_off)
        )

    def send(self, number, all_of_it=True):
        self.pod.rack.oracle.signalled(self, number)
        if number == signal.SIGKILL or (number == signal.SIGTERM and self.hung_since is None):
            self.clock.after(0.05, lambda: self.end(-number if number == signal.SIGKILL else 0))
        self.told_to_stop |= number == signal.SIGTERM

    def close(self):
        self.alive = False
        if self.node.imex is self:
            self.node.imex = None
            self.pod.rack.links_changed()

    def end(self, status):
        if self.alive:
            self.pod.rack.oracle.ended(self, status)
            self.close()
            self.pod.holder.reap(status)


class Watchers:
    """Answers the loop's questions as the real watchers would."""

    def __init__(self, supervisor):
        self._process, self._pod, self._node = supervisor, supervisor.pod, supervisor.pod.node
        self._asked = {}

    def ask(self, question):
        self._asked[question] = ticket = object()
        run, clock = self._process.core.state.run, self._process.clock

        def later(delay, action):
            self._process.after(delay, lambda: self._asked[question] is ticket and action())

        post = self._process.core.post
        if question is Question.FABRIC:
            later(self._node.smi_delay, lambda: post(events.FabricRead(self._read_fabric())))
        elif question is Question.VERSION:
            later(0.02, lambda: post(events.VersionRead("580.95.05")))
        elif question is Question.LINKS:
            later(0.05, lambda: post(events.LinksRead(run.number, self._read_links())))
        else:
            wait = 0 if run.answer or run.state else START_TIME  # it knocks until the port is open
            began = clock.now
            later(
                wait + 0.03,
                lambda: self._query(run.number, began, began + self._node.ctl_delay, later),
            )

    def _read_fabric(self):
        if (shown := self._node.smi_shows or self._node.clique) == "error":
            return failed(Problem("smi-failed", "it failed", "look"))
        self._pod.rack.oracle.fabric_shown(self._node, shown)
        return given("" if shown == "none" else shown)

    def _query(self, number, began, answers_at, later):
        imex, now, post = self._pod.imex, self._process.clock.now, self._process.core.post
        hung = imex and imex.hung_since is not None
        if self._node.ctl_says or not self._pod.disk.get(STATE + "imex.cfg"):
            answer = ctl.interpret(1, self._node.ctl_says or b"Failed to read the config")
        elif (hung and now - began >= 30) or not imex or not (imex.state or hung):
            answer = ctl.interpret(1, _REFUSED)
            if hung and self._process.thawed_at < began:
                imex.excuses.add("it hangs, and a query has waited in vain for 30 s")
        elif hung or now < answers_at:
            if hung and now - began >= self._pod.settings.ctl_timeout:
                post(events.Answered(number, ctl.interpret(1, _REFUSED), final=False))
            later(1.5, lambda: self._query(number, began, answers_at, later))
            return
        else:
            answer = ctl.interpret(0, imex.state.encode())
        post(events.Answered(number, answer))

    def _read_links(self):
        if self._node.ctl_says or not (imex := self._pod.imex):
            return unreadable("failed").problem
        by_address = {each.address: each for each in self._pod.rack.daemons()}
        readings = {}
        for node_id, line in enumerate(imex.nodes):
            other = by_address.get(imex.resolve(line))
            word = (
                "CONNECTED" if other is imex or (other and imex.is_linked_to(other)) else "INVALID"
            )
            heard = (
                other and other.hung_since is None and not (other.node.cut_off or imex.node.cut_off)
            )
            readings[node_id] = LinkReading(word, other.state if heard else "UNAVAILABLE")
        return readings
