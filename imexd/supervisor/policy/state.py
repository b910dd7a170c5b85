"""All that the supervisor knows, and how each event changes it. No I/O, and no clock."""

import math
from collections import Counter
from dataclasses import dataclass, field

from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.imex.ctl import QUERY_TIMEOUT, READY, Answer, Outcome
from imexd.pacing import doubling
from imexd.peers.model import NOWHERE, Roster, View
from imexd.problem import Problem
from imexd.status.model import Cause
from imexd.supervisor.policy.link_health import LinkHealth

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 30
STABLE_AFTER = 30
PORT_RETRY = 0.25


@dataclass
class Run:
    """One life of the daemon."""

    roster: Roster  # what it was started with
    started_at: float
    skips_recovery: bool = False
    answer: Answer | None = None  # the latest
    heard_at: float = 0
    state: str = ""  # the last that the daemon itself gave
    state_since: float = 0
    was_ready: bool = False
    silent_since: float = 0
    silences: int = 0
    hosts: dict[str, str] = field(default_factory=dict)
    signal_wanted: bool = False
    signalled_at: float = -math.inf
    outdated_since: float | None = None  # its nodes file is no longer the clique's
    stop_cause: Cause | None = None
    stop_reason: Problem | None = None
    kill_at: float = math.inf
    killed: bool = False
    links: LinkHealth = field(default_factory=LinkHealth)

    @property
    def serving(self) -> bool:
        return self.answer == Answer(Outcome.STATE, READY)

    def hosts_written(self, hosts: dict[str, str]) -> None:
        # A peer that only left is not worth a signal, which would shut the next one out for 5 s.
        if any(at not in (NOWHERE, self.hosts.get(name)) for name, at in hosts.items()):
            self.signal_wanted = True
        self.hosts = hosts

    def signalled(self, now: float) -> None:
        self.signal_wanted, self.signalled_at = False, now


@dataclass
class Node:
    fabric: FabricHistory
    view: View = field(default_factory=View)
    nodes_changed_at: float = 0
    version: str = ""
    run: Run | None = None
    has_started: bool = False
    shutting_down: bool = False
    failure: Problem | None = None  # the last, until the daemon has been stable
    failures: int = 0
    failing_since: float | None = None
    retry_at: float = 0
    ended_by: Cause | None = None
    restarts: Counter[Cause] = field(default_factory=Counter)

    @property
    def roster(self) -> Roster | None:
        """The source's roster, once it is for the clique that the GPUs are in."""
        roster = self.view.roster
        return roster if roster and roster.clique == self.fabric.clique else None

    def saw(self, view: View, now: float) -> None:
        before, self.view = self.view.roster, view
        if not view.roster:
            self.failing_since = None  # time spent waiting for others is not our failure
        elif not before or before.nodes != view.roster.nodes:
            self.nodes_changed_at = now
        if self.run and view.roster:
            if view.roster.nodes == self.run.roster.nodes:
                self.run.outdated_since = None
            elif self.run.outdated_since is None:
                self.run.outdated_since = now
            self.run.links.update(view.roster, self.run.roster, self.version, now)

    @property
    def skips_recovery(self) -> bool:
        return self.ended_by is Cause.RECOVERY

    def started(self, roster: Roster, now: float) -> Run:
        self.run = Run(roster, now, self.skips_recovery, hosts=roster.hosts)
        self.run.links.update(roster, roster, self.version, now)
        if self.ended_by:
            self.restarts[self.ended_by] += 1
        self.has_started, self.ended_by = True, None
        return self.run

    def could_not_start(self, problem: Problem, now: float) -> None:
        if problem.code == "imex-in-use":  # looking costs nothing, and the wait is a pod's last
            self._fail(problem, now, PORT_RETRY)
        else:
            self._fail(problem, now, doubling(FIRST_BACKOFF, LONGEST_BACKOFF, self.failures))
            self.failures += 1

    def heard(self, answer: Answer, now: float) -> None:
        run = self.run
        assert run
        run.answer, run.heard_at = answer, now
        if answer.outcome is Outcome.NO_ANSWER:
            if not run.silences:
                run.silent_since = max(run.started_at, now - QUERY_TIMEOUT)
            run.silences += 1
            run.state = ""
            return
        run.silences = 0
        if answer.outcome is Outcome.STATE and answer.state != run.state:
            run.state, run.state_since = answer.state, now
            run.was_ready |= run.serving
        if answer.outcome is not Outcome.OTHER_IMEX and now - run.started_at >= STABLE_AFTER:
            self.failure, self.failures, self.failing_since = None, 0, None

    def stopping(self, cause: Cause, reason: Problem, kill_at: float) -> None:
        assert self.run
        self.run.stop_cause, self.run.stop_reason, self.run.kill_at = cause, reason, kill_at

    def exited(self, problem: Problem, now: float) -> None:
        run, self.run = self.run, None
        assert run
        self.ended_by = run.stop_cause or Cause.CRASH
        if self.ended_by in (Cause.CRASH, Cause.HANG):
            delay = doubling(FIRST_BACKOFF, LONGEST_BACKOFF, max(self.failures - 1, 0))
            self._fail(run.stop_reason or problem, now, delay if self.failures else 0)
            self.failures += 1

    def _fail(self, problem: Problem, now: float, delay: float) -> None:
        self.failure, self.retry_at = problem, now + delay
        if self.failing_since is None:
            self.failing_since = now
