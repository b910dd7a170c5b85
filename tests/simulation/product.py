"""The real holder, supervisor, probe and `wait`, joined to the models. Only this imports imexd."""

import contextlib
import functools
import json
import logging
import random
import signal
import types
from collections import Counter
from pathlib import Path
from unittest import mock

import structlog

from imexd.cli.run import HOLDER_GONE_AFTER
from imexd.common.problem import ImexdError
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.holder import probe
from imexd.holder.child import SupervisorChild
from imexd.holder.daemon import Daemon
from imexd.holder.holder import Holder
from imexd.kube.api import ApiError, refusal
from imexd.nvidia import calls
from imexd.nvidia.imex import links
from imexd.nvidia.imex.config import Config
from imexd.peers.saved import Saved
from imexd.policy.decide import Action, has_fresh_readings
from imexd.policy.events.node import FreshReadingsWanted
from imexd.policy.events.runs import GivenFileSeen
from imexd.policy.slurm import Job
from imexd.policy.state import Question
from imexd.process.children import Result
from imexd.process.spawn import Command
from imexd.report import unlabel
from imexd.slurm.controller import Allocation
from imexd.slurm.job_scope import JobScope
from imexd.slurm.nodes_file import NodesFile
from imexd.status import link_check, nodes
from imexd.supervisor.loop import Supervisor
from imexd.watch import watchers
from imexd.watch.holder_link import HolderLink
from imexd.watch.loop import World
from tests.simulation import apiserver, nvidia
from tests.simulation.clock import EPOCH, STEP, Process, Thread, until_called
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


def _command(_settings, name, *arguments):
    return Command([name, *arguments], {})


def _wait_for_port(_run):
    return until_called(nvidia.START_TIME)


@contextlib.contextmanager
def joined():
    """For the few calls to the system that the product makes through no object of ours."""
    quiet = structlog.make_filtering_bound_logger(logging.CRITICAL)
    structlog.configure(wrapper_class=quiet, cache_logger_on_first_use=True)
    with (
        mock.patch.object(calls, "command", _command),
        mock.patch.object(watchers, "_wait_for_port", _wait_for_port),
        # Parsing is most of a reading's cost, and the same output comes again and again.
        mock.patch.object(calls, "judge_call", functools.cache(calls.judge_call)),
        mock.patch.object(links, "parse", functools.cache(links.parse)),
    ):
        yield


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
        restart=setup.restart,
    )


def wait_passes(answer, names):
    status, _ = link_check.read_answer(answer)
    if link_check.own_problem(status, nodes.from_status(status), all_members=False):
        return False
    return link_check.check(nodes.members_of(status, {}), names, {}).passed


def run_prolog(node, job, running):
    """The part of Slurm's prolog that decides the nodes file. Jobs are (number, start, nodes)."""
    jobs = [Job(str(n), str(n), "RUNNING", at, True, 0) for n, at, _ in running]
    JobScope(
        Allocation(str(job[0]), "", "", node.name, True),
        {each.name: each.address for each in job[2]},
        types.SimpleNamespace(locked=contextlib.nullcontext, imex_pid=lambda: str(node.imex.pid)),
        NodesFile(node.folder / "given"),
        types.SimpleNamespace(jobs_on=lambda _: jobs),
    ).look(lambda *_: link_check.Verdict(), 0)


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
    def __init__(self, process):
        self._process, pod = process, process.pod
        self._pod, self._node, self._disk = pod, pod.node, pod.disk
        self._saved_path = f"{SHARED if pod.rack.under_driver else STATE}saved.json"

    def signature(self, path):
        if path.startswith(str(self._node.folder)):
            return probe.signature(path)
        if path == "/etc/nvidia-imex/config.cfg":
            return f"{self._node.log_level} {self._node.nodes_file_name}"
        return self._disk.version(path)

    def read(self, path):
        self._disk.wait_for(str(path), self._process)
        return self._disk.get(str(path)).encode()

    def replace(self, path, text, setting=""):
        if self._disk.get(path, None) == text:
            return False
        self._disk.wait_for(path, self._process)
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
        return _command(None, name, *arguments)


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
        self.core.daemon, self.core._inspect = HeldImex(pod), self._inspect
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

    def _inspect(self, port, now):
        imex, listener = self.pod.imex, nvidia.listener(self.pod)
        return {
            "listener": "nobody" if not listener else "ours" if listener is imex else "another",
            "stopped": "1" * bool(imex and imex.hung == "stopped"),
            "waited": str(imex.cpu_wait if imex else 0.0),
        }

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
        self.greeting, self.lost = {}, False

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
        self._loop, self._exiting = Thread(self, self._turn), False
        self._calls_begun, self._inspections, self._waits = set(), [], []
        self._unlabel_at = self.clock.now + HOLDER_GONE_AFTER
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
        def notice():
            if self.core:
                self.core.lose_holder()
            elif not self._link.greeting:
                self.end(1)

        if self._link and not self._link.lost:
            self._link.lost = True
            self.after(2 * STEP, notice)

    def say(self, line):
        if self._link and self._link.holder.runs:
            self.send({"is": "output", "text": f"[INFO] {line}\n", "missed": "0"})

    def wait(self, names, passed, *, over_http):
        """One look of `imexd wait`."""
        since, core = self.clock.now, self.core

        def answer():
            if self.clock.now < since + link_check.LONGEST_HOLD and not core.can_answer_wait(since):
                self._waits.append(answer)
            elif core.latest and not self._exiting:
                fresh = has_fresh_readings(core.state, since)
                if wait_passes(link_check.answer(core.latest.status, fresh), names):
                    passed()

        if core and (over_http or self.pod.holder.probe("readiness")):
            self.after(STEP, lambda: (core.post(FreshReadingsWanted(since)), answer()))

    def _attach(self):
        if not self.pod.holder.alive:
            self.pod.holder.core.folder.put_right(0)
            if self.pod.rack.setup.label_node and self._unlabel_at <= self.clock.now:
                self._unlabel_at += 10
                unlabel.remove_until_done(Api(self), self.pod.node.name, lambda _: True)
            self.after(0.5, self._attach)
            return
        self._link = Link(self)
        self._link.send("attach", ready_file="")
        self.pod.rack.oracle.look()

    def _receive(self, message):
        if message["is"] == "refused":
            self.end(1)
        elif "record" in message:
            self._link.greeting = message
            Thread(self, self._begin).wake(IMPORT_TIME)
        elif message["is"] == "inspect":
            while self._inspections:
                self._inspections.pop()(watchers.inspection_from(message))
        elif self.core:
            self.core.hear(message)
        else:
            self._unread.append(message)

    def _begin(self):
        pod, config, machine = self.pod, None, Machine(self)
        try:
            config = machine.load_config()
        except ImexdError as error:
            if not self._link.greeting["pid"]:
                self._quit(error.problem)
                return
        runtime = VirtualRuntime(self, pod.node, pod.rack.chance.random())
        settings, world = settings_of(pod), World(runtime, self._link, self._loop.wake)
        self.core = Supervisor(settings, config, world, machine, self.clock.now, Api(self))
        self._watchers = watchers.Watchers(settings, Children(pod), self._inspect, {})
        for message in self._unread:
            self.core.hear(message)
        if self._link.lost:
            self.core.lose_holder()

    def _turn(self):
        if self._exiting:
            return
        if (wake_at := self.core.turn()) is None:
            self._exit()
            return
        wanted = self.core.state.calls.values()
        for call in wanted:
            if call not in self._calls_begun and call.question is not Question.LAUNCH:
                self.start_task(self._reply(call), lambda call=call: call in wanted)
        self._calls_begun, waits, self._waits = set(wanted), self._waits, []
        for answer in waits:
            answer()
        self._loop.wake(max(0, wake_at - self.clock.now) + STEP)

    async def _reply(self, call):
        state = self.core.state
        if call.question is Question.GIVEN_FILE:  # the real watcher takes a thread for it
            signature = probe.signature(state.given_file)
            await until_called(STEP)
            self.core.post(GivenFileSeen(call, signature))
        else:
            self.core.post(await self._watchers.reply(call, state))

    def _inspect(self, run):
        self._link.send("inspect", port=str(run.launch.command_port))
        return until_called(by=self._inspections.append)

    def _terminate(self):
        if not self.core:
            self.end(0)
        elif not (self.core.state.closing or self._link.lost or self._exiting):
            self._exit()

    def _exit(self):
        def once_the_workers_have_finished():
            action = self.core.decision and self.core.decision.action
            if action is Action.GIVE_UP:
                self.pod.rack.oracle.gave_up(self.pod)
                self._quit(self.core.decision.reason)
            elif action is Action.AWAIT_NEW_HOLDER:
                self.alive = False
                self.pod.start_supervisor()
            else:
                self.end(0)

        self._exiting = True
        self.core.finish()
        self.after(STEP, once_the_workers_have_finished)

    def _quit(self, problem):
        self._link.quit(1, problem)
        self.end(1)


class Children:
    """Runs NVIDIA's tools for the real watchers."""

    def __init__(self, pod):
        self._pod = pod

    def spawn(self, command):
        return types.SimpleNamespace(arguments=command.arguments, was_starved=False)

    async def run(self, command, *, within, limit=0):
        return await self.collect(self.spawn(command), within=within)

    async def collect(self, child, *, within, limit=0):
        run = functools.partial(nvidia.run, self._pod, child.arguments, within)
        ended = await until_called(within, run)
        return Result(*(ended or (None, b"")))
