"""What the releases stored, on disk and in the cluster. It must always open.

The files in stored/ are what 0.1 and 0.2 wrote in one rack, after a crash of IMEX under 0.2. Only
their folders' names have been changed. Never regenerate them.
"""

import json
from pathlib import Path

import pytest

from imexd.cli.status import show
from imexd.common.settings import Settings
from imexd.peers import saved
from imexd.peers.model import CLIQUE_LABEL, Member, Roster
from imexd.peers.pods import objects
from imexd.policy import memory
from imexd.policy.state import State
from imexd.report import domain
from imexd.status import link_check, nodes, published
from tests.support.policy import Node

SAVED = """{"v": 1, "pod_uid": "u", "clique": "c.1", "roster": {"addressing": "ips",
"nodes": ["127.1.1.1", "127.1.1.2"], "since_ms": 1500, "slot": 4, "members": [
{"slot": 2, "node": "a", "address": "127.1.1.1"},
{"slot": 4, "node": "b", "address": "127.1.1.2"}]}}"""
CLAIM = '{"v":1,"clique":"c.1","slot":4,"slots":18,"addressing":"names","since_ms":1500}'
LEASE = '{"v":1,"address":"127.1.1.2","pod_uid":"u"}'
STATUS = """{"v":1,"at":9,"phase":"ready","ready":true,
"reason":{"code":"ready","cause":"ok","fix":""},
"slot":4,"warnings":[],"daemon":"READY","version":"580.95.05","nodes_digest":"0a0b0c0d",
"restarts":2,"links":{"connected":"0-1,3","down":"2"}}"""


def resource(name, **annotations):
    notes = {f"imexd/{key}": text for key, text in annotations.items()}
    return {"metadata": {"name": name, "labels": {CLIQUE_LABEL: "c.1"}, "annotations": notes}}


def test_saved_state(tmp_path):
    (path := tmp_path / "saved.json").write_text(SAVED)
    me, peer = Member(4, "b", "127.1.1.2"), Member(2, "a", "127.1.1.1")
    roster = Roster("c.1", "ips", ("127.1.1.1", "127.1.1.2"), me, (peer,), 1.5)

    assert saved.load(path) == saved.Saved("u", "c.1", roster)
    saved.store(path, saved.load(path))
    assert json.loads(path.read_text()) == json.loads(SAVED)


def test_slot_annotation():
    claim = objects.parse_pod(resource("pod", slot=CLAIM)).claim
    assert (claim, claim.annotation("c.1")) == (objects.Claim(4, 18, "names", 1.5), CLAIM)


def test_lease_and_its_name():
    name = objects.slot_name(objects.slot_name_prefix("domain", "c.1"), 4)
    lease = objects.parse_lease({**resource(name, lease=LEASE), "spec": {"holderIdentity": "b"}})

    assert name == "imexd-b7fa968c0173-0004"
    assert lease == objects.Lease(4, "b", "127.1.1.2", "u")
    assert objects.lease_body(lease, {})["metadata"]["annotations"] == {"imexd/lease": LEASE}


def test_status_annotation():
    node = domain.read_pod(resource("pod", status=STATUS), "label")

    assert (node.phase, node.slot, node.restarts) == ("ready", 4, 2)
    assert (node.pod.serving, node.pod.version, node.pod.nodes_digest) == (
        True,
        "580.95.05",
        "0a0b0c0d",
    )
    assert published.links_of(json.loads(STATUS)) == {
        0: "connected",
        1: "connected",
        2: "down",
        3: "connected",
    }


def stored(release, name):
    return Path(__file__).with_name("stored").joinpath(release, f"{name}.json").read_text()


def shape(value):
    """Every key, however deep, with its type. A later release may only add to these."""
    if isinstance(value, list):
        return {f"[]{path}" for item in value for path in shape(item)}
    if isinstance(value, dict):
        return {f".{key}{path}" for key, item in value.items() for path in ("", *shape(item))}
    kind = {int: float}.get(type(value), type(value))
    return set() if value is None else {f": {kind.__name__}"}


each_release = pytest.mark.parametrize("release", ["0.1", "0.2"])


@each_release
def test_a_releases_saved_state_claim_and_lease_are_written_back_as_they_were(release, tmp_path):
    (path := tmp_path / "saved.json").write_text(stored(release, "saved"))
    saved.store(path, kept := saved.load(path))
    assert json.loads(path.read_text()) == json.loads(stored(release, "saved"))

    claim = objects.parse_claim(text := stored(release, "slot-annotation").strip())
    assert (claim.slot, claim.annotation(kept.clique)) == (kept.roster.me.slot, text)

    lease = json.loads(stored(release, "lease"))
    body = objects.lease_body(objects.parse_lease(lease), {})
    assert body["metadata"]["annotations"] == lease["metadata"]["annotations"]
    assert body["spec"]["holderIdentity"] == kept.roster.me.node


@each_release
def test_a_releases_status_and_annotation_say_that_it_is_ready_and_linked(release):
    status = json.loads(stored(release, "status"))
    annotated = domain.read_pod(resource("pod", status=stored(release, "status-annotation")), "")

    for node in nodes.from_status(status), annotated:
        assert (node.ready, node.problems, node.slot) == (True, [], status["slot"])
        assert node.links == {1 - status["slot"]: "connected"}
        assert node.restarts == {"0.1": 0, "0.2": 1}[release]


def test_the_status_of_0_2_is_shown_and_its_link_answer_passes(capsys):
    assert show(json.loads(stored("0.2", "status")), as_json=False) == 0
    assert "killed by SIGKILL" in capsys.readouterr().out

    status, fresh = link_check.read_answer(stored("0.2", "links-answer").encode())
    verdict = link_check.check(nodes.members_of(status, {}), ["imexd-92c83a2db9ef-0001"], {})
    assert (fresh, verdict.passed, len(verdict.linked)) == (True, True, 1)


def test_the_history_of_0_2_opens_whole():
    past = json.loads(stored("0.2", "history")) | {"running": False}
    memory.recall_history(state := State(Settings(pod_uid=past["pod"])), past)

    past["incidents"][0]["nodes"] = []
    assert memory.history(state).items() >= past.items()


def test_the_holders_record_of_0_2_is_handed_on_whole():
    kept = json.loads(stored("0.2", "holder-record"))
    memory.adopt(state := State(Settings()), kept)
    again = json.loads(json.dumps(memory.record(state)))

    kept["incidents"][0]["nodes"] = []
    run = kept.pop("run") | {"gate_open": False}  # a reading, which each supervisor makes anew
    assert again.items() >= kept.items()
    assert again["run"].items() >= run.items()


@each_release
def test_todays_status_and_annotation_have_all_that_a_release_reads(release):
    node = Node(peers=1)
    node.read_links(2, connected=1)
    node.end(3)
    node.report()
    node.start(4)
    node.state.run.pid = 9
    node.read_links(5, connected=1)
    node.report()  # which ends the incident
    status = node.report()
    status["peers"][0]["version"] = "580.1"

    assert shape(json.loads(stored(release, "status"))) <= shape(status)
    annotation = json.loads(stored(release, "status-annotation"))
    del annotation["v"], annotation["at"]  # the writer adds them
    annotation.pop("terms", None)  # whichever keys the config has
    assert shape(annotation) <= shape(published.from_status(status))
