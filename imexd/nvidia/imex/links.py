"""This node's links to its peers, from `nvidia-imex-ctl -N -j`."""

import json
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, field
from imexd.common.settings import MAX_SLOTS
from imexd.common.text import decode, listed, one_line
from imexd.nvidia.imex import version
from imexd.nvidia.imex.ctl import READY
from imexd.peers.model import Member, Roster

TIMEOUT = 10
OUTPUT_LIMIT = 128 * 2**20  # the matrix of 1024 nodes
# Output of many tiny JSON values takes far more memory than its size, so values are limited too.
# A cell of the matrix is one object with three commas.
_MOST_CELLS = (MAX_SLOTS + 4) ** 2
# The text matrix shows these faults as !V!, !M! and !A!. NVIDIA does not document their words in
# JSON, so any likely word matches.
_VERSION_WORD, _MAP_WORD = re.compile("VERSION|!V!"), re.compile("MAP|!M!")
_AUTHENTICATION_WORD = re.compile("AUTH|TLS|SSL|CERT|GSS|!A!")


class Link(StrEnum):
    CONNECTED = "connected"
    DOWN = "down"
    UNREACHABLE = "unreachable"
    VERSION = "version-mismatch"
    NODES_FILE = "nodes-file-mismatch"
    AUTHENTICATION = "authentication-failed"
    UNKNOWN = "unknown"


class LinkReading(NamedTuple):
    """One node as our daemon sees it."""

    word: str  # our link to it, in ctl's word
    state: str = ""
    version: str = ""
    other_nodes: bool = False  # its matrix row names other hosts than ours
    word_back: str = ""  # its link to us, if its row shows one
    unlinked: tuple[int, ...] = ()  # the IDs to which its own row shows no connection


LinkReadings = Mapping[int, LinkReading]


def unreadable(cause: str) -> ImexdError:
    return ImexdError(
        "links-unknown",
        f"the links are unknown: `nvidia-imex-ctl -N -j` {cause}",
        "check that the command port (IMEX_CMD_PORT) is open between the nodes",
    )


def _too_many() -> ImexdError:
    return unreadable(f"printed more than the matrix of {MAX_SLOTS} nodes, which is the limit")


def parse(output: bytes, own_id: int) -> LinkReadings:
    if (
        output.count(b"{") + output.count(b"[") > _MOST_CELLS
        or output.count(b",") > 3 * _MOST_CELLS
    ):
        raise _too_many()
    text = decode(output)
    cells: dict[tuple[str, str], tuple[str, str]] = {}

    def share_cells(found: Json) -> object:
        # To save memory, equal cells become one tuple: there are n*n, but few different ones.
        if "connections" in found or "host" not in found or "version" in found:
            return found
        cell = field(found, "host", ""), field(found, "status", "")
        return cells.setdefault(cell, cell)

    try:
        document, _ = json.JSONDecoder(object_hook=share_cells).raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        raise unreadable(f"printed {one_line(text, 120)!r}") from None
    nodes = field(document, "nodes", {})
    ours = _row(nodes.get(str(own_id)))
    if not ours:
        raise unreadable("shows no connections for this node")
    if len(ours) > MAX_SLOTS:
        raise _too_many()
    readings = {}
    for key, (_, word) in ours.items():
        if _is_id(key):
            node = nodes.get(key)
            theirs = _row(node)
            readings[int(key)] = LinkReading(
                one_line(word, 40),
                one_line(field(node, "status", ""), 40),
                one_line(field(node, "version", ""), 40),
                word != "CONNECTED"
                and any(at[0] != ours.get(n, ("",))[0] for n, at in theirs.items()),
                one_line(theirs.get(str(own_id), ("", ""))[1], 40),
                tuple(int(n) for n, at in theirs.items() if at[1] != "CONNECTED" and _is_id(n)),
            )
    return readings


def _is_id(key: str) -> bool:
    return key.isdecimal() and len(key) < 6


def _row(node: object) -> dict[str, tuple[str, str]]:
    return {n: cell for n, cell in field(node, "connections", {}).items() if type(cell) is tuple}


def classify(peer: Member, seen: LinkReading | None, own_version: str, own_digest: str) -> Link:
    if seen is None:
        return Link.UNKNOWN
    serving = peer.serving or seen.state == READY
    if seen.word == "CONNECTED":
        # A frozen IMEX still shows as connected. So the link is down if the peer says itself that
        # it is not serving; that ctl cannot ask it may be only a blocked command port.
        return Link.DOWN if peer.serving is False and not serving else Link.CONNECTED
    word = seen.word.upper()
    if _AUTHENTICATION_WORD.search(word):
        return Link.AUTHENTICATION
    # Prefer ctl's version, which is newer, unless it is only a short form of the peer's own.
    theirs = peer.version if version.refines(peer.version, seen.version) else seen.version
    if _VERSION_WORD.search(word) or not version.same(theirs, own_version):
        return Link.VERSION
    if _MAP_WORD.search(word) or seen.other_nodes or peer.nodes_digest not in ("", own_digest):
        return Link.NODES_FILE
    return Link.UNREACHABLE if serving else Link.DOWN


def reading_of(peer: Member, launched: Roster, readings: LinkReadings) -> LinkReading | None:
    node_id = launched.node_id(peer)
    return None if node_id is None else readings.get(node_id)


_FAULTS = {
    Link.DOWN: (
        "peer-down",
        "IMEX is not running or not answering on {}",
        "run `imexd status` there, or `imexd domain`",
    ),
    Link.UNREACHABLE: (
        "peer-unreachable",
        "there is no link to {}, although IMEX is READY there",
        "check the route, firewall and NetworkPolicy for SERVER_PORT between the nodes",
    ),
    Link.VERSION: (
        "peer-version",
        "IMEX has another version on {}",
        "install the same driver and IMEX version on the whole clique",
    ),
    Link.NODES_FILE: (
        "peer-nodes-file",
        "IMEX holds another nodes file on {}",
        "give the whole clique the same nodes file, slot count and slot names, then restart it",
    ),
    Link.AUTHENTICATION: (
        "peer-authentication",
        "IMEX cannot authenticate with {}",
        "check that both sides trust one CA, that no certificate has expired, and that each names "
        "IMEX_SECURITY_TARGET_OVERRIDE, or else its node's line in the nodes file",
    ),
}


def fault(link: Link, nodes: list[str]) -> Problem | None:
    if link not in _FAULTS:
        return None
    code, cause, fix = _FAULTS[link]
    return Problem(code, cause.format(listed(nodes)), fix, tuple(nodes))
