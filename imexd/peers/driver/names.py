"""The forms of NVIDIA's slot names. Daemons that differ in form refuse each other."""

import functools
import re
from collections.abc import Iterable

from imexd.peers.model import digest_of

PLAIN, HASHED, UNPADDED = "plain", "hashed", "unpadded"
_KNOWN = (PLAIN, HASHED, UNPADDED)
_PREFIX = "compute-domain-daemon"
# One more form spells its prefix out. It follows NVIDIA's daemon however that makes its hash.
_SPELT_OUT = re.compile(_PREFIX + "-[a-z0-9]{1,32}")
_SAFE_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"


@functools.lru_cache(maxsize=16)
def slot_names(form: str, domain: str, slots: int) -> tuple[str, ...]:
    """The nodes file, exactly as NVIDIA's daemon writes it."""
    prefix = _PREFIX if form in _KNOWN else form
    if form == HASHED:
        fnv = 0x811C9DC5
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


def digest(form: str, domain: str, slots: int) -> str:
    """What an imexd that runs this form has in its report."""
    return digest_of(slot_names(form, domain, slots))


def choose(hints: Iterable[str | None], running: list[str], domain: str, slots: int) -> str:
    """The form that most members run, going by their digests; else the first hint; else plain."""
    forms = [form for form in (*hints, *_KNOWN) if form and is_form(form)]
    return max(forms, key=lambda form: running.count(digest(form, domain, slots)))
