"""The gate's verdict: whether a job can run between this node and those named. No I/O, no clock."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from imexd.common.problem import Problem
from imexd.common.text import listed, one_line
from imexd.nvidia.imex import links
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import Link
from imexd.peers.model import GIVEN, clean_address
from imexd.status.model import PeerStatus, Status

FORMAT = 1
SOCKET_FILE, ROUTE = "gate.sock", "/links"
LONGEST_HOLD = 2  # a supervisor answers after this long, with a fresh reading or without

# What ctl shows of a node whose command port it cannot reach, which alone is no fault.
_UNSEEN = "", "UNAVAILABLE", "INVALID"
_FILE_FAULTS = "bad-nodes-file", "unreadable", "too-large"
NOT_A_MEMBER = "not-a-member"
NO_READING = Problem(
    "links-unknown",
    "the links are unknown: no fresh reading has come",
    "see whether `nvidia-imex-ctl -N` answers on this node",
)


class Side(TypedDict):
    """What the status leaves out about a member."""

    line: str  # of the nodes file
    state: str  # of its IMEX
    word_back: str  # its link to this node, in ctl's word


class Snapshot(TypedDict):
    """A supervisor's answer to the gate. Clients of other versions read it too."""

    v: int
    fresh: bool  # the links are from a reading that began after the caller did
    status: Status
    sides: dict[str, Side]  # by slot, this node's too


class Verdict(NamedTuple):
    problem: Problem | None = None  # with this node itself
    missing: Mapping[str, Problem] = {}  # by the name that the caller used
    linked: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        return not self.problem and not self.missing

    def faults(self) -> list[str]:
        whys = {"this node": self.problem} if self.problem else self.missing
        return [f"{one_line(name)}: [{why.code}] {why}" for name, why in whys.items()]


def spelling(name: str) -> str:
    return clean_address(name) or name.lower().removesuffix(".")


def _known_as(snapshot: Snapshot) -> dict[str, set[int | None]]:
    """The slots that go by each name. A node without a fabric has a name, but no slot."""
    status, slots = snapshot["status"], dict[str, set[int | None]]()
    members = [(status["slot"], status["node"], status["address"] or "")]
    members += [(peer["slot"], peer["node"], peer["address"]) for peer in status["peers"]]
    for slot, *names in members:
        side = snapshot["sides"].get(str(slot))
        for name in filter(None, [*names, side and side["line"]]):
            slots.setdefault(spelling(name), set()).add(slot)
    return slots


def to_resolve(snapshot: Snapshot, names: Iterable[str]) -> list[str]:
    """The host names whose addresses `judge` needs. A given nodes file may have some too."""
    known = _known_as(snapshot)
    if not (strangers := [name for name in map(spelling, names) if name not in known]):
        return []
    strangers += [spelling(peer["address"]) for peer in snapshot["status"]["peers"]]
    return [name for name in strangers if not clean_address(name)]


def judge(
    snapshot: Snapshot, names: Sequence[str], addresses: Mapping[str, Sequence[str]]
) -> Verdict:
    """No `names` means every member. `addresses` are those of the names from `to_resolve`."""
    status = snapshot["status"]
    if problem := _own_problem(snapshot, all_members=not names):
        return Verdict(problem)
    peers = {peer["slot"]: peer for peer in status["peers"]}
    known, wanted = _known_as(snapshot), dict[str, set[int | None]]()
    for host in known.keys() & addresses.keys():
        for address in addresses[host]:
            known.setdefault(address, set()).update(known[host])
    for name in names:
        found = [known.get(address, ()) for address in addresses.get(spelling(name), ())]
        wanted[name] = known.get(spelling(name)) or set().union(*found)
    for peer in () if names else peers.values():
        wanted.setdefault(peer["node"], set()).add(peer["slot"])
    missing, linked = {}, []
    for name, slots in wanted.items():
        others = [peers[slot] for slot in slots if slot in peers]
        if not slots:
            missing[name] = _stranger(status, name, addresses)
        elif problem := next(filter(None, (_fault(snapshot, p, name) for p in others)), None):
            missing[name] = problem
        elif others:
            linked.append(name)
    return Verdict(None, missing, linked)


def file_fault(status: Status) -> Problem | None:
    """Why a given nodes file is not the one that IMEX has."""
    for problem in (status["reason"], *status["warnings"]):
        if problem["code"] in _FILE_FAULTS and "nodes file" in problem["cause"]:
            return _problem(problem)
    return None


def _problem(given: Mapping[str, object]) -> Problem:
    return Problem(one_line(str(given["code"])), str(given["cause"]), str(given["fix"]))


def _own_problem(snapshot: Snapshot, *, all_members: bool) -> Problem | None:
    status = snapshot["status"]
    if status["ready"] is not True:
        return _problem(status["reason"])
    # Without its file, nobody knows who the members should be.
    return file_fault(status) if all_members and status["addressing"] == GIVEN else None


def _stranger(status: Status, name: str, resolved: Container[str]) -> Problem:
    hosts = [spelling(peer["address"]) for peer in status["peers"]]
    if unknown := [host for host in hosts if not clean_address(host) and host not in resolved]:
        cause = f"{name} may be a member, but no address is known for {listed(unknown)}"
        return Problem(NO_READING.code, cause, "name it as the nodes file does")
    if not status["clique"]:
        cause = f"this node has no multi-node NVLink fabric, and so no link to {name}"
        return Problem(NOT_A_MEMBER, cause, "run the job on nodes of one clique")
    fix = "check the name, and that imexd runs there in this clique; `imexd status` lists them"
    return Problem(NOT_A_MEMBER, f"{name} is not a member of clique {status['clique']}", fix)


def _fault(snapshot: Snapshot, peer: PeerStatus, name: str) -> Problem | None:
    warnings = snapshot["status"]["warnings"]
    if failed := next((each for each in warnings if each["code"] == NO_READING.code), None):
        return _problem(failed)
    if snapshot["fresh"] is not True:
        return NO_READING
    if peer["link"] != Link.CONNECTED:
        known = next((link for link in Link if link == peer["link"]), Link.UNKNOWN)
        unread = f"IMEX gives no usable state for the link to {name} ({peer['link_word']})"
        return links.fault(known, [name]) or Problem(NO_READING.code, unread, NO_READING.fix)
    side = snapshot["sides"][str(peer["slot"])]
    if side["state"] not in (READY, *_UNSEEN):
        cause = f"IMEX is {side['state']} on {name}"
        return Problem("peer-down", cause, "run `imexd status` there")
    if side["word_back"] not in ("CONNECTED", *_UNSEEN):
        cause = f"this node is linked to {name}, but the link back is {side['word_back']}"
        return Problem("peer-unreachable", cause, "run `imexd status` there")
    return None
