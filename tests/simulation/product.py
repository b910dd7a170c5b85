"""The real holder, supervisor, probe and `wait`, joined to the models. Only this imports imexd."""

import contextlib
import functools
import json
import logging
import random
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import structlog

from imexd.common.problem import ImexdError
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.holder import probe
from imexd.holder.child import SupervisorChild
from imexd.holder.daemon import Daemon
from imexd.holder.holder import Holder
from imexd.kube.api import ApiError, refusal
from imexd.nvidia.fabric import smi
from imexd.nvidia.imex import ctl, links
from imexd.nvidia.imex.config import Config
from imexd.peers.saved import Saved
from imexd.process.spawn import Command
from imexd.slurm import controller, hooks
from imexd.status import link_check, nodes
from imexd.supervisor.effects.holder import HolderLink
from imexd.supervisor.gate import Gate
from imexd.supervisor.loop import Supervisor, World
from imexd.supervisor.policy import events
from imexd.supervisor.policy.decide import Action
from imexd.supervisor.policy.events import Question
from imexd.supervisor.watchers.holder import HolderWatch
from tests.simulation import apiserver, nvidia
from tests.simulation.clock import EPOCH, STEP, Process, Thread
from tests.simulation.node import HISTORY, HOSTS, SHARED, STATE

DOMAIN = "domain-uid"
IMPORT_TIME, VOUCHED_FOR = 0.3, 3
SOURCES = {
    "pods-names": {"peers": "pods", "addressing": "names"},
    "pods-ips": {"peers": "pods", "addressing": "ips"},
    "file": {"peers": "file"},
    "clique": {"peers": "clique"},
    "domain-names": {"peers": "clique", "rows_in_domain": True},
    "domain-ips": {"peers": "clique", "rows_in_domain": True, "addressing": "ips"},
}
# Parsing is most of a reading's cost, and the same output comes again and again.
read_fabric, read_links = map(functools.lru_cache(1024), (smi.interpret, links.parse))


def silence_the_log():
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL),
        cache_logger_on_first_use=True,
    )


def settings_of(pod):
    setup = pod.rack.setup
    in_cluster = {"pod_name": pod.name, "pod_namespace": "ns", "pod_uid": pod.uid}
    return Settings(
        **SOURCES[setup.source],
        **({} if setup.source == "file" else in_cluster),
        node_name=pod.node.name,
        pod_ip=pod.address,
        domain=DOMAIN,
        domain_name="job",
        domain_namespace="jobs",
        slots=len(pod.rack.nodes) + setup.spare_slots,
        nodes_file=pod.node.folder / "left-behind",
        hosts_file=Path(HOSTS),
        history_file=Path(HISTORY),
        recovery_timeout=60,
        ready_when=setup.ready_when,
        label_node=setup.label_node,
    )


def wait_passes(answer, names):
    status, _ = link_check.read_answer(answer)
    if link_check.own_problem(status, nodes.from_status(status), all_members=False):
        return False
    return link_check.check(nodes.members_of(status, {}), names, {}).passed


def run_prolog(node, job, running):
    """The part of Slurm's prolog that decides the nodes file. Jobs are (number, start, nodes)."""
    path = node.folder / "given"
    jobs = [controller.Job(str(n), str(n), "RUNNING", at, True) for n, at, _ in running]
    hooks.Prolog(
        hooks.Allocation(str(job[0]), "", "", node.name, True),
        SimpleNamespace(
            settings=SimpleNamespace(state_dir=node.folder),
            nodes_file=lambda: path,
            locked=contextlib.nullcontext,
        ),
        SimpleNamespace(jobs_on=lambda _: jobs),
        "job",
    )._take_imex({each.name: each.address for each in job[2]})


class Worker:
    """An exception ends the simulation: in a real worker it would only be a warning."""

    def __init__(self, process, work, finish):
        self._work, self._finish = work, finish
        self._thread, self._running = Thread(process, self._pass), None
        self._finisher = Thread(process, finish)

    def start(self):
        self._running = self._running is not False
        self.wake()

    def wake(self):
        if self._running:
            self._thread.wake()

    def stop(self, within):
        running, self._running = self._running, False
        if running:
            self._finisher.wake(0)

    def _pass(self):
        if self._running:
            self._thread.wake(min(3600, max(STEP, self._work())))


class VirtualRuntime(Runtime):
    def __init__(self, process, node, seed):
        self._process, self._node, self.random = process, node, random.Random(seed)

    def now(self):
        return self._process.clock.now

    def wall(self):
        return EPOCH + self._process.clock.now + self._node.skew

    def worker(self, job, work, crashed, finish=lambda: None):
        return Worker(self._process, work, finish)


class Api(apiserver.Client):
    def __init__(self, process):
        super().__init__(process.pod.rack.server, process.pod.node, process)
        self.errors = Counter()

    def connect(self):
        pass

    def error(self, status, message):
        if not status:
            return ApiError(0, "api-unreachable", message, "wait")
        return refusal(status, {"message": message}, retry_after=status == 429)


class Machine:
    def __init__(self, pod):
        self._pod, self._node, self._disk = pod, pod.node, pod.disk
        self._saved_path = f"{SHARED if pod.rack.under_driver else STATE}saved.json"

    def signature(self, path):
        if path.startswith(str(self._node.folder)):
            return probe.signature(path)
        if path == "/etc/nvidia-imex/config.cfg":
            return f"{self._node.log_level} {self._node.nodes_file_name}"
        return self._disk.version(path)

    def read(self, path):
        self._disk.wait_for(str(path))
        return self._disk.get(str(path)).encode()

    def replace(self, path, text, setting=""):
        if self._disk.get(path, None) == text:
            return False
        self._disk.wait_for(path)
        if (fault := self._node.disk_fault) and path != HOSTS:
            raise ImexdError("unwritable", f"cannot write {path}: {fault}", "free it")
        self._disk.put(path, text)
        return True

    def remove(self, path):
        if self._node.disk_fault != "read-only":
            self._disk.remove(str(path))

    def write_hosts(self, names):
        if self._node.disk_fault == "read-only" and self._disk.get(HOSTS) != names:
            raise ImexdError("hosts-unwritable", "read-only", "mend it")
        if imex := self._pod.imex:
            imex.note_addresses(names)
        else:
            self._pod.hosts_since_order.append(names)
        changed = self.replace(HOSTS, names)
        self._pod.rack.oracle.look()
        return changed

    def load_config(self):
        node = self._node
        if node.log_level == "spoilt":
            raise ImexdError("bad-config", "line 1 is not KEY=value", "correct it")
        values = {"SERVER_PORT": "50000", "IMEX_CMD_PORT": "50005", "LOG_LEVEL": node.log_level}
        shared = Path(SHARED, "imexd.cfg"), Path(SHARED, "nodes.cfg")
        given_file = None if node.given is None else node.folder / node.nodes_file_name
        paths = Path(nvidia.CONFIG), Path(nvidia.NODES_FILE)
        return Config(values, *paths, given_file, shared if self._pod.rack.under_driver else None)

    def unapplied_settings(self):
        return []

    def load_saved(self):
        return self._disk.get(self._saved_path, Saved())

    def store_saved(self, saved):
        self.replace(self._saved_path, saved)

    def make_room(self, config, address):
        if (imex := self._node.imex) and imex.address == address:
            raise ImexdError("imex-in-use", "another IMEX holds the port", "wait")

    def ensure_devices(self):
        return []

    def command(self, name, *arguments):
        return Command([name, *arguments], {})


class Folder:
    trouble, vouched_until = "", 0

    def __init__(self, clock):
        self._clock = clock

    def put_right(self, ready_for):
        self.vouched_until = self._clock.now + min(ready_for, VOUCHED_FOR)


class HeldImex(Daemon):
    def __init__(self, pod):
        super().__init__()
        self._pod = pod

    def start(self, arguments, environment, grace):
        self.run, self.grace, self.exit = self.run + 1, grace, ""
        self.process = self._pod.imex = nvidia.Imex(self._pod, self.run)
        self._pod.rack.oracle.started(self.process)


class HolderProcess(Process):
    """Stands in for the holder's loop."""

    def __init__(self, pod):
        super().__init__(pod.rack.clock)
        child = None if pod.rack.setup.two_containers else SupervisorChild()
        self.pod, self.core = pod, Holder(Folder(self.clock), child)
        self.core.daemon = HeldImex(pod)
        self._loop = Thread(self, self._settle)
        self._loop.wake()

    def do(self, action):
        self.after(STEP, lambda: (action(), self._settle()))

    def reap(self, status):
        self.do(lambda: self.core.daemon.reaped(status))

    def reload(self):
        self.do(self.core.child.replace)

    def terminate(self):
        self.do(lambda: self.core.close(0, self.clock.now))

    def _settle(self):
        core, child, now = self.core, self.core.child, self.clock.now
        if core.is_done(now):
            core.settle(now)
            self.pod.holder_ended()
            return
        if child and not child.process and core.exit_status is None:
            if child.start_at <= now:
                child.process = core.supervisor = self.pod.start_supervisor()
                child.starts, child._started_at, core.heard_at = child.starts + 1, now, now
            else:
                self._loop.wake(child.start_at - now + STEP)
        self._loop.wake(core.settle(now) - now + STEP)

    def _peek(self):
        return self.core._peek(self.clock.now) if self.runs else {"absent": "no answer"}

    def probe(self, kind):
        seen = self._peek()
        if kind == "check" and seen.get("supervisor") != "up":  # it would run ctl
            return bool(self.pod.imex and self.pod.imex.serves)
        return probe.judge(kind, seen)[0]

    def ready_file_passes(self):
        return self.clock.now < self.core.folder.vouched_until

    def status(self):
        """What `imexd status --json` prints."""
        seen = self._peek()
        return None if probe.absence(seen) else _parsed(seen["public.status"])


_parsed = functools.lru_cache(16)(json.loads)


class Link(HolderLink):
    def __init__(self, supervisor):
        self._supervisor, self.holder = supervisor, supervisor.pod.holder
        self.greeting, self.lost, self.closing = {}, False, False

    def send(self, kind, fields=None, **more):
        message, holder = {"is": kind, **(fields or {}), **more}, self.holder
        pod = holder.pod
        if kind == "start" and holder.alive:
            pod.rack.oracle.start_ordered(pod)
            pod.hosts_since_order = [pod.disk.get(HOSTS, {})]
        elif kind == "stop" and holder.alive and pod.imex:
            why = json.loads(message["record"])["run"]["stop_reason"]["cause"]
            pod.rack.oracle.stop_ordered(pod.imex, why)
        holder.do(lambda: holder.core.take(self._supervisor, message, holder.clock.now))


class SupervisorProcess(Process):
    """Stands in for `imexd run`. To the holder, it is both the child and the connection."""

    trusted, unsent, ended = True, b"", False

    def __init__(self, pod):
        super().__init__(pod.rack.clock)
        self.pod, self.core, self._link, self._unread = pod, None, None, []
        self._loop, self._waits = Thread(self, self._turn), []
        self.after(0.05, self._attach)

    def send(self, message, all_of_it=True):
        if isinstance(message, dict):
            self.after(STEP, lambda: self._receive(message))
        elif message == signal.SIGKILL:
            self.end(-message)
        else:
            self.after(STEP, self._terminate)

    def close(self):
        pass

    def end(self, status):
        if not self.alive:
            return
        self.alive, holder = False, self.pod.holder

        def notice():
            if holder.core.supervisor is self:
                holder.core.lose_supervisor()
            if holder.core.child:
                holder.core.child_ended(status, self.clock.now)

        holder.do(notice)
        self.pod.supervisor_ended()

    def lose_holder(self):
        if self._link:
            self._link.lost = True
            self.after(STEP, self._loop.wake)

    def say(self, line):
        if self._link and self._link.holder.runs:
            self.send({"is": "output", "text": f"[INFO] {line}\n", "missed": "0"})

    def wait(self, names, passed, *, over_http):
        """One look of `imexd wait`."""
        since = self.clock.now

        def answer():
            if (
                self._gate._is_worth_waiting(since)
                and self.clock.now < since + link_check.LONGEST_HOLD
            ):
                return self._waits.append(answer)
            latest, fresh = self.core.reports.latest, self._gate._is_fresh(since)
            if latest and wait_passes(link_check.answer(latest.status, fresh), names):
                passed()
            return None

        if self.core and (over_http or self.pod.holder.probe("readiness")):
            self.after(STEP, answer)

    def _attach(self):
        if not self.pod.holder.alive:
            self.pod.holder.core.folder.put_right(0)
            self.after(0.5, self._attach)
            return
        self._link = Link(self)
        self._link.send("attach", ready_file="")
        self.pod.rack.oracle.look()

    def _receive(self, message):
        if "record" in message:
            self._link.greeting = message
            Thread(self, self._begin).wake(IMPORT_TIME)
        elif self.core:
            self._watch.take(message)
        else:
            self._unread.append(message)

    def _begin(self):
        pod, config, machine = self.pod, None, Machine(self.pod)
        try:
            config = machine.load_config()
        except ImexdError as error:
            if not self._link.greeting["pid"]:
                self._quit(error.problem)
                return
        runtime = VirtualRuntime(self, pod.node, pod.rack.chance.random())
        world = World(runtime, self._link, machine, Watchers(self).ask, self._loop.wake, Api(self))
        self.core = Supervisor(settings_of(pod), config, world, self.clock.now)
        self._watch = HolderWatch(self._link, self.core.state, self.core.post)
        self._gate = Gate(self.core)
        for message in self._unread:
            self._watch.take(message)

    def _turn(self):
        if not self.core:
            if self._link.lost and not self._link.greeting:
                self._exit(self._exec)
            return
        wake_at = self.core.turn()
        if wake_at is not None and self._link.lost:
            self.core.detach()
            self._exit(self._exec)
        elif wake_at is not None:
            waits, self._waits = self._waits, []
            for answer in waits:
                answer()
            self._loop.wake(max(0, wake_at - self.clock.now) + STEP)
        else:
            self.core.leave()
            if self.core.decision.action is Action.GIVE_UP:
                self.pod.rack.oracle.gave_up(self.pod)
                self._exit(lambda: self._quit(self.core.decision.reason))
            else:
                self._exit(lambda: self.end(0))

    def _terminate(self):
        if not self.core:
            self.end(0)
        elif not self.core.state.closing:
            self.core.detach()
            self._exit(lambda: self.end(0))

    def _exit(self, then):
        """The loop is over, and the workers have a moment for their last words."""
        self._loop._action = lambda: None
        self.after(STEP / 2, then)

    def _exec(self):
        if self._link.closing:
            self.end(0)
        else:
            self.alive = False
            self.pod.start_supervisor()

    def _quit(self, problem):
        self._link.quit(1, str(problem))
        self.end(1)


class Watchers:
    """Answers the loop's questions as the real watchers would."""

    def __init__(self, supervisor):
        self._process, self._pod, self._asked = supervisor, supervisor.pod, {}

    def ask(self, question):
        self._asked[question] = ticket = object()
        run, pod = self._process.core.state.run, self._pod

        def later(delay, action):
            self._process.after(delay, lambda: self._asked[question] is ticket and action())

        def post(event, final=True):
            self._asked[question] = None if final else ticket
            self._process.core.post(event)

        if question is Question.FABRIC:
            later(
                pod.node.smi_delay, lambda: post(events.FabricRead(read_fabric(*nvidia.smi(pod))))
            )
        elif question is Question.VERSION:
            later(0.02, lambda: post(events.VersionRead(nvidia.VERSION)))
        elif question is Question.LINKS:
            self._links(run, later, lambda found: post(events.LinksRead(run.number, found)))
        else:
            wait = 0 if run.answer or run.state else nvidia.START_TIME
            tell = lambda a, final=True: post(events.Answered(run.number, a, final), final)  # noqa
            later(wait, lambda: self._query(later, tell))

    def _links(self, run, later, tell):
        def parse(_, output):
            try:
                return read_links(output, run.roster.node_id(run.roster.me) or 0)
            except ImexdError as error:
                return error.problem

        later(links.TIMEOUT, lambda: tell(links.unreadable("did not finish").problem))
        arguments = "-c", nvidia.CONFIG, "-N", "-j"
        nvidia.ctl(self._pod, arguments, lambda *r: later(0.05, lambda: tell(parse(*r))))

    def _query(self, later, tell):
        pod, silent = self._pod, ctl.Answer(ctl.Outcome.NO_ANSWER)

        def late():
            if pod.node.ctl_hangs_on == "-c":
                return tell(ctl.broken("does not finish"))
            return tell(silent, False)

        def timed_out():
            imex = pod.imex
            proven = imex and imex.hung and imex.silent_since < imex.clock.now - 29
            tell(silent if proven else ctl.Answer(ctl.Outcome.NO_PROOF))

        later(3, late)
        later(30, timed_out)
        arguments = "-c", nvidia.CONFIG, "-q"
        nvidia.ctl(pod, arguments, lambda *r: later(0.03, lambda: tell(ctl.interpret(*r))))
