"""The gate's verdict on a snapshot."""

import json
import socket

import pytest

from imexd.status import gate, waiting

FAILED = {"code": "links-unknown", "cause": "ctl did not finish", "fix": ""}
REFUSED = {"code": "bad-nodes-file", "cause": "nodes file /n: line 2 repeats", "fix": ""}


def snapshot(link="connected", *, fresh=True, side=(), peer=(), **status):
    """Nodes a (this one), b and c. The arguments change b."""
    peers = [
        {"slot": n, "node": name, "address": at, "link": "connected", "link_word": "CONNECTED"}
        for n, name, at in ((1, "b", "10.0.0.2"), (2, "c", "fd00::3"))
    ]
    sides = {
        str(n): {"line": f"slot-{n}", "state": "READY", "word_back": "CONNECTED"} for n in range(3)
    }
    peers[0] |= {"link": link, **dict(peer)}
    sides["1"] |= dict(side)
    own = {"node": "a", "slot": 0, "address": "10.0.0.1", "clique": "k.1", "addressing": "given"}
    own |= {"ready": True, "reason": {"code": "ready", "cause": "", "fix": ""}, "warnings": []}
    return {"v": 1, "fresh": fresh, "sides": sides, "status": own | {"peers": peers} | status}


def codes(seen, *names, addresses=None):
    verdict = gate.judge(seen, names, addresses or {})
    found = {name: problem.code for name, problem in verdict.missing.items()}
    found |= {"": verdict.problem.code} if verdict.problem else {}
    assert verdict.passed == (not found)
    return found


@pytest.mark.parametrize(
    ("seen", "code"),
    [
        (snapshot("down"), "peer-down"),
        (snapshot("unreachable"), "peer-unreachable"),
        (snapshot("version-mismatch"), "peer-version"),
        (snapshot("nodes-file-mismatch"), "peer-nodes-file"),
        (snapshot("authentication-failed"), "peer-authentication"),
        (snapshot("unknown"), "links-unknown"),
        (snapshot("a-later-word"), "links-unknown"),
        (snapshot(side={"word_back": "NEVER_CONNECTED"}), "peer-unreachable"),
        (snapshot(side={"state": "WAITING_FOR_RECOVERY"}), "peer-down"),
    ],
)
def test_a_broken_link_fails_only_those_who_need_it(seen, code):
    assert codes(seen) == codes(seen, "a", "b", "c") == {"b": code}
    assert codes(seen, "a", "c") == {}


def test_a_blocked_command_port_alone_is_no_fault():
    assert codes(snapshot(side={"state": "UNAVAILABLE", "word_back": "INVALID"})) == {}


@pytest.mark.parametrize("seen", [snapshot(fresh=False), snapshot(warnings=[FAILED])])
def test_an_old_or_failed_reading_proves_no_link(seen):
    assert codes(seen) == {"b": "links-unknown", "c": "links-unknown"}
    assert codes(seen, "a") == {}


def test_a_node_that_is_not_ready_fails_whatever_its_links():
    seen = snapshot(ready=False, reason={"code": "imex-silent", "cause": "", "fix": ""})

    assert codes(seen) == codes(seen, "a") == {"": "imex-silent"}


def test_with_a_refused_file_only_named_nodes_can_be_waited_for():
    seen = snapshot(warnings=[{"code": "tls-stale", "cause": "", "fix": ""}, REFUSED])

    assert (codes(seen), codes(seen, "b")) == ({"": "bad-nodes-file"}, {})


def test_a_node_without_a_fabric_is_linked_to_nobody():
    seen = snapshot(clique=None, slot=None, address=None, addressing=None, peers=[]) | {"sides": {}}

    assert (codes(seen), codes(seen, "a", "b")) == ({}, {"b": "not-a-member"})


@pytest.mark.parametrize("name", ["b", "B", "b.", "10.0.0.2", "slot-1", "b.rack.test", "both"])
def test_a_member_goes_by_many_names(name):
    addresses = {"b.rack.test": ["fd00::99", "10.0.0.2"], "both": ["10.0.0.2", "fd00::3"]}

    assert codes(snapshot(), name, "FD00:0::3", "slot-0", addresses=addresses) == {}
    assert codes(snapshot("down"), name, addresses=addresses) == {name: "peer-down"}


@pytest.mark.parametrize("name", ["bb", "10.0.0.22", "10.0.0.", "slot-3", "elsewhere"])
def test_any_other_name_fails(name):
    assert codes(snapshot(), name, addresses={"elsewhere": ["10.9.9.9"]}) == {name: "not-a-member"}


def test_nobody_is_called_a_stranger_while_a_members_name_does_not_resolve():
    assert codes(snapshot(peer={"address": "b"}), "10.0.0.2") == {"10.0.0.2": "links-unknown"}


def test_an_address_finds_a_member_that_the_nodes_file_lists_by_name(monkeypatch):
    asked = []

    def getaddrinfo(host, *_, **__):
        asked.append(host)
        if host != "b":
            raise socket.gaierror
        return [(0, 0, 0, "", ("10.0.0.2", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    answer = json.dumps(snapshot(peer={"address": "b"})).encode()

    assert (waiting.look(lambda _: answer, ["b", "c"], 0).passed, asked) == (True, [])
    verdict = waiting.look(lambda _: answer, ["10.0.0.2", "typo"], 0)
    assert (verdict.linked, list(verdict.missing)) == (["10.0.0.2"], ["typo"])


@pytest.mark.parametrize(
    "answer",
    [b"", b"<html>", b"[]", b'{"v":1}', b'{"v":1,"status":[]}', json.dumps(snapshot() | {"v": 2})],
)
def test_an_answer_of_another_kind_fails_closed(answer):
    assert waiting.look(lambda _: answer, [], 0).problem.code == "no-answer"
