"""Events that only `imexd observe` has: something else starts and stops its IMEX."""

from imexd.common.problem import Problem
from imexd.peers.model import Roster
from imexd.policy.events.base import Event
from imexd.policy.events.runs import begin_run, end_run
from imexd.policy.state import Launch, State

_ENDED = Problem("imex-exited", "nvidia-imex has ended", "read its log, and its unit's journal")


class ImexFound(Event):
    number: int  # the inode of its command socket, which is new in each of its lives
    pid: int | None
    launch: Launch
    roster: Roster

    def apply(self, state: State) -> None:
        if state.run and state.run.number == self.number:  # known from the last observer
            state.run.pid = self.pid
            return
        if state.run:  # it was restarted between two looks
            end_run(state, state.run, _ENDED)
        if state.unexplained_exit:  # there is no need to look at the nodes file any more
            state.outage, state.unexplained_exit = state.unexplained_exit[0], None
        begin_run(state, self.number, self.launch, self.roster).pid = self.pid
        state.why_not_found = None


class ImexNotFound(Event):
    why: Problem

    def apply(self, state: State) -> None:
        if state.run:
            end_run(state, state.run, _ENDED)
        state.why_not_found = self.why


class WouldRestart(Event):
    """What `imexd run` would have done now."""

    because: Problem

    def apply(self, state: State) -> None:
        in_use = state.gpus and state.gpus.in_use
        cause = f"imexd would have restarted IMEX: {self.because.cause}"
        cause += "; the last reading showed a job on the GPUs" if in_use else ""
        state.incidents.note(Problem("would-restart", cause), state.wall)
