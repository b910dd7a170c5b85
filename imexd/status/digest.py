"""A node's latest incidents, in a form that is small enough for its pod's annotation."""

import re
from collections.abc import Iterable

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.text import one_line
from imexd.nvidia.imex import links
from imexd.status.model import Incident

MOST_OWN, MOST_OF_PEERS = 6, 12
_LONGEST_CAUSE, _MOST_NAMES = 120, 8
# An outage of the API server stops no job, and a node that is left out says so itself.
_LEFT_OUT = ("api-", "misfit")
_IMPORT_ERRORS_EVERY = 600
_END_OF_TIME = 2**37  # later times cannot be printed as dates


def absence(node: str) -> Problem:
    return Problem("peer-absent", f"{node} has no pod in this clique", nodes=(node,))


# The causes of the incidents that are about peers, by code, with {} for those peers.
PEER_CAUSES = {
    fault.code: fault.cause
    for fault in (absence("{}"), *(links.fault(link, ["{}"]) for link in links.Link))
    if fault
}


def _own(incidents: list[Incident]) -> list[Incident]:
    return [
        each
        for each in incidents
        if each["code"] not in PEER_CAUSES and not each["code"].startswith(_LEFT_OUT)
    ]


def _last_seen(incident: Incident) -> float:
    return _END_OF_TIME if incident["ended_at"] is None else incident["ended_at"]


def _row(incident: Incident) -> list[object]:
    """[start, seconds or null, count, code, text]. For a code of PEER_CAUSES the text lists the
    peers, unless a sixth item says that it is the cause: imexd 0.2 stored no names."""
    at, ended_at, code = incident["at"], incident["ended_at"], incident["code"]
    row: list[object] = [int(at), None if ended_at is None else round(ended_at - at)]
    row += [incident["count"], code]
    if code in PEER_CAUSES and (names := incident.get("nodes")):
        return [*row, ", ".join(names[:_MOST_NAMES])]
    return [*row, one_line(incident["cause"], _LONGEST_CAUSE), *["cause"] * (code in PEER_CAUSES)]


def pack(incidents: list[Incident]) -> Json:
    """The latest as `rows`; and if some are left out, `whole_since` the end of the last of them."""
    own = sorted(_own(incidents), key=_last_seen)
    of_peers = sorted((each for each in incidents if each["code"] in PEER_CAUSES), key=_last_seen)
    rows = list(map(_row, own[-MOST_OWN:] + of_peers[-MOST_OF_PEERS:]))
    dropped = own[:-MOST_OWN] + of_peers[:-MOST_OF_PEERS]
    bound = {"whole_since": int(max(map(_last_seen, dropped)))} if dropped else {}
    return {"rows": rows, **bound} if rows else {}


def news(incidents: list[Incident]) -> list[int]:
    """A value that changes when the incidents are worth a write to the API server.

    That is at each of the node's own, and now and then while import errors keep coming.
    """
    own = _own(incidents)
    marks = [int(each["at"]) for each in own[-1:]]
    for errors in [each for each in own if each["code"] == "import-failed"][-1:]:
        lasted = int(_last_seen(errors) - errors["at"])
        marks += [lasted // _IMPORT_ERRORS_EVERY, len(str(errors["count"]))]
    return marks


def unpack(history: Json) -> list[Incident]:
    records = []
    for row in field(history, "rows", [])[: 10 * (MOST_OWN + MOST_OF_PEERS)]:
        match row:
            case [int(at), int() | None as lasted, count, str(code), str(text), *more]:
                record = {"at": at, "count": count, "code": code, "cause": text}
                record["ended_at"] = None if lasted is None else at + lasted
                if code in PEER_CAUSES and more[:1] != ["cause"]:
                    # imexd 0.2 writes the list as "a, b and c", or as "a, b, c and 5 more".
                    names = [name for name in re.split(", | and ", text) if " " not in name]
                    record |= {"cause": PEER_CAUSES[code].format(text), "nodes": names}
                records.append(record)
    return well_formed(records)


def well_formed(records: Iterable[object]) -> list[Incident]:
    """The incidents that another node sent, less those that could not be shown."""
    found = []
    for record in records:
        match record:
            case {"at": int() | float() as at, "ended_at": int() | float() | None as end}:
                code, names = field(record, "code", ""), field(record, "nodes", [])
                in_order = 0 <= at <= (at if end is None else end) < _END_OF_TIME
                if in_order and re.fullmatch("[a-z-]{1,40}", code):
                    incident = Incident(
                        at=at,
                        ended_at=end,
                        code=code,
                        cause=one_line(field(record, "cause", "")),
                        count=field(record, "count", 1),
                        nodes=[one_line(name) for name in names if isinstance(name, str)],
                    )
                    found.append(incident)
    return found
