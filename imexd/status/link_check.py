"""The link check: a supervisor's answer on gate.sock and /links, and the verdict on it. No I/O."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.records import Json, field, versioned
from imexd.common.text import listed, one_line
from imexd.peers.model import GIVEN, clean_address
from imexd.status import verdict
from imexd.status.model import Status
from imexd.status.nodes import NO_READING, NodeState, by_name, spelling

FORMAT = 1
SOCKET_FILE, ROUTE = "gate.sock", "/links"
LONGEST_HOLD = 2  # a supervisor answers after this long, with a fresh reading or without
NOT_A_MEMBER = "not-a-member"
_FILE_FAULTS = "bad-nodes-file", "no-nodes-file"
_FILE_FAULTS_OF_0_2 = "bad-nodes-file", "unreadable", "too-large"

Addresses = Mapping[str, Sequence[str]]  # by host name, less those whose lookup gave no answer


def answer(status: Status, fresh: bool) -> bytes:
    """`fresh` says that the links are from a reading that began after the caller did."""
    # For imexd 0.2, whose status lacked these facts.
    sides = {str(status["slot"]): {"line": status["line"] or "", "state": "", "word_back": ""}}
    for peer in status["peers"]:
        line, state, back = peer["line"] or "", peer["state"] or "", peer["link_back"] or ""
        sides[str(peer["slot"])] = {"line": line, "state": state, "word_back": back}
    return json.dumps({"v": FORMAT, "fresh": fresh, "status": status, "sides": sides}).encode()


def read_answer(text: bytes) -> tuple[Json, bool] | None:
    """The status in an answer, and whether its links are fresh. If not, they are set to unknown."""
    record = versioned(text, FORMAT)
    status, fresh = field(record, "status", {}), field(record, "fresh", False)
    peers = status.get("peers")
    if not isinstance(peers, list) or any(field(peer, "slot", -1) < 0 for peer in peers):
        return None
    for member in (status, *peers):
        side = field(record, ("sides", str(member.get("slot"))), {})
        member.setdefault("line", side.get("line"))
        if member is not status:
            member.setdefault("state", side.get("state"))
            member.setdefault("link_back", side.get("word_back"))
            member |= {} if fresh else {"link": "unknown"}
    return status, fresh


class Verdict(NamedTuple):
    problem: Problem | None = None  # with this node itself
    missing: Mapping[str, Problem] = {}  # by the name that the caller used
    linked: Sequence[str] = ()
    warnings: Sequence[Problem] = ()  # what stops no job, and what could not be checked
    awaits_reading: bool = False  # the fresh reading that was asked for is still to come

    @property
    def passed(self) -> bool:
        return not self.problem and not self.missing

    def faults(self) -> list[str]:
        whys = {"this node": self.problem} if self.problem else self.missing
        return [f"{one_line(name)}: [{why.code}] {why}" for name, why in whys.items()]

    def notes(self) -> list[str]:
        """The warnings, with one line for all nodes that have the same."""
        alike: dict[Problem, list[str]] = {}
        for warning in self.warnings:
            alike.setdefault(replace(warning, nodes=()), []).extend(warning.nodes)
        return [f"{listed(names)}: [{why.code}] {why}" for why, names in alike.items()]


def hosts_to_resolve(members: Sequence[NodeState], names: Sequence[str]) -> list[str]:
    """None if each name is a member's. Otherwise also those that a given nodes file may have."""
    known = by_name(members, {})
    strangers = [name for name in map(spelling, names) if name not in known]
    hosts = [*strangers, *(spelling(member.address) for member in members if strangers)]
    return [host for host in hosts if host and not clean_address(host)]


def stranger(members: Sequence[NodeState], name: str, addresses: Addresses) -> Problem:
    """Why a name fits no member. A failed lookup leaves that open."""
    hosts = [spelling(peer.address) for peer in members[1:]]
    unknown = [host for host in hosts if not clean_address(host) and not addresses.get(host)]
    if not clean_address(name) and spelling(name) not in addresses:
        unknown.insert(0, name)
    if unknown and members[1:]:
        cause = f"{name} may be a member, but no address is known for {listed(unknown)}"
        fix = "check the name server, or name it as the nodes file does"
        return Problem(NO_READING.code, cause, fix, (name,), True)
    if not (clique := members[0].clique):
        cause = f"this node has no multi-node NVLink fabric, and so no link to {name}"
        return Problem(NOT_A_MEMBER, cause, "run the job on nodes of one clique", (name,), True)
    fix = "check the name, and that imexd runs there in this clique; `imexd status` lists them"
    return Problem(NOT_A_MEMBER, f"{name} is not a member of clique {clique}", fix, (name,), True)


def _blocker(nodes: Sequence[NodeState]) -> Problem | None:
    return next((problem for problem in verdict.judge(nodes) if problem.blocks), None)


def own_problem(status: Json, own: NodeState, *, all_members: bool) -> Problem | None:
    """What keeps a job off this node, whatever its peers say."""
    problem = _blocker([own])
    if not problem and all_members and status.get("addressing") == GIVEN:
        # Without its file, nobody knows who the members should be.
        codes = _FILE_FAULTS if "blockers" in status else _FILE_FAULTS_OF_0_2
        return next((each for each in own.problems if each.code in codes), None)
    return problem


def check(members: Sequence[NodeState], names: Sequence[str], addresses: Addresses) -> Verdict:
    """For a job on the first member and those named. No `names` means every member."""
    own, known = members[0], by_name(members, addresses)
    wanted = {name: known.get(spelling(name), []) for name in names}
    missing, job = {}, {own.name: own}
    for name, nodes in (wanted or {peer.name: [peer] for peer in members[1:]}).items():
        peers = [node for node in nodes if node is not own]
        if problem := _blocker([own, *peers]) if nodes else stranger(members, name, addresses):
            missing[name] = problem
        elif peers:
            wanted[name] = peers
            job |= {peer.name: peer for peer in peers}
    # Each of these fits this node. They must also fit each other.
    found = verdict.judge(list(job.values()))
    blamed = {name: each for each in found if each.blocks for name in each.nodes}
    linked = []
    for name, nodes in wanted.items():
        if name not in missing and any(node is not own for node in nodes):
            if problem := next((blamed[n.name] for n in nodes if n.name in blamed), None):
                missing[name] = problem
            else:
                linked.append(name)
    return Verdict(blamed.get(own.name), missing, linked, [p for p in found if not p.blocks])
