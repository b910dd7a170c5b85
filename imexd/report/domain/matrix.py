"""A rack without a cluster: this node from its status, and the others from ctl's matrix."""

import json

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.text import decode, one_line
from imexd.nvidia.imex import links
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import Link, LinkReading
from imexd.peers.model import Member
from imexd.peers.pods.objects import Pod
from imexd.report.domain.nodes import NO_REPORT, NodeState, Place
from imexd.status import published
from imexd.status.model import Phase, Status

_UNAVAILABLE = "", "UNAVAILABLE"
_DOWN = Problem(
    "peer-down",
    "IMEX does not answer there, and no node is linked to it",
    "run `imexd status` there; if that says ready, check the network between the nodes",
)
_MUTE = Problem(
    "links-unknown",
    "IMEX is linked there, but does not answer this node's ctl",
    "run `imexd status` there; if that says ready, open IMEX_CMD_PORT between the nodes",
)


def parse(output: bytes) -> Json:
    text = decode(output)
    try:
        document, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        document = None
    if not (nodes := field(document, "nodes", {})):
        raise links.unreadable(f"printed {one_line(text, 120)!r}")
    return nodes


def read_rack(status: Status, matrix: Json) -> list[NodeState]:
    """With an empty matrix, the others are shown as unknown."""
    place = Place("", "", status["clique"] or "")
    pod = Pod("", "", status["node"], status["address"] or "", 0)
    own = NodeState(pod._replace(version=status["daemon"]["version"] or ""), place, "", False)
    own.take_report(published.from_status(status))
    own.restarts = own.report["restarts"]
    nodes = [own]
    for peer in status["peers"]:
        version = one_line(field(matrix, (str(peer["slot"]), "version"), ""), 40)
        theirs = Pod("", "", peer["node"], peer["address"], 0, version=version)
        nodes.append(NodeState(theirs, place, NO_REPORT, False, slot=peer["slot"]))
    if matrix:
        _take_links(nodes, matrix)
        linked = {n for node in nodes for n, link in node.links.items() if link == Link.CONNECTED}
        for node in nodes[1:]:
            _take_state(node, _state(matrix, node), linked=node.slot in linked)
    return nodes


def _state(matrix: Json, node: NodeState) -> str:
    return one_line(field(matrix, (str(node.slot), "status"), ""), 40)


def _take_links(nodes: list[NodeState], matrix: Json) -> None:
    states = {node.slot: _state(matrix, node) for node in nodes}
    rows = {
        node.slot: field(matrix, (str(node.slot), "connections"), {})
        for node in nodes
        if states[node.slot] not in _UNAVAILABLE
    }
    nodes_files = {
        slot: hash(frozenset((n, field(cell, "host", "")) for n, cell in row.items()))
        for slot, row in rows.items()
    }
    for node in nodes:
        node.links = {}
        for peer in nodes if states[node.slot] == READY else ():
            word = field(rows[node.slot], (str(peer.slot), "status"), "")
            if word and peer is not node and peer.slot is not None:
                differs = peer.slot in rows and nodes_files[peer.slot] != nodes_files[node.slot]
                seen = LinkReading(word, states[peer.slot], peer.pod.version, differs)
                member = Member(peer.slot, peer.name, "")
                node.links[peer.slot] = links.classify(member, seen, node.pod.version, "").value


def _take_state(node: NodeState, state: str, *, linked: bool) -> None:
    if state == READY:
        node.phase, node.ready, node.usable = Phase.READY.value, True, True
    elif state not in _UNAVAILABLE:
        node.phase = Phase.NOT_READY.value
        node.problems.append(
            Problem("imex-waiting", f"IMEX is {state}", "run `imexd status` there")
        )
    elif linked:
        node.ready = node.usable = True  # a blocked command port stops no job
        node.problems.append(_MUTE)
    else:
        node.phase = "silent"
        node.problems.append(_DOWN)
