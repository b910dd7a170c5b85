"""Put what the supervisor knows into the status that everything else reports from."""

import os
import time

from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex.links import Link, reading_of
from imexd.problem import Problem
from imexd.records import Json
from imexd.settings import Settings
from imexd.status.model import FORMAT, Cause
from imexd.supervisor.policy.decide import Decision
from imexd.supervisor.policy.state import Node


class Describer:
    def __init__(self, settings: Settings, started_at: float) -> None:
        self._settings, self._started_at = settings, started_at
        self._name = settings.node_name or os.uname().nodename
        self._wall_offset = time.time() - time.monotonic()
        self._time_to_ready: float | None = None

    def status(self, node: Node, decision: Decision, pid: int | None, own: list[Problem]) -> Json:
        """`own` are the warnings that come from carrying the decisions out."""
        if decision.ready and self._time_to_ready is None:
            self._time_to_ready = round(time.monotonic() - self._started_at, 3)
        run, roster, reading = node.run, node.roster, node.fabric.reading
        warnings = [node.fabric.warning, *own, *node.view.warnings]
        if run and run.serving:
            warnings += run.links.problems()
        return {
            "v": FORMAT,
            "node": self._name,
            "phase": decision.phase.value,
            "ready": decision.ready,
            "reason": decision.reason.as_json(),
            "warnings": [warning.as_json() for warning in warnings if warning],
            "clique": node.fabric.clique,
            "slot": roster.me.slot if roster else None,
            "address": roster.me.address if roster else None,
            "addressing": roster.addressing if roster else None,
            "fabric": {
                "verdict": reading.verdict.value,
                "reason": reading.finding.cause,
                "healthy": reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)
                and not reading.degraded,
            },
            "daemon": {
                "pid": pid if run else None,
                "state": (run.state or None) if run and not run.stop_cause else None,
                "version": node.version or None,
                "started_at": round(run.started_at + self._wall_offset, 3) if run else None,
                "nodes_digest": run.roster.digest if run else None,
                "restarts": {cause.value: node.restarts[cause] for cause in Cause.of_restarts()},
                "last_failure": node.failure.as_json() if node.failure else None,
            },
            "peers": _peers(node),
            "time_to_ready": self._time_to_ready,
        }


def _peers(node: Node) -> list[Json]:
    run = node.run
    # A daemon that does not answer, or a reading that failed, says nothing about the links.
    health = run.links if run and run.serving and not run.links.unknown else None
    peers = []
    for peer in node.roster.peers if node.roster else ():
        seen = reading_of(peer, run.roster, health.readings or {}) if run and health else None
        peers.append(
            {
                "slot": peer.slot,
                "node": peer.node,
                "address": peer.address,
                "link": (health.links.get(peer, Link.UNKNOWN) if health else Link.UNKNOWN).value,
                "link_word": seen.word if seen else None,
                "version": (seen and seen.version) or peer.version or None,
            }
        )
    return peers
