"""A node's latest incidents, in a form that is small enough for its pod."""

import re
from collections.abc import Iterator

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.text import one_line
from imexd.nvidia.imex import links
from imexd.status.model import Incident

MOST_OWN, MOST_OF_PEERS = 6, 12
_LONGEST_CAUSE = 120
# An outage of the API server stops no job, and a node that is left out says so itself.
_LEFT_OUT = ("api-", "misfit")
_IMPORT_ERRORS_EVERY = 600


def absence(node: str) -> Problem:
    return Problem("peer-absent", f"{node} has no pod in this clique", nodes=(node,))


# Code -> its sentence, with {} for the nodes that it is about. Only their names are published.
SENTENCES = {
    fault.code: fault.cause
    for fault in (absence("{}"), *(links.fault(link, ["{}"]) for link in links.Link))
    if fault
}


def subject(incident: Incident) -> str:
    """The nodes that an incident is about, or "" if it is the node's own."""
    if incident["code"] not in SENTENCES:
        return ""
    before, _, after = SENTENCES[incident["code"]].partition("{}")
    return incident["cause"].removeprefix(before).removesuffix(after)


def _own(incidents: list[Incident]) -> list[Incident]:
    return [
        each
        for each in incidents
        if each["code"] not in SENTENCES and not each["code"].startswith(_LEFT_OUT)
    ]


def _last_seen(incident: Incident) -> float:
    return 2**37 if incident["ended_at"] is None else incident["ended_at"]


def pack(incidents: list[Incident]) -> Json:
    """Rows of [start, seconds or null, count, code, cause], and since when none is left out."""
    own = sorted(_own(incidents), key=_last_seen)
    of_peers = sorted((each for each in incidents if each["code"] in SENTENCES), key=_last_seen)
    rows = [
        [
            int(each["at"]),
            None if each["ended_at"] is None else round(each["ended_at"] - each["at"]),
            each["count"],
            each["code"],
            one_line(subject(each) or each["cause"], _LONGEST_CAUSE),
        ]
        for each in own[-MOST_OWN:] + of_peers[-MOST_OF_PEERS:]
    ]
    dropped = own[:-MOST_OWN] + of_peers[:-MOST_OF_PEERS]
    bound = {"whole_since": int(max(map(_last_seen, dropped)))} if dropped else {}
    return {"rows": rows, **bound} if rows else {}


def news(incidents: list[Incident]) -> list[int]:
    """Changes when the incidents are worth a write: at one of the node's own, and now and then
    while import errors keep coming, because nothing else in the report shows those."""
    own = _own(incidents)
    marks = [int(each["at"]) for each in own[-1:]]
    for errors in [each for each in own if each["code"] == "import-failed"][-1:]:
        lasted = int(_last_seen(errors) - errors["at"])
        marks += [lasted // _IMPORT_ERRORS_EVERY, len(str(errors["count"]))]
    return marks


def unpack(history: Json) -> Iterator[Incident]:
    for row in field(history, "rows", [])[: 10 * (MOST_OWN + MOST_OF_PEERS)]:
        match row:
            case [int(at), int() | None as lasted, int(count), str(code), str(cause), *_]:
                if 0 <= at <= at + (lasted or 0) < 2**37 and re.fullmatch("[a-z-]{1,40}", code):
                    yield Incident(
                        at=at,
                        ended_at=None if lasted is None else at + lasted,
                        code=code,
                        cause=SENTENCES.get(code, "{}").format(one_line(cause)),
                        count=count,
                        nodes=[],
                    )
