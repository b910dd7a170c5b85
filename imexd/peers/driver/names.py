"""The nodes file with slot names. NVIDIA's releases spell them in forms that refuse each other."""

import contextlib
import functools
import re

from imexd.common import files
from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.common.text import decode
from imexd.peers.driver.rows import Lines
from imexd.peers.model import Roster, digest_of

FORM_ANNOTATION = "imexd/slot-names"  # on the object that has the rows
PLAIN, HASHED, UNPADDED = "plain", "hashed", "unpadded"
_KNOWN = (PLAIN, HASHED, UNPADDED)
_PREFIX = "compute-domain-daemon"
# A form can also be a whole prefix, hash included, as found in a file of NVIDIA's daemon.
_SPELT_OUT = re.compile(_PREFIX + "-[a-z0-9]{1,32}")
_SAFE_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"


@functools.lru_cache(maxsize=16)
def slot_names(form: str, domain: str, slots: int) -> tuple[str, ...]:
    """The nodes file, exactly as NVIDIA's daemon writes it."""
    prefix = _PREFIX if form in _KNOWN else form
    if form == HASHED:
        fnv = 0x811C9DC5  # FNV-1a of the domain's UID, then Kubernetes' SafeEncodeString
        for byte in domain.encode():
            fnv = (fnv ^ byte) * 0x01000193 % 2**32
        prefix += "-" + "".join(_SAFE_ALPHABET[ord(c) % len(_SAFE_ALPHABET)] for c in str(fnv))
    digits = 1 if form == UNPADDED else 4
    return tuple(f"{prefix}-{slot:0{digits}d}" for slot in range(slots))


def is_form(text: str) -> bool:
    return text in _KNOWN or bool(_SPELT_OUT.fullmatch(text))


def form_of(line: str, domain: str) -> str | None:
    """The form in which `line` is the first of a nodes file."""
    forms = filter(is_form, (*_KNOWN, line.rpartition("-")[0]))
    return next((form for form in forms if (line,) == slot_names(form, domain, 1)), None)


class SlotNames:
    """A running IMEX keeps its form, whatever is recorded. A node that joins adapts."""

    def __init__(self, settings: Settings, domain: str, earlier: Roster | None) -> None:
        self._settings, self._domain = settings, domain
        first_lines = [_left_behind(settings), earlier.nodes[0] if earlier else ""]
        self._hints = [form_of(line, domain) for line in first_lines]

    def lines(self, recorded: str, current: Roster | None, digests: list[str]) -> Lines:
        """`recorded` is the form's annotation, and `digests` are of the other members' files."""
        if current:
            form = form_of(current.nodes[0], self._domain)
        elif (form := self._settings.slot_names) == "auto":
            # The form that most members run, else the first of these.
            forms = [each for each in (recorded, *self._hints, *_KNOWN) if each and is_form(each)]
            form = max(forms, key=lambda each: digests.count(digest_of(self._names(each))))
        nodes = current.nodes if current else self._names(form or PLAIN)
        if not recorded:
            # imexd 0.1 restarts IMEX to follow the record, so record only what all members run.
            agreed = form and set(digests) <= {digest_of(self._names(form))}
            return Lines(nodes, form_to_record=form if agreed else None)
        if is_form(recorded) and self._names(recorded)[0] == nodes[0]:
            return Lines(nodes)
        cause = f"IMEX runs with {form} slot names, but {FORM_ANNOTATION} says {recorded!r}"
        fix = "correct the annotation; or, when no job runs, delete together the pods that say this"
        return Lines(nodes, Problem("slot-names-differ", cause, fix))

    def _names(self, form: str) -> tuple[str, ...]:
        return slot_names(form, self._domain, self._settings.slots)


def _left_behind(settings: Settings) -> str:
    """The first line of an earlier pod's nodes file. The driver's folder outlives its pods."""
    with contextlib.suppress(ImexdError):
        if path := settings.nodes_file:
            text = decode(files.read_limited(path, files.MIB, "nodes file", ""))
            return text.strip().partition("\n")[0].strip()
    return ""
