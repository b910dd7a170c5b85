"""What an IMEX version can do.

Up to driver 595, IMEX has its driver's number. From 620 its package has one of its own, such as
2.0.0, and `--version`, the log and `ctl -N` may each show either.
"""

import re

_LOWEST_DRIVER = (100,)  # a lower number is the package's own
_OWN_PACKAGE_FROM = "620"
_NAMES_FROM = (570, 158, 1)
_SIGNAL_FROM = (580,)
_STATED = re.compile(r"IMEX version (?:is: *)?(\d{1,5}(?:\.\d{1,5}){1,3})", re.ASCII)


def stated_in(text: str) -> str:
    """The version in `--version` output or the daemon's first log line, or ""."""
    return found[1] if (found := _STATED.search(text)) else ""


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall("[0-9]{1,5}", version))


def is_package_number(version: str) -> bool:
    return () < _numbers(version) < _LOWEST_DRIVER


def effective(imex: str, driver: str) -> str:
    """The driver version by which IMEX's abilities are judged. Either number may be unknown."""
    if not is_package_number(imex):
        return imex
    # No older driver has such a package, so that much is known without nvidia-smi.
    return driver if _numbers(driver) >= _LOWEST_DRIVER else _OWN_PACKAGE_FROM


def same(one: str, other: str) -> bool:
    """False only if they are known to differ.

    ctl can show 570.172 for 570.172.08, and NO_GPU for any version. A package's number says
    nothing about a driver's.
    """
    parts = zip(_numbers(one), _numbers(other), strict=False)
    return is_package_number(one) != is_package_number(other) or all(a == b for a, b in parts)


def refines(one: str, other: str) -> bool:
    """Whether `one` is `other` with more parts, or `other` has no number at all."""
    shorter, longer = _numbers(other), _numbers(one)
    return len(longer) > len(shorter) and longer[: len(shorter)] == shorter


def takes_names(version: str) -> bool | None:
    """Whether its nodes file may have host names. None if the version is unknown."""
    return _numbers(effective(version, "")) >= _NAMES_FROM if version else None


def takes_signal(version: str) -> bool:
    """Whether SIGUSR1 makes it resolve names again. It would kill an older daemon."""
    return _numbers(effective(version, "")) >= _SIGNAL_FROM
