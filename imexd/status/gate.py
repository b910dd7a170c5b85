"""The names that link_check.py had, until their last users have switched."""

from typing import TypedDict

from imexd.status.link_check import FORMAT as FORMAT
from imexd.status.link_check import LONGEST_HOLD as LONGEST_HOLD
from imexd.status.link_check import NOT_A_MEMBER as NOT_A_MEMBER
from imexd.status.link_check import ROUTE as ROUTE
from imexd.status.link_check import SOCKET_FILE as SOCKET_FILE
from imexd.status.link_check import Verdict as Verdict
from imexd.status.model import Status


class Side(TypedDict):
    line: str
    state: str
    word_back: str


class Snapshot(TypedDict):
    v: int
    fresh: bool
    status: Status
    sides: dict[str, Side]
