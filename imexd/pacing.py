"""Ways to not do something too often."""

import random


def doubling(first: float, most: float, attempt: int) -> float:
    return min(most, first * (1 << min(attempt, 30)))


class Backoff:
    """Growing delays, spread out so that nodes that failed together do not retry together."""

    def __init__(self, first: float = 1, most: float = 30) -> None:
        self._first, self._most = first, most
        self._attempt = 0

    def next_delay(self, at_least: float = 0) -> float:
        ceiling = doubling(self._first, self._most, self._attempt)
        self._attempt += 1
        return at_least + random.uniform(ceiling / 4, ceiling)

    def reset(self) -> None:
        self._attempt = 0


class TokenBucket:
    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._tokens, self._filled_at = burst, 0.0

    def take(self, now: float, wanted: int = 1) -> int:
        """How many of `wanted` may go ahead."""
        self._tokens = min(self._burst, self._tokens + (now - self._filled_at) * self._per_second)
        self._filled_at = now
        granted = min(wanted, int(self._tokens))
        self._tokens -= granted
        return granted
