"""From a supervisor's answer, as imexd 0.2 gives it, to the verdict of `imexd wait`."""

import json
import socket
import threading
import time

import pytest

from imexd.status import waiting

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


@pytest.fixture(autouse=True)
def dns(monkeypatch):
    """Name -> its addresses, or a function that gives them."""
    table = {}

    def getaddrinfo(host, *_, **__):
        if host not in table:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        found = table[host]() if callable(table[host]) else table[host]
        return [(0, 0, 0, "", (address, 0)) for address in found]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return table


def codes(seen, *names, deadline=0):
    verdict = waiting.look(lambda _: json.dumps(seen).encode(), names, 0, deadline)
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


@pytest.mark.parametrize("seen", [snapshot(fresh=False), snapshot(fresh=False, warnings=[FAILED])])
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
    seen = snapshot(
        phase="no-fabric", clique=None, slot=None, address=None, addressing=None, peers=[]
    ) | {"sides": {}}

    assert (codes(seen), codes(seen, "a", "b")) == ({}, {"b": "not-a-member"})


@pytest.mark.parametrize("name", ["b", "B", "b.", "10.0.0.2", "slot-1", "b.rack.test", "both"])
def test_a_member_goes_by_many_names(name, dns):
    dns |= {"b.rack.test": ["fd00::99", "10.0.0.2"], "both": ["10.0.0.2", "fd00::3"]}

    assert codes(snapshot(), name, "FD00:0::3", "slot-0") == {}
    assert codes(snapshot("down"), name) == {name: "peer-down"}


@pytest.mark.parametrize("name", ["bb", "10.0.0.22", "10.0.0.", "slot-3", "elsewhere"])
def test_any_other_name_fails(name, dns):
    dns["elsewhere"] = ["10.9.9.9"]
    assert codes(snapshot(), name) == {name: "not-a-member"}


def test_nobody_is_called_a_stranger_while_a_members_name_does_not_resolve():
    assert codes(snapshot(peer={"address": "b"}), "10.0.0.2") == {"10.0.0.2": "links-unknown"}


def test_an_address_finds_a_member_that_the_nodes_file_lists_by_name(dns):
    dns["b"] = ["10.0.0.2"]
    assert codes(snapshot(peer={"address": "b"}), "10.0.0.2", "typo") == {"typo": "not-a-member"}


def test_names_are_looked_up_side_by_side_and_until_the_deadline(dns, monkeypatch):
    monkeypatch.setattr(waiting, "_PATIENCE", 1)
    names, all_asked = [f"b{n}" for n in range(18)], threading.Barrier(18)

    def slowly():
        all_asked.wait(30)
        time.sleep(1.2)
        return ["10.0.0.2"]

    dns |= dict.fromkeys(names, slowly)
    assert codes(snapshot(), *names, deadline=time.monotonic() + 60) == {}


def test_a_name_server_that_fails_makes_nobody_a_stranger(dns):
    def fail():
        raise socket.gaierror(socket.EAI_AGAIN, "try again")

    dns["b.rack.test"] = fail
    assert codes(snapshot(), "b.rack.test") == {"b.rack.test": "links-unknown"}


def test_a_lost_gpu_blocks_although_0_2_calls_it_only_a_warning():
    lost = {"code": "fabric-failed", "cause": "GPU is lost", "fix": ""}
    assert codes(snapshot(warnings=[lost]), "b") == {"": "fabric-failed"}


@pytest.mark.parametrize(
    "answer",
    [b"", b"<html>", b"[]", b'{"v":1}', b'{"v":1,"status":[]}', json.dumps(snapshot() | {"v": 2})],
)
def test_an_answer_of_another_kind_fails_closed(answer):
    assert waiting.look(lambda _: answer, [], 0).problem.code == "no-answer"
