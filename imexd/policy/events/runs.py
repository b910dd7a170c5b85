"""Events that begin or end a life of IMEX, and the backoff between lives."""

from imexd.common.pacing import doubling
from imexd.common.problem import Problem
from imexd.peers.model import Roster
from imexd.policy.events.base import Event, Reply
from imexd.policy.events.running import real_addresses
from imexd.policy.proofs import Proof
from imexd.policy.seen import Seen
from imexd.policy.state import ABOUT_THE_NODE, Launch, Preparation, Question, Run, State
from imexd.status.model import Cause

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 30
PORT_RETRY = 0.25


class Prepared(Reply):
    outcome: Preparation | Problem

    def take(self, state: State) -> None:
        if isinstance(self.outcome, Preparation):
            # The config may have come to name another nodes file than the members are from.
            from_same_file = self.outcome.launch.given_nodes_file == state.given_file
            state.prepared = self.outcome if from_same_file else None
        elif self.outcome.code in ("imex-in-use", "port-in-use"):
            _fail(state, self.outcome, PORT_RETRY)  # no backoff: the old pod lets go of it soon
        else:
            _fail(state, self.outcome, doubling(FIRST_BACKOFF, LONGEST_BACKOFF, state.failures))
            state.failures += 1


class Started(Event):
    """The prepared start has been ordered."""

    def apply(self, state: State) -> None:
        prepared, roster, state.prepared = state.prepared, state.roster, None
        assert prepared
        assert roster
        state.last_run += 1
        skips_recovery = state.ended_by is Cause.RECOVERY
        run = begin_run(state, state.last_run, prepared.launch, roster)
        run.told, run.tls = real_addresses(prepared.roster.hosts), prepared.tls
        run.skips_recovery = skips_recovery


class Stopping(Event):
    """The stop has been ordered."""

    proof: Proof

    def apply(self, state: State) -> None:
        assert state.run
        state.run.stop_cause, state.run.stop_reason = self.proof.cause, self.proof.reason


class HolderSaid(Event):
    closing: bool
    supervisor_restarts: int = 0

    def apply(self, state: State) -> None:
        state.closing, state.supervisor_restarts = self.closing, self.supervisor_restarts


class RunSeen(Event):
    """What the holder says of its IMEX."""

    run: int  # the number of its latest start
    pid: int | None = None
    ended: Problem | None = None  # what became of that run, if it is over
    spawned: bool = True  # False: the binary could not even be executed
    killed: bool = False

    def apply(self, state: State) -> None:
        state.last_run = max(state.last_run, self.run)
        if not (run := state.run):
            return
        if self.run < run.number:  # it has not seen our order to start yet
            state.run = None if state.closing else run  # and now never will obey it
        elif self.ended:
            end_run(state, run, self.ended, spawned=self.spawned)
        else:
            run.pid = self.pid
            if self.killed and run.killed_at is None:
                run.killed_at = state.now


class GivenFileSeen(Reply):
    signature: str

    def take(self, state: State) -> None:
        state.given_file_seen = Seen(self.signature, self.call.at)
        if not state.unexplained_exit:
            return
        (how, signature), state.unexplained_exit = state.unexplained_exit, None
        if signature == self.signature:
            _note_end(state, how, failed=True)
        else:  # a Slurm epilog empties the file and kills IMEX, which is no crash
            state.ended_by = state.ended_by and Cause.NODES
            _note_end(state, None, failed=False)


class HolderLost(Event):
    """The kernel ends IMEX together with its holder."""

    def apply(self, state: State) -> None:
        _forget_run(state)
        state.holder_lost = not state.closing


def begin_run(state: State, number: int, launch: Launch, roster: Roster) -> Run:
    run = state.run = Run(number, launch, roster, state.now, round(state.wall, 3), state.version)
    run.given_signature = state.view.given_signature
    run.links.update(roster, roster, run.version, state.now)
    state.due[Question.STATE] = state.now
    if state.ended_by:
        state.restarts[state.ended_by] += 1
    state.has_started, state.ended_by = True, None
    return run


def end_run(state: State, run: Run, how: Problem, *, spawned: bool = True) -> None:
    _forget_run(state)
    if state.closing:
        state.incidents.note(Problem("shutdown", "IMEX was stopped along with imexd"), state.wall)
        return
    state.ended_by = (run.stop_cause or Cause.CRASH) if spawned else None
    if run.stop_reason:
        _note_end(state, run.stop_reason, failed=run.stop_cause is Cause.HANG)
    elif run.launch.given_nodes_file and run.launch.given_nodes_file == state.given_file:
        state.unexplained_exit = how, run.given_signature
    else:
        _note_end(state, how, failed=True)


def _forget_run(state: State) -> None:
    state.run = state.given_file_seen = None
    for question in state.calls.keys() - ABOUT_THE_NODE:
        del state.calls[question]


def _note_end(state: State, why: Problem | None, *, failed: bool) -> None:
    state.outage = why
    if why and failed:  # the first restart comes at once
        delay = doubling(FIRST_BACKOFF, LONGEST_BACKOFF, max(state.failures - 1, 0))
        _fail(state, why, delay if state.failures else 0)
        state.failures += 1
    else:  # however short its life was, it stayed up until somebody ended it
        state.failure, state.failures, state.failing_since = None, 0, None


def _fail(state: State, problem: Problem, delay: float) -> None:
    state.failure = problem
    if delay:
        state.retry_at = state.now + delay
    if state.failing_since is None:
        state.failing_since = state.now
