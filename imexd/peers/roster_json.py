"""A roster as JSON, for saved.json and the holder's record. It omits the peers' own reports."""

import re

from imexd.common.records import Json, field
from imexd.common.text import one_line
from imexd.peers.model import GIVEN, IPS, NAMES, Member, Roster, clean_address


def roster_to_json(roster: Roster) -> Json:
    return {
        "clique": roster.clique,
        "addressing": roster.addressing,
        "nodes": list(roster.nodes),
        "since_ms": round(roster.since * 1000),
        "slot": roster.me.slot,
        "members": [
            {"slot": each.slot, "node": each.node, "address": each.address}
            for each in roster.members
        ],
    }


def roster_from_json(record: Json) -> Roster | None:
    """None if it is damaged."""
    members = [
        Member(
            field(each, "slot", -1), one_line(field(each, "node", "")), field(each, "address", "")
        )
        for each in field(record, "members", [])
    ]
    nodes, addressing = field(record, "nodes", []), field(record, "addressing", "")
    me = next((each for each in members if each.slot == field(record, "slot", -1)), None)
    is_address = _is_line if addressing == GIVEN else clean_address  # a given file may hold names
    sound = (
        addressing in (NAMES, IPS, GIVEN)
        and all(map(_is_line, nodes))
        and all(each.slot >= 0 and is_address(each.address) for each in members)
    )
    if not me or not sound:
        return None
    peers = tuple(each for each in members if each is not me)
    since = field(record, "since_ms", 0) % 2**53 / 1000
    roster = Roster(field(record, "clique", ""), addressing, tuple(nodes), me, peers, since)
    return None if roster.node_id(me) is None else roster


def _is_line(line: object) -> bool:
    return isinstance(line, str) and bool(re.fullmatch(r"[\w.:-]+", line))
