"""A reading together with its time. Whoever uses one says how old it may be."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Seen(NamedTuple, Generic[T]):
    value: T
    at: float  # on the monotonic clock


def fresh(seen: Seen[T] | None, now: float, max_age: float) -> T | None:
    """The value, or None for "unknown" if there is no reading or it is too old."""
    return seen.value if seen and now < seen.at + max_age else None
