"""What is known of a node, in the one shape that verdict.py judges, whoever reported it.

The readers take JSON of any imexd release, and treat a field of the wrong type as missing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as default

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.text import one_line
from imexd.nvidia.imex import version
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import Link
from imexd.peers.model import clean_address
from imexd.status import digest, published
from imexd.status.model import Incident, Phase

NO_REPORT, SILENT = "no-report", "silent"  # phases that a node cannot report of itself
NO_READING = Problem(
    "links-unknown",
    "the links are unknown: no fresh reading has come",
    "see whether `nvidia-imex-ctl -N -j` answers there",
    blocks=True,
)
_DOWN = Problem(
    "peer-down",
    "IMEX is not running or not answering there",
    "run `imexd status` there; if that says ready, check the network between the nodes",
    blocks=True,
)
_NO_COMMAND_PORT = Problem(
    NO_READING.code,
    "IMEX is linked there, but does not answer this node's ctl",
    "run `imexd status` there; if that says ready, open IMEX_CMD_PORT between the nodes",
)
# What ctl shows of a node whose command port it cannot reach. That alone stops no job.
_UNSEEN = "", "UNAVAILABLE", "INVALID"
_REFUSALS = Link.VERSION, Link.AUTHENTICATION, Link.NODES_FILE
_LINKS = {link.value: link for link in Link}
# imexd 0.1 and 0.2 do not say which of their warnings block a job.
_BLOCKING_IN_OLD_RELEASES = "fabric-", "smi-", "gpu-", "channel-"
# Warnings about other nodes. Whether they matter depends on the job, so the links are judged.
_ABOUT_PEERS = "peer-", "cut-off"


@dataclass
class NodeState:
    name: str
    phase: str = NO_REPORT
    ready: bool = False
    imex_up: bool = False  # if not, one of `problems` says why, and that explains its lost links
    problems: list[Problem] = default(default_factory=list)  # its own
    clique: str | None = None  # None if unknown, and "" without a fabric
    domain: str = ""
    slot: int | None = None
    links: dict[int, Link] = default(default_factory=dict)  # by the peer's slot
    reads_links: bool = False  # it reads its links itself, so one that it leaves out is unknown
    terms: dict[str, str] = default(default_factory=dict)  # settings on which a clique must agree
    unchecked: str = ""  # why its GPUs and channel could not be looked at
    address: str = ""
    aliases: tuple[str, ...] = ()
    version: str = ""  # of IMEX
    imexd: str = ""
    restarts: int | None = None
    incidents: list[Incident] = default(default_factory=list)

    def link_to(self, other: "NodeState") -> Link | None:
        """None if this node has no way to tell."""
        if other.slot is None:
            return None
        return self.links.get(other.slot, Link.UNKNOWN if self.reads_links else None)


def text(record: object, path: str, limit: int = 253) -> str:
    return one_line(field(record, path, ""), limit)


def texts(record: object, path: str) -> dict[str, str]:
    pairs = field(record, path, {}).items()
    return {one_line(key, 60): one_line(value) for key, value in pairs if isinstance(value, str)}


def slot_of(record: object) -> int | None:
    return slot if (slot := field(record, "slot", -1)) >= 0 else None


def read_problem(record: object, *, blocks: bool) -> Problem:
    cause, fix = field(record, "cause", ""), field(record, "fix", "")
    return Problem(text(record, "code", 40), cause, fix, blocks=blocks)


def _read_shared_keys(name: str, report: Json) -> NodeState:
    """The keys that a status and a pod's annotation have in common."""
    ready = field(report, "ready", False)
    blocking = {text(each, "code", 40) for each in field(report, "blockers", [])}
    problems = [] if ready else [read_problem(report.get("reason"), blocks=True)]
    for warning in field(report, "warnings", []):
        code = text(warning, "code", 40)
        guessed = "blockers" not in report and code.startswith(_BLOCKING_IN_OLD_RELEASES)
        if not code.startswith(_ABOUT_PEERS):
            problems.append(read_problem(warning, blocks=guessed or code in blocking))
    phase = text(report, "phase", 40) or "unknown"
    terms = texts(report, "terms")
    return NodeState(name, phase, ready, ready, problems, slot=slot_of(report), terms=terms)


def from_annotation(name: str, report: Json) -> NodeState:
    """The inverse of published.from_status."""
    node = _read_shared_keys(name, report)
    node.links = {
        n: _LINKS[word] for n, word in published.links_of(report).items() if word in _LINKS
    }
    node.reads_links, node.imex_up = "links" in report, node.ready or bool(node.links)
    node.imexd = text(report, "imexd") or "0.1.0"  # the one release that does not say
    return node


def from_status(status: Mapping[str, object]) -> NodeState:
    node = _read_shared_keys(text(status, "node"), dict(status))
    node.clique = "" if node.phase == Phase.NO_FABRIC else text(status, "clique") or None
    node.links = {
        field(peer, "slot", -1): link
        for peer in field(status, "peers", [])
        if (link := _link_in(peer)) is not Link.UNKNOWN
    }
    node.reads_links, node.imex_up = True, node.ready or bool(node.links)
    node.address, node.aliases = text(status, "address"), (text(status, "line"),)
    node.version, node.imexd = text(status, "daemon.version"), text(status, "supervisor.version")
    counts = field(status, "daemon.restarts", {})
    node.restarts = sum(field(counts, (cause,), 0) for cause in counts)
    node.incidents = digest.well_formed(field(status, "incidents", []))
    return node


def _link_in(peer: object) -> Link:
    return _LINKS.get(field(peer, "link", ""), Link.UNKNOWN)


def members_of(status: Json, theirs: Mapping[int, Json | str]) -> list[NodeState]:
    """The node of `status`, and then its peers.

    `theirs` has, by slot, a peer's own status, or else why there is none.
    """
    own, rows = from_status(status), field(status, "peers", [])
    unread = next((each for each in own.problems if each.code == NO_READING.code), NO_READING)
    peers = [_from_row(row, replace(unread, blocks=True)) for row in rows]
    for peer, row in zip(peers, rows, strict=True):
        if field(row, "state", "") == READY and _link_in(row) not in (
            Link.NODES_FILE,
            Link.UNKNOWN,
        ):
            peer.links = _links_in_row(peer, row, own, peers)
    linked = {n for peer in peers for n, link in peer.links.items() if link is Link.CONNECTED}
    for index, peer in enumerate(peers):
        if peer.phase == SILENT and peer.slot in linked:  # only this node cannot reach it
            peer.phase, peer.problems = NO_REPORT, [_NO_COMMAND_PORT]
            peer.ready = peer.imex_up = True
        answer = theirs.get(field(rows[index], "slot", -1), "it was not asked")
        if isinstance(answer, str):
            peer.unchecked = answer
        else:
            peers[index] = _with_own_status(peer, answer, text(status, "daemon.nodes_digest"))
    return [own, *peers]


def _from_row(row: Json, unread: Problem) -> NodeState:
    """A peer as this node's `nvidia-imex-ctl -N` shows it."""
    peer = NodeState(text(row, "node"), slot=slot_of(row), version=text(row, "version", 40))
    peer.address, peer.aliases = text(row, "address"), (text(row, "line"),)
    link, state = _link_in(row), text(row, "state", 40)
    if link is Link.UNKNOWN:
        peer.problems = [unread]
    elif state not in (READY, *_UNSEEN):
        peer.phase = Phase.NOT_READY.value
        peer.problems = [replace(_DOWN, cause=f"IMEX is {state} there")]
    elif link is Link.DOWN:
        peer.phase, peer.problems = SILENT, [_DOWN]
    else:
        peer.ready = peer.imex_up = True
        peer.phase = Phase.READY.value if state == READY else NO_REPORT
        peer.problems = [_NO_COMMAND_PORT] if state != READY and link is Link.CONNECTED else []
    return peer


def _links_in_row(
    peer: NodeState, row: Json, own: NodeState, peers: list[NodeState]
) -> dict[int, Link]:
    found = {}
    if "unlinked" in row:  # imexd 0.2 keeps only the link back
        unlinked = {slot for slot in field(row, "unlinked", []) if isinstance(slot, int)}
        for other in peers:
            if other is not peer and other.slot is not None:
                lost = other.slot in unlinked
                found[other.slot] = _why_unlinked(peer, other, own) if lost else Link.CONNECTED
    if own.slot is not None and (back := field(row, "link_back", "")) not in _UNSEEN:
        found[own.slot] = Link.CONNECTED if back == "CONNECTED" else Link.UNREACHABLE
    return found


def _why_unlinked(one: NodeState, other: NodeState, own: NodeState) -> Link:
    """A status does not say. But if just one of the two refuses this node, it is likely that."""
    if other.phase in (SILENT, Phase.NOT_READY):
        return Link.DOWN
    if not version.same(one.version, other.version):
        return Link.VERSION
    refusals = [link for link in map(own.link_to, (one, other)) if link and link in _REFUSALS]
    return refusals[0] if len(refusals) == 1 else Link.UNREACHABLE


def _with_own_status(seen: NodeState, status: Json, own_digest: str) -> NodeState:
    """A peer knows its GPUs best, but this node's reading of IMEX and its links is the newer."""
    peer = from_status(status)
    peer.aliases = (peer.name, peer.address, *peer.aliases, *seen.aliases)
    peer.name, peer.address, peer.slot = seen.name, seen.address, seen.slot
    if text(status, "daemon.nodes_digest") != own_digest:  # its slots mean other nodes
        peer.links, peer.reads_links = {}, False
    peer.links |= seen.links
    if peer.ready and seen.phase == Phase.NOT_READY:
        peer.phase, peer.ready, peer.imex_up = seen.phase, False, False
        peer.problems += seen.problems
    return peer


def spelling(name: str) -> str:
    return clean_address(name) or name.lower().removesuffix(".")


def by_name(
    nodes: Sequence[NodeState], addresses: Mapping[str, Sequence[str]]
) -> dict[str, list[NodeState]]:
    """The nodes that go by each name or address. `addresses` has those of some host names."""
    known: dict[str, list[NodeState]] = {}
    for node in nodes:
        names = {spelling(name) for name in (node.name, node.address, *node.aliases) if name}
        for name in names.union(*(addresses.get(name, ()) for name in names)):
            known.setdefault(name, []).append(node)
    for host in addresses.keys() - known.keys():
        found = {node.name: node for at in addresses[host] for node in known.get(at, [])}
        known |= {host: list(found.values())} if found else {}
    return known
