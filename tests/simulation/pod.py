"""One container: the real holder, supervisor and probe, with models for their system calls."""

import signal

from imexd.common.problem import ImexdError
from imexd.holder import probe
from imexd.holder.child import SupervisorChild
from imexd.holder.daemon import Daemon
from imexd.holder.holder import Holder
from imexd.supervisor.effects.holder import HolderLink
from imexd.supervisor.loop import Supervisor, World
from imexd.supervisor.policy.decide import Action
from imexd.supervisor.watchers.holder import HolderWatch
from tests.simulation.apiserver import Client
from tests.simulation.clock import STEP, Alarm, Process, VirtualRuntime
from tests.simulation.machine import HOSTS, Disk, Imex, Watchers

IMPORT_TIME = 0.3


class Folder:
    trouble, ready = "", False

    def put_right(self, ready):
        self.ready = ready


class HeldImex(Daemon):
    def __init__(self, pod):
        super().__init__()
        self._pod = pod

    def start(self, arguments, environment, grace):
        self.run, self.grace, self.exit = self.run + 1, grace, ""
        self.process = Imex(self._pod)
        self._pod.rack.oracle.started(self.process)


class HolderProcess(Process):
    def __init__(self, pod):
        super().__init__(pod.rack.clock)
        self.pod, self.core = pod, Holder(Folder(), SupervisorChild())
        self.core.daemon = HeldImex(pod)
        self._alarm = Alarm(self, self.settle)
        self._alarm.within()

    def do(self, action):
        self.after(STEP, lambda: (action(), self.settle()))

    def reap(self, status):
        self.do(lambda: self.core.daemon.reaped(status))

    def thaw(self):
        self.core.heard_at = self.clock.now  # as its loop does when it wakes late
        super().thaw()

    def settle(self):
        core, child, now = self.core, self.core.child, self.clock.now
        if core.is_done(now):
            self.pod.container_ended(core.exit_status)
            return
        if not child.process and core.exit_status is None:
            if child.start_at <= now:
                child.process = core.supervisor = SupervisorProcess(self.pod)
                child.starts, child._started_at, core.heard_at = child.starts + 1, now, now
            else:
                self._alarm.within(child.start_at - now + STEP)
        self._alarm.within(min(core.settle(now) - now, 60) + STEP)
        self.pod.rack.oracle.check_ready_file(self.pod)


class Link(HolderLink):
    def __init__(self, supervisor):
        self._supervisor, self._holder = supervisor, supervisor.pod.holder
        self.greeting = {}

    def send(self, kind, fields=None, **more):
        message, holder = {"is": kind, **(fields or {}), **more}, self._holder
        if kind == "start":
            holder.pod.rack.oracle.start_ordered(holder.pod)
            holder.pod.disk.hosts_since_order = [holder.pod.disk.get(HOSTS, {})]
        if kind == "beat" and not holder.frozen:  # most of all messages, and nothing to settle
            holder.core.heard_at = holder.clock.now
        else:
            holder.do(lambda: holder.core.take(self._supervisor, message, holder.clock.now))


class SupervisorProcess(Process):
    """To the holder, it is both the child and the child's connection."""

    trusted, unsent = True, b""

    def __init__(self, pod):
        super().__init__(pod.rack.clock)
        self.pod, self.uid, self.core, self._unread = pod, pod.uid, None, []
        self._link, self._alarm = Link(self), Alarm(self, self._turn)
        self.after(0.05, lambda: self._link.send("attach", ready_file=""))

    def send(self, message, all_of_it=True):
        if isinstance(message, dict):
            self.after(STEP, lambda: self._receive(message))
        elif message == signal.SIGKILL or not self.core:
            self.end(-message)
        else:
            self.after(STEP, lambda: (self.core.detach(), self.end(0)))

    def close(self):
        self.alive = False

    def end(self, status):
        holder = self.pod.holder

        def notice():
            holder.core.lose_supervisor()
            holder.core.child_ended(status, self.clock.now)

        if self.alive:
            self.alive, self.ended_at = False, self.clock.now
            holder.do(notice)

    def say(self, line):
        self.send({"is": "output", "text": f"[INFO] {line}\n", "missed": "0"})

    def _receive(self, message):
        if "record" in message:
            self._link.greeting = message
            self.after(IMPORT_TIME, self._begin)
        elif self.core:
            self._watch.take(message)
        else:
            self._unread.append(message)

    def _begin(self):
        pod, config = self.pod, None
        try:
            config = pod.disk.load_config()
        except ImexdError as error:
            if not self._link.greeting["pid"]:
                self._quit(error.problem)
                return
        runtime = VirtualRuntime(self, pod.node, pod.rack.chance.random())
        api = Client(pod.rack.server, pod.node, self)
        world = World(runtime, self._link, pod.disk, Watchers(self).ask, self._alarm.within, api)
        self.core = Supervisor(pod.settings, config, world, self.clock.now)
        self._watch = HolderWatch(self._link, self.core.state, self.core.post)
        for message in self._unread:
            self._watch.take(message)

    def _turn(self):
        if (wake_at := self.core.turn()) is not None:
            self._alarm.within(max(0, wake_at - self.clock.now) + STEP)
            return
        self.core.leave()
        if self.core.decision.action is Action.GIVE_UP:
            self.pod.rack.oracle.gave_up(self.pod)
            self._quit(self.core.decision.reason)
        self.end(0)

    def _quit(self, problem):
        self._link.quit(1, str(problem))
        self.end(1)


class Pod:
    def __init__(self, rack, node, name, uid, address):
        self.rack, self.node, self.name, self.uid, self.address = rack, node, name, uid, address
        self.settings, self.disk = rack.settings_of(self), Disk(self)
        self.holder, self.ending, self.stuck = HolderProcess(self), False, False

    def __str__(self):
        return self.name

    @property
    def supervisor(self):
        child = self.holder.core.child.process
        return child if child and child.alive else None

    @property
    def imex(self):
        imex = self.holder.core.daemon.process
        return imex if imex and imex.alive else None

    @property
    def status(self):
        latest = self.supervisor and self.supervisor.core and self.supervisor.core.reports.latest
        return latest.status if latest else None

    def passes(self, kind):
        seen = (
            self.holder.core._peek(self.rack.clock.now) if self.holder.alive else {"absent": "gone"}
        )
        if kind == "check" and seen.get("supervisor") != "up":  # it would run ctl
            return bool(self.imex and self.imex.serves)
        return probe.judge(kind, seen)[0]

    def terminate(self):
        self.ending, holder = True, self.holder
        holder.do(lambda: holder.core.close(0, self.rack.clock.now))

    def container_ended(self, status):
        for process in (self.imex, self.supervisor):
            if process:
                process.close()
        if self.holder.alive:
            self.holder.alive = False
            self.rack.clock.after(2, self._restart_container)

    def _restart_container(self):
        if not self.ending:
            self.disk.files.pop(HOSTS, None)  # the kubelet writes it anew
            self.holder = HolderProcess(self)
