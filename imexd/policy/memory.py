"""What outlives a supervisor: the record that the holder keeps for the next, and history.json.

Earlier and later releases read both. So no key may go or change its meaning, and a new one must
be optional.
"""

import math
from collections import Counter

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, field
from imexd.common.text import one_line
from imexd.nvidia.imex import version
from imexd.peers.model import Candidate, View
from imexd.peers.roster_json import roster_from_json, roster_to_json
from imexd.policy.incidents import MOST_INCIDENTS
from imexd.policy.state import Launch, Question, Run, State
from imexd.status.model import Cause, Incident

FORMAT = 1

# Attributes that are stored as they are, under their own names.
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
    "number",
    "started_at",
    "started_wall",
    "version",
    "given_signature",
    "skips_recovery",
    "was_ready",
    "told",
    "tls_changed",
    "signal_wanted",
    "signal_under_way",
)


def history(state: State) -> Json:
    return {
        "v": FORMAT,
        "pod": state.settings.pod_identity,
        "running": bool(state.run) and not state.closing and not state.observing,
        "restarts": {cause.value: n for cause, n in state.restarts.items()},
        "import_errors": state.import_errors,
        "incidents": state.incidents.entries,
        "incident_counts": dict(state.incidents.counts),
    }


def recall_history(state: State, past: Json) -> None:
    """For a supervisor whose holder is new too: after a new container or pod, or a reboot."""
    pod, was_running = state.settings.pod_identity, field(past, "running", False)
    same_pod = field(past, "pod", "") == pod
    # IMEX's start does not wait for this file, so there may be new incidents already.
    state.incidents.entries = (_incidents(past) + state.incidents.entries)[-MOST_INCIDENTS:]
    state.history_read = True
    if same_pod and (was_running or pod):
        _add_counters(state, past)
    if was_running:
        where = ("its container" if same_pod else "its pod") if pod else "its holder"
        cause = f"IMEX had ended with {where}, or with the node, when imexd came back"
        state.incidents.note(Problem("imex-lost", cause), state.wall)
        state.restarts[Cause.CRASH] += same_pod


def record(state: State) -> Json:
    """All that the next supervisor needs to carry on, even with no API server."""
    return {
        **history(state),
        **{name: getattr(state, name) for name in _STATE_VALUES},
        "history_read": state.history_read,
        "clique": state.fabric.last_clique,
        "failure": state.failure and state.failure.as_json(),
        "outage": state.outage and state.outage.as_json(),
        "ended_by": state.ended_by,
        "run": state.run and _run_record(state.run, state.now),
    }


def _run_record(run: Run, now: float) -> Json:
    return {
        **{name: getattr(run, name) for name in _RUN_VALUES},
        "launch": run.launch._asdict(),
        "roster": roster_to_json(run.roster),
        "state": run.answers.last_state,
        "tls": list(run.tls),
        "signalled_at": run.signalled_at if run.signalled_at > -math.inf else None,
        "stop_cause": run.stop_cause,
        "stop_reason": run.stop_reason and run.stop_reason.as_json(),
        "waiting_for_job_since": run.waiting_for_job_since,
        "gate_open": now < run.links.enough_until(run.links_max_age),  # only 0.2 reads it
    }


def adopt(state: State, kept: Json) -> None:
    """Carry on from the last supervisor's record. No reading is taken over: each is made anew."""
    if kept["v"] != FORMAT:
        raise ImexdError(
            "record-too-new",
            f"the running IMEX was started by a later imexd, whose record has format {kept['v']}",
            "go forward to that version again, or drain the node and restart imexd whole",
        )
    for name in _STATE_VALUES:
        setattr(state, name, kept[name])
    _add_counters(state, kept)
    state.incidents.entries, state.history_read = _incidents(kept), kept.get("history_read", True)
    state.failure, state.outage = _problem(kept["failure"]), _problem(kept["outage"])
    state.failing_since = state.now if state.failure else None
    state.ended_by, state.taken_over_at = _cause(kept["ended_by"]), state.now
    state.fabric.last_clique = kept["clique"]
    if not kept["run"]:
        return
    run = state.run = _run(kept["run"])
    state.last_run, roster = run.number, run.roster
    if run.stop_cause in (Cause.CLIQUE, Cause.SLOT, Cause.NODES):
        return  # that roster is no longer good, so the next IMEX must wait for a new one
    state.fabric.clique = state.fabric.last_clique = roster.clique
    state.candidate = Candidate(roster.clique, None, version.takes_names(run.version))
    state.view = View(roster, given_signature=run.given_signature)
    state.due[Question.STATE] = state.asked_for_fresh_at = run.answers.state_since = state.now
    run.links.update(roster, roster, run.version, state.now)


def _run(kept: Json) -> Run:
    roster = roster_from_json(kept["roster"])
    assert roster
    launch = Launch(*(kept["launch"][name] for name in Launch._fields))
    run = Run(launch=launch, roster=roster, **{name: kept[name] for name in _RUN_VALUES})
    run.answers.last_state = kept["state"]
    run.tls, run.signalled_at = tuple(kept["tls"]), kept["signalled_at"] or -math.inf
    run.stop_cause, run.stop_reason = _cause(kept["stop_cause"]), _problem(kept["stop_reason"])
    run.waiting_for_job_since = kept.get("waiting_for_job_since")
    return run


def _cause(name: object) -> Cause | None:
    """One that only a later release knows counts as a crash."""
    return next((cause for cause in Cause if cause == name), Cause.CRASH) if name else None


def _problem(kept: Json | None) -> Problem | None:
    return Problem(kept["code"], kept["cause"], kept["fix"]) if kept else None


def _add_counters(state: State, past: Json) -> None:
    state.restarts += Counter({c: field(past, ("restarts", c), 0) for c in Cause.of_restarts()})
    state.import_errors += field(past, "import_errors", 0)
    for code in field(past, "incident_counts", {}):
        state.incidents.counts[one_line(code, 40)] += field(past, ("incident_counts", code), 0)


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
        for entry in field(past, "incidents", [])[-MOST_INCIDENTS:]
        if isinstance(entry, dict) and (at := _time(entry, "at")) is not None
    ]
