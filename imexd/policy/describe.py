"""What the supervisor tells the outside: its warnings, its faults and its status."""

from dataclasses import replace

from imexd.common.problem import Problem
from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex import version
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import Link, reading_of
from imexd.peers.model import GIVEN, Member, Roster
from imexd.policy.decide import FABRIC_UNREAD, Decision, pending_restart
from imexd.policy.state import Run, State
from imexd.status import verdict
from imexd.status.model import FORMAT, Cause, PeerStatus, Phase, Status
from imexd.version import VERSION

# Waits that a healthy node goes through, at its start or between Slurm jobs.
ROUTINE = (
    "fabric-unread",
    "joining",
    "no-address",
    "too-few-nodes",
    "no-nodes-file",
    "imex-starting",
    "shutdown",
)
USABLE_AFTER = 30  # how long a node that was unusable must be well before it gets its label back
_LONGEST_CATCHING_UP = 15
_FILE_NOT_APPLIED = Problem(
    "config-differs",
    "the nodes file has changed since IMEX started, and IMEX reads it only then",
    "undo the change, or restart IMEX on the whole clique once no job uses it",
)
_TLS_STALE = Problem(
    "tls-stale",
    "the TLS files have changed, and IMEX before 580 cannot reload them",
    "restart this pod between jobs, before the old certificate expires",
)


def warnings(state: State, decision: Decision) -> list[Problem]:
    """All that is wrong, besides the decision's own reason. Those with `blocks` keep jobs away."""
    found = [_about_gpus(state)]
    for part, problems in state.troubles.items():
        found += problems if state.fabric.clique or part != "devices" else ()
    found += state.view.warnings
    if run := state.run:
        found += _about_run(state, run, decision)
    reason = decision.reason
    return [
        p for p in dict.fromkeys(found) if p and (p.code, p.cause) != (reason.code, reason.cause)
    ]


def _about_gpus(state: State) -> Problem | None:
    gpus, fabric = state.gpus, state.fabric
    if not gpus:
        return FABRIC_UNREAD
    if fabric.doubt:
        return fabric.doubt
    if fabric.clique and not gpus.clique:  # the node keeps its clique through a failed reading
        return replace(gpus.finding, blocks=True)
    return gpus.warning


def _about_run(state: State, run: Run, decision: Decision) -> list[Problem | None]:
    found: list[Problem | None] = []
    if restart := pending_restart(state, run, decision.stop):
        found.append(replace(restart, blocks=True))
    if state.observing and run.outdated_since is not None:
        found.append(_FILE_NOT_APPLIED)
    if state.view.stale and run.roster.addressing != GIVEN:  # this pod is about to be stopped
        found.append(replace(state.view.wait, blocks=True))
    if run.tls_changed and not version.takes_signal(run.version):
        found.append(_TLS_STALE)
    if state.serving:
        found += [run.links.failure] if state.link_readings is None else run.links.problems()
    return found


def faults(state: State, decision: Decision, warned: list[Problem]) -> tuple[Problem, ...]:
    """What is worth an incident."""
    normal = set(ROUTINE)
    if state.time_to_ready is None:  # a rack that forms goes through these too
        normal |= {"fabric-pending", "too-few-links"}
    if decision.phase is not Phase.STOPPING:  # the change may yet be undone
        normal.add("nodes-changed")
    absences = [
        Problem("peer-absent", f"{each.node} has no pod in this clique", nodes=(each.node,))
        for each in state.view.absent
    ]
    found = [*warned, *absences] if decision.ready else [decision.reason, *warned, *absences]
    return tuple(each for each in found if each.code not in normal)


def is_steadily_usable(state: State) -> bool:
    since = state.usable_since
    return since is not None and (not state.was_unusable or state.now - since >= USABLE_AFTER)


def is_catching_up(state: State) -> bool:
    """Whether a new supervisor still awaits readings that the last one had.

    Meanwhile the pod's annotation and the Node's label stay as they are, so that an upgrade of
    the supervisor does not show as a fault.
    """
    run, unread = state.run, not state.fabric.latest
    if state.holder_lost or state.now >= state.taken_over_at + _LONGEST_CATCHING_UP:
        return False
    if not run or run.started_at > state.taken_over_at:
        return unread and not state.fabric.last_clique
    if run.stop_reason or run.answers.trouble or state.overdue_at <= state.now:
        return False
    if not state.imex_state:
        return run.answers.last_state == READY
    links = run.links
    links_unread = links.links and not links.latest and not links.failure
    return state.serving and bool(unread or links_unread or links.reconnecting)


def status(state: State, decision: Decision, warned: list[Problem], node: str, pid: int) -> Status:
    run, gpus, http = state.run, state.gpus, state.settings.http
    roster = state.members
    answering = run and decision.phase is not Phase.STOPPING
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
            "verdict": (gpus.verdict if gpus else Verdict.PENDING).value,
            "reason": (gpus.finding if gpus else FABRIC_UNREAD).cause,
            "healthy": not state.fabric.bad_readings and not _about_gpus(state),
        },
        "daemon": {
            "pid": run.pid if run else None,
            "state": (run.answers.last_state or None) if run and answering else None,
            "version": (run.version if run else state.version) or None,
            "started_at": run.started_wall if run else None,
            "nodes_digest": run.roster.digest if run else None,
            "restarts": {cause.value: state.restarts[cause] for cause in Cause.of_restarts()},
            "last_failure": state.failure.as_json() if state.failure else None,
            "import_errors": state.import_errors,
        },
        "peers": _peers(state, roster) if roster else [],
        "time_to_ready": state.time_to_ready,
        "supervisor": {"pid": pid, "version": VERSION, "restarts": state.supervisor_restarts},
        "incidents": state.incidents.entries,
        "incident_counts": dict(state.incidents.counts),
        "usable": False,
        "blockers": [warning.as_json() for warning in warned if warning.blocks],
        "line": _line(run, run.roster.me) if run else None,
        "absent": [{"slot": each.slot, "node": each.node} for each in state.view.absent],
        "terms": run.launch.terms if run else {},
        "http_port": http[1] if http else None,
        "restart_waiting_since": run.waiting_for_job_since if run else None,
        "observing": state.observing,
    }
    described["usable"] = verdict.is_usable(described, was_usable=state.usable_since is not None)
    return described


def _line(run: Run | None, member: Member) -> str | None:
    node_id = run.roster.node_id(member) if run else None
    return run.roster.nodes[node_id] if run and node_id is not None else None


def _peers(state: State, roster: Roster) -> list[PeerStatus]:
    run, readings = state.run, state.link_readings or {}
    links = run.links.links if run and readings else {}
    reconnecting = run.links.reconnecting if run and readings else set()
    slot_of = {run.roster.node_id(each): each.slot for each in roster.members} if run else {}
    peers: list[PeerStatus] = []
    for peer in roster.peers:
        seen = reading_of(peer, run.roster, readings) if run else None
        peers.append(
            {
                "slot": peer.slot,
                "node": peer.node,
                "address": peer.address,
                "link": links.get(peer, Link.UNKNOWN).value,
                "link_word": seen.word if seen else None,
                "version": (seen and seen.version) or peer.version or None,
                "line": _line(run, peer),
                "state": (seen and seen.state) or None,
                "serving": peer.serving,
                "link_back": (seen and seen.word_back) or None,
                "unlinked": [slot_of[n] for n in (seen.unlinked if seen else ()) if n in slot_of],
                "reconnecting": peer.slot in reconnecting,
            }
        )
    return peers
