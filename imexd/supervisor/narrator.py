"""Say what has changed, once: in the log, and as an Event where it matters."""

from collections.abc import Callable

import structlog

from imexd.peers.model import Roster
from imexd.problem import Problem
from imexd.records import Json
from imexd.report.publisher import Publisher
from imexd.status.model import Phase
from imexd.supervisor.policy.decide import Decision

log = structlog.get_logger()

# Waits that every healthy start goes through.
_ROUTINE = ("fabric-unread", "joining", "imex-starting", "too-few-nodes", "no-address", "shutdown")
# All members see these at once, or cannot post them. One Event each would be a flood.
_SHARED = ("api-", "peer-", "misfit", "too-few-links")


class Narrator:
    def __init__(self, source: Publisher) -> None:
        self._source = source
        self._told: tuple[Phase, Problem] | None = None
        self._announced: Problem | None = None
        self._warnings: list[Json] = []
        self._nodes: tuple[str, ...] = ()
        self._addresses: dict[str, str] = {}

    def decision(self, decision: Decision) -> None:
        phase, reason = decision.phase, decision.reason
        if (phase, reason) == self._told:
            return
        self._told = phase, reason
        routine = decision.ready or reason.code in _ROUTINE
        _say(log.info if routine else log.warning, reason, phase=phase.value)
        if decision.ready and self._announced:
            self._source.announce(reason, warning=False)
            self._announced = None
        elif not routine and (not self._announced or self._announced.code != reason.code):
            self._announce(reason)

    def warnings(self, warnings: list[Json]) -> None:
        for warning in warnings:
            if warning not in self._warnings:
                _say(log.warning, Problem(**warning))
                if not warning["code"].startswith(_SHARED):
                    self._source.announce(Problem(**warning), warning=True)
        for code in {old["code"] for old in self._warnings} - {new["code"] for new in warnings}:
            log.info("resolved", code=code)
        self._warnings = warnings

    def nodes_file(self, path: str, roster: Roster) -> None:
        if roster.nodes != self._nodes:
            self._nodes = roster.nodes
            log.info("nodes file written", path=path, nodes=list(roster.nodes))

    def addresses(self, hosts: dict[str, str]) -> None:
        if moved := {name: at for name, at in hosts.items() if self._addresses.get(name) != at}:
            log.info("slot addresses written", addresses=moved)
        self._addresses = hosts

    def _announce(self, reason: Problem) -> None:
        if not reason.code.startswith(_SHARED):
            self._announced = reason
            self._source.announce(reason, warning=True)


def _say(emit: Callable[..., object], problem: Problem, **context: str) -> None:
    emit(
        problem.cause, code=problem.code, **({"fix": problem.fix} if problem.fix else {}), **context
    )
