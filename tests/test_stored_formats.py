"""What format version 1 looks like on disk and in the cluster. These literals must always open."""

import json

from imexd.peers import saved
from imexd.peers.model import CLIQUE_LABEL, Member, Roster
from imexd.peers.pods import objects
from imexd.report import domain
from imexd.status import published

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
