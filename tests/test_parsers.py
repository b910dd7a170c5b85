"""Whatever a parser is fed, it gives a result or our own error."""

import contextlib
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError
from imexd.nvidia.fabric.verdict import judge
from imexd.nvidia.imex import config, ctl, failures, hosts, links
from imexd.nvidia.imex.log import DaemonLog, last_errors
from imexd.peers import saved
from imexd.peers.driver import rows
from imexd.peers.file import nodes_file as given_nodes
from imexd.peers.pods import objects
from imexd.report import domain
from imexd.sim.nvidia_smi import report

CLIQUE = "0badcafe-0001-4002-8003-00000000beef.1"
CELL = {"host": "a", "status": "CONNECTED"}
MATRIX = {
    "nodes": {"0": {"status": "READY", "version": "1.2", "connections": {"0": CELL, "1": CELL}}}
}
CLAIM = {"v": 1, "clique": "", "slot": 1, "slots": 2, "addressing": "ips", "since_ms": 5}
REPORT = {
    "v": 1,
    "at": 1,
    "phase": "ready",
    "ready": True,
    "slot": 1,
    "daemon": "READY",
    "links": {"down": "0-3,7"},
}
REPORT |= {
    "reason": {"code": "a", "cause": "b", "fix": "c"},
    "warnings": [{"code": "a"}],
    "restarts": 0,
}
MEMBER = {"slot": 0, "node": "a", "address": "127.1.1.1"}
ROSTER = {
    "addressing": "ips",
    "nodes": ["127.1.1.1"],
    "slot": 0,
    "since_ms": 1,
    "members": [MEMBER],
}

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
values = st.recursive(
    scalars,
    lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(), v, max_size=3),
    max_leaves=4,
)


@st.composite
def damaged(draw, *wholes):
    """Random bytes seldom get past a parser's first line, so spoil good input as well."""
    data = draw(st.sampled_from(wholes)).encode()
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        splice = draw(st.binary(max_size=6) | st.text(max_size=4).map(str.encode))
        data = data[:at] + splice + data[at + draw(st.integers(0, 30)) :]
    return draw(st.just(data) | st.just(data) | st.binary())


@st.composite
def mutated(draw, value):
    """The same JSON with some of its parts swapped for anything at all."""
    if draw(st.integers(0, 9)) == 9:
        return draw(values)
    if isinstance(value, dict):
        return {key: draw(mutated(item)) for key, item in value.items()}
    return [draw(mutated(item)) for item in value] if isinstance(value, list) else value


@settings(max_examples=400)
@given(
    damaged(*(report(form, "fabric", CLIQUE, "580.1", "3") for form in (["-q"], ["-q", "-x"], [])))
)
def test_nvidia_smi_output(data):
    reading = judge(data)
    assert str(reading.finding).isprintable()
    assert reading.clique is None or re.fullmatch(r"[0-9a-f-]{36}\.[0-9]+", reading.clique)


@given(damaged("# note\nLOG_LEVEL = 4\nIMEX_NODE_CONFIG_FILE={{ .IMEXDaemonNodesConfigPath }}\n"))
def test_imex_config(data):
    with contextlib.suppress(ImexdError):
        for key, value in config.parse(data, Path("config")).items():
            assert len(f"{key}={value}".splitlines()) == 1


@given(damaged("127.1.1.1\nfd00::1 # two\n\ntray-3.example\n"))
def test_nodes_file(data):
    with contextlib.suppress(ImexdError):
        nodes = list(given_nodes.parse(data, Path("nodes")))
        assert list(given_nodes.parse("\n".join(nodes).encode(), Path("nodes"))) == nodes


@given(damaged("127.0.0.1 localhost\n127.1.1.1\timexd-0123456789ab-0000\n# end"))
def test_hosts_file(data):
    names = {"imexd-0123456789ab-0000": "127.2.2.2"}
    merged = hosts.merge(data, names)
    assert merged.splitlines()[-1] == b"127.2.2.2\timexd-0123456789ab-0000"
    assert hosts.merge(merged, names) == merged


@given(st.integers(-9, 255), damaged("READY\n", "Query Status returned error code: 14"))
def test_ctl_state(status, data):
    assert ctl.interpret(status, data).state != "READY" or (status == 0 and b"R" in data)


@given(damaged(json.dumps(MATRIX)) | mutated(MATRIX).map(lambda value: json.dumps(value).encode()))
def test_ctl_matrix(data):
    with contextlib.suppress(ImexdError):
        assert all(seen.word.isprintable() for seen in links.parse(data, 0).values())


@given(st.lists(damaged("[t] [INFO] [tid 1] all is well\n"), max_size=4), st.integers(0, 60))
def test_daemon_log(noise, split):
    """Whatever came before, and wherever the pipe parts it, the last line is understood."""
    line = b"\n[t] [ERROR] [tid 1] IMEX version 580.1 failed\n"
    log = DaemonLog()
    news = [log.feed(chunk) for chunk in (*noise, line[:split], line[split:])]

    assert [each.version for each in news if each.version][-1] == "580.1"
    errors = last_errors(b"".join(noise) + line)
    problem = failures.explain(1, errors, served=True, imex="", driver="")
    assert problem.cause.endswith("its last error: IMEX version 580.1 failed")


@settings(max_examples=200)
@given(mutated(CLAIM), mutated(REPORT), st.text() | st.just("127.1.1.1"))
def test_pod_annotations(claim, status, address):
    notes = {"imexd/slot": json.dumps(claim), "imexd/status": json.dumps(status)}
    pod = {"metadata": {"name": "a", "annotations": notes}, "status": {"podIP": address}}
    parsed = objects.parse_pod(pod)
    assert not parsed.claim or 0 <= parsed.claim.slot < parsed.claim.slots
    assert re.fullmatch("[0-9a-f.:]*", parsed.address)
    for problem in domain.survey([domain.read_pod(pod, "label")])["problems"]:
        assert problem["cause"].isprintable()


@given(mutated({"v": 1, "address": "127.1.1.1", "pod_uid": "u"}), st.text(), st.text())
def test_leases(record, name, time):
    metadata = {"name": f"imexd-a-{name}", "annotations": {"imexd/lease": json.dumps(record)}}
    lease = objects.parse_lease({"metadata": metadata, "spec": {"acquireTime": time}})
    assert re.fullmatch("[0-9a-f.:]*", lease.address)


@given(st.lists(mutated({"nodeName": "a", "ipAddress": "127.1.1.1", "cliqueID": "c", "index": 1})))
def test_clique_rows(daemons):
    assert all(0 <= slot < 4 for slot in rows.read(daemons, "c", 4, "me").members)


@given(mutated({"v": 1, "pod_uid": "u", "clique": "c", "roster": ROSTER}))
def test_saved_state(tmp_path, record):
    (tmp_path / "saved").write_text(json.dumps(record))
    roster = saved.load(tmp_path / "saved").roster
    assert not roster or roster.nodes[roster.node_id(roster.me)]


@pytest.mark.parametrize("variable", [*imexd_settings.VARIABLES, "IMEX_CONFIG_OVERRIDES"])
@settings(max_examples=20)
@given(st.text() | st.from_regex(r"[0-9.:\[\]=,]{1,12}(ms|m)?", fullmatch=True))
def test_settings(variable, text):
    """Either it is taken, or the refusal is one line that says what to change."""
    refusals = []
    try:
        imexd_settings.load({variable: text})
    except ImexdError as error:
        refusals.append((error.exit_status, str(error)))
    for status, message in refusals:
        assert (status, message.isprintable()) == (2, True)
        assert re.search(f"{variable}|slots|override of IMEX config key", message)
