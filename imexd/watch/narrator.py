"""Say what has changed, once: in the log, and as a Kubernetes Event where it matters."""

from collections.abc import Callable

import structlog

from imexd.common.problem import Problem
from imexd.policy.decide import Decision
from imexd.policy.describe import ROUTINE
from imexd.policy.state import Run
from imexd.status.model import Phase

log = structlog.get_logger()

# All members see these at once, or cannot post them. One Event each would be a flood.
_NO_EVENT = ("api-", "peer-", "misfit", "too-few-links", *ROUTINE)


class Narrator:
    def __init__(self, adopted: Run | None) -> None:
        self.announce: Callable[..., None] = lambda *_, **__: None  # posts an Event
        self._logged: tuple[Phase, Problem] | None = None
        self._announced: Problem | None = None
        self._warnings: list[Problem] = []
        self._adopted, self._pid = adopted, 0
        self._killed: Run | None = None
        self._nodes = adopted.roster.nodes if adopted else ()
        self._addresses = adopted.roster.hosts if adopted else {}

    def decision(self, decision: Decision) -> None:
        phase, reason = decision.phase, decision.reason
        if (phase, reason) == self._logged:
            return
        self._logged = phase, reason
        _say(reason, routine=decision.ready or reason.code in ROUTINE, phase=phase.value)
        is_new = not self._announced or self._announced.code != reason.code
        if decision.ready and self._announced:
            self._announced = None
            self.announce(reason, warning=False)
        elif not decision.ready and is_new and not reason.code.startswith(_NO_EVENT):
            self._announced = reason
            self.announce(reason, warning=True)

    def warnings(self, warnings: list[Problem]) -> None:
        codes, old_codes = ({each.code for each in some} for some in (warnings, self._warnings))
        for warning in warnings:
            if warning not in self._warnings:
                _say(warning, routine=warning.code in ROUTINE)
            if warning.code not in old_codes and not warning.code.startswith(_NO_EVENT):
                self.announce(warning, warning=True)
        for code in sorted(old_codes - codes - set(ROUTINE)):
            log.info("resolved", code=code)
        self._warnings = warnings

    def run(self, run: Run) -> None:
        roster = run.roster
        if roster.nodes != self._nodes:
            path = next(iter(run.launch.files))
            log.info("nodes file written", path=path, nodes=list(roster.nodes))
        if moved := dict(roster.hosts.items() - self._addresses.items()):
            log.info("slot addresses", addresses=dict(sorted(moved.items())))
        self._nodes, self._addresses = roster.nodes, roster.hosts
        if run.pid and run.pid != self._pid:
            self._pid = run.pid
            how = "adopted" if run is self._adopted else "started"
            log.info(f"nvidia-imex {how}", pid=run.pid, version=run.version, slot=roster.me.slot)
        if run.killed_at is not None and run is not self._killed:
            self._killed = run
            log.warning("nvidia-imex did not stop in time and was killed", pid=run.pid)


def _say(problem: Problem, *, routine: bool, **context: str) -> None:
    fix = {"fix": problem.fix} if problem.fix else {}
    (log.info if routine else log.warning)(problem.cause, code=problem.code, **fix, **context)
