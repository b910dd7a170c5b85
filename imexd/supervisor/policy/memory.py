"""What outlives a supervisor: the record that the holder keeps, and the history file.

Both are read by earlier and later versions. So keys may be added, and none may change its meaning.
"""

import math
from collections import Counter

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, field
from imexd.common.text import one_line
from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.imex import version
from imexd.peers.model import GIVEN, Candidate, View
from imexd.peers.roster_json import roster_from_json, roster_to_json
from imexd.status.model import Cause, Incident
from imexd.supervisor.policy.events import Question
from imexd.supervisor.policy.incidents import MOST, Incidents
from imexd.supervisor.policy.launch import Launch
from imexd.supervisor.policy.state import Run, State

FORMAT = 1

_STATE_VALUES = (
    "began_at",
    "version",
    "has_started",
    "failures",
    "retry_at",
    "time_to_ready",
    "usable_since",
    "was_unusable",
)
_RUN_VALUES = (
    "given_signature",
    "skips_recovery",
    "state",
    "was_ready",
    "told",
    "tls_changed",
    "signal_wanted",
    "signal_under_way",
)
_RUN_ARGUMENTS = "started_at", "started_wall", "version"


def history(state: State, pod: str) -> Json:
    return {
        "v": FORMAT,
        "pod": pod,
        "running": bool(state.run) and not state.closing,
        "restarts": {cause.value: n for cause, n in state.restarts.items()},
        "import_errors": state.import_errors,
        "incidents": state.incidents.entries,
        "incident_counts": dict(state.incidents.counts),
    }


def recall_history(state: State, past: Json, pod: str, wall: float) -> None:
    """For a supervisor whose holder is new too: after a new container or pod, or a reboot."""
    running, same_pod = field(past, "running", False), field(past, "pod", "") == pod
    state.incidents = Incidents(_incidents(past))
    if same_pod and (running or pod):
        _recall_counters(state, past)
    if running:
        where = ("its container" if same_pod else "its pod") if pod else "its holder"
        cause = f"IMEX had ended with {where}, or with the node, when imexd came back"
        state.incidents.note(Problem("imex-lost", cause), wall)
        state.ended_by = Cause.CRASH if same_pod else None


def record(state: State) -> Json:
    """All that the next supervisor needs to carry on, with no API server."""
    return {
        **history(state, ""),
        **{name: getattr(state, name) for name in _STATE_VALUES},
        "clique": state.fabric.seen,
        "failure": state.failure and state.failure.as_json(),
        "outage": state.outage and state.outage.as_json(),
        "ended_by": state.ended_by,
        "run": state.run and _run_record(state.run),
    }


def _run_record(run: Run) -> Json:
    return {
        **{name: getattr(run, name) for name in ("number", *_RUN_ARGUMENTS, *_RUN_VALUES)},
        "launch": run.launch._asdict(),
        "roster": roster_to_json(run.roster),
        "tls": list(run.tls),
        "signalled_at": run.signalled_at if run.signalled_at > -math.inf else None,
        "stop_cause": run.stop_cause,
        "stop_reason": run.stop_reason and run.stop_reason.as_json(),
        "gate_open": run.links.gate_open,
    }


def adopt(state: State, kept: Json, now: float) -> None:
    """Carry on from the last supervisor's record. What it knew stands until we know better."""
    if kept["v"] != FORMAT:
        raise ImexdError(
            "record-too-new",
            f"the running IMEX was started by a later imexd, whose record has format {kept['v']}",
            "go forward to that version again, or drain the node and restart imexd whole",
        )
    for name in _STATE_VALUES:
        setattr(state, name, kept[name])
    _recall_counters(state, kept)
    state.incidents.entries, state.adopted_at = _incidents(kept), now
    state.failure, state.outage = _problem(kept["failure"]), _problem(kept["outage"])
    state.failing_since = now if state.failure else None
    state.ended_by = _cause(kept["ended_by"])
    state.fabric = FabricHistory(state.fabric.expected, kept["clique"])
    if not kept["run"]:
        return
    run = state.run = _run(kept["run"])
    state.last_run, roster = run.number, run.roster
    if run.stop_cause in (Cause.CLIQUE, Cause.SLOT, Cause.NODES):
        return  # its place is gone, so the next daemon must wait for a new one
    state.fabric = FabricHistory(state.fabric.expected, roster.clique, roster.clique)
    state.candidate = Candidate(roster.clique, None, version.takes_names(run.version))
    # A given file may have changed unseen, and is read in a moment.
    state.view = View(roster, given_signature=run.given_signature, stale=roster.addressing == GIVEN)
    state.due[Question.STATE] = now
    run.state_since = now
    run.links.update(roster, roster, run.version, now)


def _run(kept: Json) -> Run:
    roster = roster_from_json(kept["roster"])
    assert roster
    launch = Launch(*(kept["launch"][name] for name in Launch._fields))
    run = Run(kept["number"], launch, roster, *(kept[name] for name in _RUN_ARGUMENTS))
    for name in _RUN_VALUES:
        setattr(run, name, kept[name])
    run.tls, run.signalled_at = tuple(kept["tls"]), kept["signalled_at"] or -math.inf
    run.stop_cause, run.stop_reason = _cause(kept["stop_cause"]), _problem(kept["stop_reason"])
    run.links.gate_open = kept["gate_open"]
    return run


def _cause(name: object) -> Cause | None:
    return next((cause for cause in Cause if cause == name), Cause.CRASH) if name else None


def _problem(kept: Json | None) -> Problem | None:
    return Problem(kept["code"], kept["cause"], kept["fix"]) if kept else None


def _recall_counters(state: State, past: Json) -> None:
    state.restarts = Counter({c: field(past, ("restarts", c), 0) for c in Cause.of_restarts()})
    state.import_errors = field(past, "import_errors", 0)
    for code in field(past, "incident_counts", {}):
        state.incidents.counts[one_line(code, 40)] = field(past, ("incident_counts", code), 0)


def _time(entry: Json, key: str) -> float | None:
    value = entry.get(key)
    return float(value) if isinstance(value, int | float) and 0 <= value < 2**37 else None


def _incidents(past: Json) -> list[Incident]:
    """Entries that a person or a crash has damaged are left out."""
    return [
        Incident(
            at=at,
            ended_at=_time(entry, "ended_at"),
            code=one_line(field(entry, "code", ""), 40),
            cause=one_line(field(entry, "cause", "")),
            count=field(entry, "count", 1),
            nodes=[one_line(str(node)) for node in field(entry, "nodes", [])],
        )
        for entry in field(past, "incidents", [])[-MOST:]
        if isinstance(entry, dict) and (at := _time(entry, "at")) is not None
    ]
