"""The rows of NVIDIA's ComputeDomainClique: a pure function from the list to our row in it."""

import re
from typing import NamedTuple

from imexd.peers.model import Member, clean_address
from imexd.peers.pods.objects import slot_name
from imexd.problem import Problem
from imexd.records import Json, field
from imexd.text import listed

PLAIN, HASHED = "plain", "hashed"
_PREFIX = "compute-domain-daemon"
# A third form spells its prefix out. It follows NVIDIA's daemon however that makes its hash.
_SPELT_OUT = re.compile(_PREFIX + "-[a-z0-9]{1,32}")
_SAFE_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"


class Rows(NamedTuple):
    members: dict[int, Member]
    taken: dict[int, str]  # index -> the node whose row has it first
    misfits: tuple[Problem, ...]


def slot_names(form: str, domain: str, slots: int) -> tuple[str, ...]:
    """The nodes file, exactly as NVIDIA's daemon writes it."""
    prefix = _PREFIX if form in (PLAIN, HASHED) else form
    if form == HASHED:
        fnv = 0x811C9DC5
        for byte in domain.encode():
            fnv = (fnv ^ byte) * 0x01000193 % 2**32
        prefix += "-" + "".join(_SAFE_ALPHABET[ord(c) % len(_SAFE_ALPHABET)] for c in str(fnv))
    return tuple(slot_name(prefix, slot) for slot in range(slots))


def is_form(text: str) -> bool:
    return text in (PLAIN, HASHED) or bool(_SPELT_OUT.fullmatch(text))


def form_of(line: str, domain: str) -> str | None:
    """The form in which `line` is the first of a nodes file."""
    forms = filter(is_form, (PLAIN, HASHED, line.rpartition("-")[0]))
    return next((form for form in forms if (line,) == slot_names(form, domain, 1)), None)


def read(rows: list[Json], clique: str, slots: int, own_node: str) -> Rows:
    members: dict[int, Member] = {}
    taken: dict[int, str] = {}
    misfits = []
    for row in rows:
        node, index = field(row, "nodeName", ""), field(row, "index", 0)
        address = clean_address(field(row, "ipAddress", ""))
        if not 0 <= index < slots:
            why = f"its index {index} is outside the {slots} slots"
        elif taken.setdefault(index, node) != node:  # rows are appended, so the first is older
            why = f"it has index {index}, which {taken[index]} holds"
        elif field(row, "cliqueID", "") != clique:
            why = f"its row is for clique {field(row, 'cliqueID', '')!r}"
        elif not address:
            why = f"its address {field(row, 'ipAddress', '')!r} is unusable"
        else:
            members[index] = Member(index, node, address, field(row, "status", "") == "Ready")
            continue
        if node != own_node:
            fix = "delete its daemon pod, so that it writes its row again"
            misfits.append(Problem("misfit", f"node {node} is left out: {why}", fix))
    return Rows(members, taken, tuple(misfits))


def choose_index(
    rows: Rows, own_node: str, slots: int, running: int | None, earlier: int | None
) -> int | None:
    """A running daemon's index, else our row's, else the last pod's, else the lowest free."""
    in_row = [index for index, node in rows.taken.items() if node == own_node]
    for index in (running, *in_row, earlier, *range(slots)):
        if index is not None and index < slots and rows.taken.get(index, own_node) == own_node:
            return index
    return None


def no_free_index(rows: Rows, slots: int) -> Problem:
    idle = [each for each in rows.members.values() if not each.serving] or rows.members.values()
    named = listed([f"{each.node} holds slot {each.slot}" for each in idle])
    return Problem(
        "no-free-slot",
        f"all {slots} slots are taken: {named}",
        "if that node is gone, delete its daemon pod, and NVIDIA's controller prunes its row",
    )
