"""What an IMEX version can do."""

import re

_NAMES_FROM = (570, 158, 1)
_SIGNAL_FROM = (580,)
_STATED = re.compile(r"IMEX version (?:is: *)?(\d{1,5}(?:\.\d{1,5}){1,3})", re.ASCII)


def stated_in(text: str) -> str:
    """The version in `--version` output or the daemon's first log line, or ""."""
    return found[1] if (found := _STATED.search(text)) else ""


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall("[0-9]{1,5}", version))


def same(one: str, other: str) -> bool:
    """As far as both say: ctl can show 570.172 for 570.172.08, and NO_GPU for any version."""
    return all(a == b for a, b in zip(_numbers(one), _numbers(other), strict=False))


def refines(one: str, other: str) -> bool:
    return same(one, other) and len(_numbers(one)) > len(_numbers(other))


def takes_names(version: str) -> bool | None:
    return _numbers(version) >= _NAMES_FROM if version else None


def takes_signal(version: str) -> bool:
    """SIGUSR1 would kill an older daemon."""
    return _numbers(version) >= _SIGNAL_FROM
