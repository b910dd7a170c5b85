"""The pod's status annotation. It omits values that change often, to avoid API writes."""

import itertools
import re

from imexd.common.records import Json, field
from imexd.common.settings import MAX_SLOTS
from imexd.status import digest
from imexd.status.model import Status

# Warnings that `imexd domain` finds by itself: an API outage, and faults of other nodes.
_NOT_PUBLISHED = ("api-unreachable", "api-error", "api-credentials", "peer-", "misfit")
# The key of the incidents. A change of it alone is not written until another key changes too.
HISTORY = "history"


def from_status(status: Status, domain_name: str = "") -> Json:
    """Links that are reconnecting are left out: a reader would take any gap for a fault."""
    slots: dict[str, list[int]] = {}
    for peer in status["peers"]:
        if peer["link"] != "unknown" and not peer["reconnecting"]:
            slots.setdefault(peer["link"], []).append(peer["slot"])
    daemon = status["daemon"]
    omitted_if_empty = {
        "absent": {str(each["slot"]): each["node"] for each in status["absent"]},
        "domain_name": domain_name,
        "news": digest.news(status["incidents"]),
        HISTORY: digest.pack(status["incidents"]),
    }
    return {
        "phase": status["phase"],
        "ready": status["ready"],
        "reason": status["reason"],
        "slot": status["slot"],
        "warnings": [
            warning
            for warning in status["warnings"]
            if not warning["code"].startswith(_NOT_PUBLISHED)
        ],
        "daemon": daemon["state"],
        "version": daemon["version"],
        "nodes_digest": daemon["nodes_digest"],
        "restarts": sum(daemon["restarts"].values()),
        "links": {link: _ranges(members) for link, members in slots.items()},
        "imexd": status["supervisor"]["version"],
        "usable": status["usable"],
        # Their causes are in `warnings`.
        "blockers": [{"code": each["code"]} for each in status["blockers"]],
        "terms": status["terms"],
        **{key: value for key, value in omitted_if_empty.items() if value},
    }


def links_of(report: Json | None) -> dict[int, str]:
    links: dict[int, str] = {}
    for link in field(report, "links", {}):
        for first, last in re.findall(
            r"(\d{1,4})(?:-(\d{1,4}))?", field(report, ("links", link), "")
        ):
            links |= dict.fromkeys(range(int(first), min(int(last or first) + 1, MAX_SLOTS)), link)
    return links


def _ranges(slots: list[int]) -> str:
    """[0, 1, 2, 5] is "0-2,5"."""
    runs = itertools.groupby(enumerate(sorted(slots)), lambda pair: pair[1] - pair[0])
    spans = [[slot for _, slot in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
