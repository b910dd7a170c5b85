"""What the supervisor tells the outside: its status, its faults, and whether a job can run."""

from imexd.common.problem import Problem
from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex import version
from imexd.nvidia.imex.links import Link, reading_of
from imexd.peers.model import Member, Roster
from imexd.status import verdict
from imexd.status.digest import absence
from imexd.status.model import FORMAT, Cause, PeerStatus, Phase, Status
from imexd.supervisor.policy.decide import Decision
from imexd.supervisor.policy.state import State
from imexd.version import VERSION

# Waits that every healthy start goes through.
ROUTINE = ("fabric-unread", "joining", "imex-starting", "too-few-nodes", "no-address", "shutdown")
# A node that has been unusable must stay usable this long before jobs are sent to it again.
USABLE_AFTER = 30
_LONGEST_CATCHING_UP = 15
_CAUSES = Cause.of_restarts()
_TLS_STALE = Problem(
    "tls-stale",
    "the TLS files have changed, and IMEX before 580 cannot reload them",
    "restart this pod between jobs, before the old certificate expires",
)


def warnings(state: State, decision: Decision) -> list[Problem]:
    run, fabric = state.run, state.fabric
    found = [] if fabric.unread or not fabric.warning else [fabric.warning]
    for part, problems in state.troubles.items():
        found += problems if fabric.clique or part != "devices" else ()
    found += state.view.warnings
    if run and run.tls_changed and not version.takes_signal(run.version):
        found.append(_TLS_STALE)
    if run and run.serving:
        found += run.links.problems()
    return [each for each in dict.fromkeys(found) if each != decision.reason]


def faults(state: State, decision: Decision, warned: list[Problem]) -> tuple[Problem, ...]:
    """What is worth an incident."""
    reason = decision.reason
    # Under Slurm, a node has no nodes file between jobs.
    idle = decision.phase is Phase.WAITING_FOR_PEERS and reason.code in (
        "unreadable",
        "bad-nodes-file",
    )
    normal = decision.ready or idle or reason.code in ROUTINE
    unseen = reason.code in ("fabric-pending", "too-few-links") and state.time_to_ready is None
    others = (*warned, *(absence(member.node) for member in state.view.absent))
    return others if normal or unseen else (reason, *others)


def is_usable(state: State, decision: Decision) -> bool:
    """Whether a job can run: IMEX is ready, on a healthy fabric, and linked to most live peers."""
    run, sound = state.run, not state.fabric.warning and not state.view.stale
    return decision.phase is Phase.READY and sound and bool(run and run.links.reaches_most)


def is_steadily_usable(state: State, now: float) -> bool:
    since = state.usable_since
    return since is not None and (not state.was_unusable or now - since >= USABLE_AFTER)


def is_catching_up(state: State, now: float) -> bool:
    """Whether a new supervisor still knows less than the last, which peers must not notice."""
    run = state.run
    if now >= state.adopted_at + _LONGEST_CATCHING_UP:
        return False
    if not run or run.started_at > state.adopted_at:
        return state.fabric.unread and not state.fabric.seen
    links = run.links
    unjudged = (
        links.readings is None and not links.unknown and run.roster.peers
    ) or links.unsettled
    return not run.stop_reason and (
        not run.answer or (run.serving and bool(state.fabric.unread or unjudged))
    )


def status(
    state: State,
    decision: Decision,
    warned: list[Problem],
    node: str,
    pid: int,
    http_port: int | None,
) -> Status:
    run, roster, reading = state.run, state.roster, state.fabric.reading
    described: Status = {
        "v": FORMAT,
        "node": node,
        "phase": decision.phase.value,
        "ready": decision.ready,
        "reason": decision.reason.as_json(),
        "warnings": [warning.as_json() for warning in warned],
        "clique": state.fabric.clique,
        "slot": roster.me.slot if roster else None,
        "address": roster.me.address if roster else None,
        "addressing": roster.addressing if roster else None,
        "fabric": {
            "verdict": reading.verdict.value,
            "reason": reading.finding.cause,
            "healthy": reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)
            and not state.fabric.warning,
        },
        "daemon": {
            "pid": run.pid if run else None,
            "state": (run.state or None) if run and decision.phase is not Phase.STOPPING else None,
            "version": (run.version if run else state.version) or None,
            "started_at": run.started_wall if run else None,
            "nodes_digest": run.roster.digest if run else None,
            "restarts": {cause.value: state.restarts[cause] for cause in _CAUSES},
            "last_failure": state.failure.as_json() if state.failure else None,
            "import_errors": state.import_errors,
        },
        "peers": _peers(state),
        "time_to_ready": state.time_to_ready,
        "supervisor": {"pid": pid, "version": VERSION, "restarts": state.supervisor_restarts},
        "incidents": state.incidents.entries,
        "incident_counts": dict(state.incidents.counts),
        "usable": False,
        "blockers": [warning.as_json() for warning in warned if warning.blocks],
        "line": _line(run.roster, run.roster.me) if run else None,
        "absent": [{"slot": each.slot, "node": each.node} for each in state.view.absent],
        "terms": run.launch.terms if run else {},
        "http_port": http_port,
        "restart_waiting_since": None,
        "observing": False,
    }
    described["usable"] = verdict.is_usable(described)
    return described


def _line(launched: Roster, member: Member) -> str | None:
    node_id = launched.node_id(member)
    return None if node_id is None else launched.nodes[node_id]


def _peers(state: State) -> list[PeerStatus]:
    run = state.run
    # A daemon that does not answer, or a reading that failed, says nothing about the links.
    health = run.links if run and run.serving and not run.links.unknown else None
    peers: list[PeerStatus] = []
    for peer in state.roster.peers if state.roster else ():
        seen = reading_of(peer, run.roster, health.readings or {}) if run and health else None
        peers.append(
            {
                "slot": peer.slot,
                "node": peer.node,
                "address": peer.address,
                "link": (health.links.get(peer, Link.UNKNOWN) if health else Link.UNKNOWN).value,
                "link_word": seen.word if seen else None,
                "version": (seen and seen.version) or peer.version or None,
                "line": _line(run.roster, peer) if run else None,
                "state": (seen and seen.state) or None,
                "serving": peer.serving,
                "link_back": (seen and seen.word_back) or None,
                "unlinked": [
                    each.slot
                    for each in (run.roster.members if run and seen else ())
                    if run and seen and run.roster.node_id(each) in seen.unlinked
                ],
                "reconnecting": bool(health and peer.slot in health.unsettled),
            }
        )
    return peers
