"""What a restarted container needs to know of its last life."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from imexd import files
from imexd.peers.model import IPS, NAMES, Member, Roster, clean_address
from imexd.problem import ImexdError
from imexd.records import Json, field, versioned
from imexd.settings import Settings

FORMAT = 1


class Saved(NamedTuple):
    pod_uid: str = ""
    clique: str = ""
    roster: Roster | None = None


def pod_identity(settings: Settings) -> str:
    return settings.pod_uid or settings.pod_name


def path_for(settings: Settings) -> Path:
    # NVIDIA's pod has no volume for the state folder, but the folder of its nodes file lasts.
    if settings.peers == "clique" and settings.nodes_file:
        return settings.nodes_file.with_name("imexd-saved.json")
    return settings.state_dir / "saved.json"


def load(path: Path) -> Saved:
    """It only spares a wait, so a file that is absent or damaged reads as empty."""
    try:
        record = versioned(files.read_limited(path, files.MIB, "saved state", ""), FORMAT)
    except ImexdError:
        return Saved()
    clique = field(record, "clique", "")
    return Saved(field(record, "pod_uid", ""), clique, _roster(clique, field(record, "roster", {})))


def store(path: Path, saved: Saved) -> None:
    record: Json = {"v": FORMAT, "pod_uid": saved.pod_uid, "clique": saved.clique}
    if roster := saved.roster:
        record["roster"] = {
            "addressing": roster.addressing,
            "nodes": roster.nodes,
            "since_ms": round(roster.since * 1000),
            "slot": roster.me.slot,
            "members": [
                {"slot": each.slot, "node": each.node, "address": each.address}
                for each in roster.members
            ],
        }
    files.replace(path, json.dumps(record) + "\n", "IMEXD_STATE_DIR")


def _roster(clique: str, record: Json) -> Roster | None:
    members = [
        Member(field(each, "slot", -1), field(each, "node", ""), field(each, "address", ""))
        for each in field(record, "members", [])
    ]
    nodes, addressing = field(record, "nodes", []), field(record, "addressing", "")
    me = next((each for each in members if each.slot == field(record, "slot", -1)), None)
    sound = (
        addressing in (NAMES, IPS)
        and all(isinstance(line, str) and re.fullmatch(r"[\w.:-]+", line) for line in nodes)
        and all(each.slot >= 0 and clean_address(each.address) for each in members)
    )
    if not me or not sound:
        return None
    peers = tuple(each for each in members if each is not me)
    since = field(record, "since_ms", 0) % 2**53 / 1000
    roster = Roster(clique, addressing, tuple(nodes), me, peers, since)
    return None if roster.node_id(me) is None else roster
