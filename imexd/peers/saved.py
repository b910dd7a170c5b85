"""saved.json: the clique and roster that this node last had, for a restarted container."""

import json
from pathlib import Path
from typing import NamedTuple

from imexd.common import files
from imexd.common.problem import ImexdError
from imexd.common.records import Json, field, versioned
from imexd.common.settings import Settings
from imexd.peers.model import GIVEN, Roster
from imexd.peers.roster_json import roster_from_json, roster_to_json

FORMAT = 1


class Saved(NamedTuple):
    pod_uid: str = ""
    clique: str = ""
    roster: Roster | None = None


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
    roster = roster_from_json(field(record, "roster", {}) | {"clique": clique})
    if roster and roster.addressing == GIVEN:
        roster = None  # only the file itself may start an IMEX
    return Saved(field(record, "pod_uid", ""), clique, roster)


def store(path: Path, saved: Saved) -> None:
    record: Json = {"v": FORMAT, "pod_uid": saved.pod_uid, "clique": saved.clique}
    if roster := saved.roster:
        record["roster"] = roster_to_json(roster)
        del record["roster"]["clique"]
    files.replace(path, json.dumps(record) + "\n", "IMEXD_STATE_DIR")
