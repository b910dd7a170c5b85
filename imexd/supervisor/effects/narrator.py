"""Say what has changed, once: in the log, and as an Event where it matters."""

from collections.abc import Callable

import structlog

from imexd.common.problem import Problem
from imexd.report.publisher import Publisher
from imexd.status.model import Phase
from imexd.supervisor.policy.decide import Decision
from imexd.supervisor.policy.describe import ROUTINE
from imexd.supervisor.policy.state import Run

log = structlog.get_logger()

# All members see these at once, or cannot post them. One Event each would be a flood.
_SHARED = ("api-", "peer-", "misfit", "too-few-links")


class Narrator:
    def __init__(self, publisher: Publisher, adopted: Run | None) -> None:
        self._publisher = publisher
        self._told: tuple[Phase, Problem] | None = None
        self._announced: Problem | None = None
        self._warnings: list[Problem] = []
        self._adopted, self._pid = adopted, 0
        self._killed: Run | None = None
        self._nodes = adopted.roster.nodes if adopted else ()
        self._addresses = adopted.roster.hosts if adopted else {}

    def decision(self, decision: Decision) -> None:
        phase, reason = decision.phase, decision.reason
        if (phase, reason) == self._told:
            return
        self._told = phase, reason
        routine = decision.ready or reason.code in ROUTINE
        _say(log.info if routine else log.warning, reason, phase=phase.value)
        if decision.ready and self._announced:
            self._publisher.announce(reason, warning=False)
            self._announced = None
        elif not routine and not reason.code.startswith(_SHARED):  # noqa: SIM102
            if not self._announced or self._announced.code != reason.code:
                self._announced = reason
                self._publisher.announce(reason, warning=True)

    def warnings(self, warnings: list[Problem]) -> None:
        codes, old_codes = ({each.code for each in some} for some in (warnings, self._warnings))
        for warning in warnings:
            if warning not in self._warnings:
                _say(log.warning, warning)
            if warning.code not in old_codes and not warning.code.startswith(_SHARED):
                self._publisher.announce(warning, warning=True)
        for code in sorted(old_codes - codes):
            log.info("resolved", code=code)
        self._warnings = warnings

    def daemon(self, run: Run) -> None:
        roster = run.roster
        if roster.nodes != self._nodes:
            log.info(
                "nodes file written", path=next(iter(run.launch.files)), nodes=list(roster.nodes)
            )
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


def _say(emit: Callable[..., object], problem: Problem, **context: str) -> None:
    emit(
        problem.cause, code=problem.code, **({"fix": problem.fix} if problem.fix else {}), **context
    )
