"""Tables and colour on a terminal, plain text in a pipe."""

import datetime
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from imexd.status.model import Incident

_CODES = {"good": "32", "warn": "33", "bad": "31", "dim": "2", "bold": "1"}


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def is_fancy() -> bool:
    return is_terminal() and "utf" in (sys.stdout.encoding or "").lower()


def paint(text: str, tone: str) -> str:
    if is_terminal() and not os.environ.get("NO_COLOR"):
        return f"\x1b[{_CODES[tone]}m{text}\x1b[0m"
    return text


def good_or_bad(text: str, good: object) -> str:
    return paint(text, "good" if good else "bad")


def table(
    rows: Sequence[Sequence[object]], headers: Sequence[str] = (), *, framed: bool = True
) -> str:
    """A frame falls apart where lines wrap, so rows of long sentences go without."""
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    style = "rounded_outline" if framed and headers and is_fancy() else "plain"
    return tabulate(cells, headers, style, disable_numparse=True)


def problem_lines(problem: Mapping[str, object], subject: str = "", tone: str = "bad") -> str:
    fix = f"\n    Fix: {problem['fix']}." if problem["fix"] else ""
    code = paint(f"[{problem['code']}]", "dim")
    return f"{paint('*', tone)} {subject}{problem['cause']}. {code}{fix}"


def incident_row(incident: Incident) -> list[str]:
    began, ended = incident["at"], incident["ended_at"]
    lasted = "goes on" if ended is None else str(datetime.timedelta(seconds=round(ended - began)))
    times = f" ({incident['count']} times)" * (incident["count"] > 1)
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(began))
    return [when, lasted, incident["code"], incident["cause"] + times]


def print_json(document: Mapping[str, object]) -> None:
    print(json.dumps(document, indent=2))
