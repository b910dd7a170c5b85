"""Ways to not do something too often."""

TICK = 2  # waking costs an idle node more than its work does, so all periodic work shares ticks


def on_tick(at: float, origin: float) -> float:
    """The last tick that is not after `at`."""
    return origin + (at - origin + 1e-6) // TICK * TICK


def doubling(first: float, most: float, attempt: int) -> float:
    return min(most, first * (1 << min(attempt, 30)))


class TokenBucket:
    def __init__(self, burst: float, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._tokens, self._filled_at = burst, 0.0

    def take(self, now: float, wanted: int = 1) -> int:
        """How many of `wanted` may go ahead."""
        self._fill(now)
        granted = min(wanted, int(self._tokens))
        self._tokens -= granted
        return granted

    def wait(self, now: float) -> float:
        """Seconds until one may go ahead."""
        self._fill(now)
        return 0 if self._tokens >= 1 else (1.001 - self._tokens) / self._per_second

    def _fill(self, now: float) -> None:
        self._tokens = min(self._burst, self._tokens + (now - self._filled_at) * self._per_second)
        self._filled_at = now
