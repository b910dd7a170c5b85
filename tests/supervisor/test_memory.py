"""Incidents, and the formats in which they and a running IMEX outlive a supervisor."""

import json

import pytest

from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.policy import memory
from imexd.policy.incidents import MOST_INCIDENTS, Incidents
from imexd.policy.state import State
from tests.support.policy import CRASH

# Version 1 of each. These literals must always open.
HISTORY = """{"v":1,"pod":"u","running":true,"restarts":{"hang":2},"import_errors":3,
"incidents":[{"at":10.5,"ended_at":null,"code":"imex-hung","cause":"it hung","count":2}],
"incident_counts":{"imex-hung":2}}"""
RECORD = json.loads(HISTORY) | json.loads("""{"pod":"","began_at":1.5,"version":"580.1",
"has_started":true,"failures":1,"retry_at":2,"time_to_ready":0.5,"usable_since":3,
"was_unusable":false,"clique":"c","failure":{"code":"a","cause":"b","fix":"c"},"outage":null,
"ended_by":null,"run":{"number":3,"started_at":2,"started_wall":1000,"version":"580.1",
"given_signature":"","skips_recovery":false,"state":"READY","was_ready":true,
"told":{"s0":"127.1.1.1"},"tls_changed":false,"signal_wanted":false,"tls":[],"signalled_at":4,
"signal_under_way":false,"stop_cause":null,"stop_reason":null,"gate_open":true,
"launch":{"config_path":"/c","closed_port_config_path":"/d","command_port":50005,"files":{"/c":"A=1"},
"shared_files":{},"tls_files":[],"terms":{"SERVER_PORT":"50000"},"given_nodes_file":""},
"roster":{"clique":"c","addressing":"names","nodes":["s0"],"since_ms":5,"slot":0,
"members":[{"slot":0,"node":"a","address":"127.1.1.1"}]}}}""")
MESSAGE = b"\0\0\0\x0e\0\0\0\x02is\0\0\0\x04peek"


def recalled(past, pod):
    memory.recall_history(state := State(Settings(pod_uid=pod), wall=99), past)
    return state


def test_the_holders_messages():
    buffer = bytearray(MESSAGE + MESSAGE[:-1])
    assert (wire.take(buffer), wire.take(buffer)) == ({"is": "peek"}, None)
    assert wire.pack({"is": "peek"}) == MESSAGE


def test_the_record_opens_whole_also_with_keys_of_a_later_version():
    memory.adopt(state := State(Settings(), 9), RECORD | {"later": 1})
    written = json.loads(json.dumps(memory.record(state)))
    written["restarts"] = {cause: n for cause, n in written["restarts"].items() if n}

    # 0.2 needs every key that it wrote.
    assert (written.pop("history_read"), written["incidents"][0].pop("nodes")) == (True, [])
    assert written["run"].pop("waiting_for_job_since") is None
    assert written == RECORD
    with pytest.raises(ImexdError, match="go forward to that version"):
        memory.adopt(state, {"v": 2})


def test_a_new_container_counts_the_imex_that_ended_with_the_last_and_a_new_pod_does_not():
    same, new = (recalled(json.loads(HISTORY), pod) for pod in ("u", "another"))

    assert (+same.restarts, same.import_errors) == ({"hang": 2, "crash": 1}, 3)
    assert (+new.restarts, new.import_errors) == ({}, 0)
    for state in (same, new):
        assert state.incidents.entries[0] == json.loads(HISTORY)["incidents"][0] | {"nodes": []}
        assert state.incidents.entries[1]["code"] == "imex-lost"


def test_a_damaged_history_keeps_what_can_be_read():
    good = {"at": 1, "code": "a\x1b[2J", "cause": 7}
    past = {"incidents": [None, {"at": "x"}, {"at": float("nan")}, good], "restarts": []}
    assert recalled(past, "").incidents.entries == [
        {"at": 1, "ended_at": None, "code": "a?[2J", "cause": "", "count": 1, "nodes": []}
    ]


def test_a_fault_that_flaps_is_one_incident():
    incidents = Incidents()
    for now in (*range(0, 1000, 10), 5000):
        incidents.follow([CRASH], now)
        incidents.follow([], now + 5)

    spans = [(each["at"], each["ended_at"], each["count"]) for each in incidents.entries]
    assert (spans, incidents.counts) == ([(0, 995, 100), (5000, 5005, 1)], {"imex-exited": 101})


def test_the_list_is_bounded_and_other_nodes_faults_go_first():
    incidents = Incidents()
    incidents.note(CRASH, 0)
    for number in range(200):
        incidents.note(Problem("peer-down", f"node {number}", nodes=(str(number),)), number)

    assert (len(incidents.entries), incidents.entries[0]["code"]) == (MOST_INCIDENTS, "imex-exited")
    assert incidents.entries[-1]["cause"] == "node 199"
