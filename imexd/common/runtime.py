"""Clocks, chance and threads. The rack simulation runs the same code on its own."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from imexd.common.pacing import doubling
from imexd.common.problem import Problem, unexpected

K = TypeVar("K")
T = TypeVar("T")

_LONGEST_REST = 3600
REST_AFTER_A_BUG = 5


class Backoff:
    """Growing delays, spread out so that nodes that failed together do not retry together."""

    def __init__(self, chance: random.Random, first: float = 1, most: float = 30) -> None:
        self._chance, self._first, self._most = chance, first, most
        self._attempt = 0

    def next_delay(self, at_least: float = 0) -> float:
        ceiling = doubling(self._first, self._most, self._attempt)
        self._attempt += 1
        return at_least + self._chance.uniform(ceiling / 4, ceiling)

    def reset(self) -> None:
        self._attempt = 0


class Worker:
    """A thread for calls that block, so that they hold nobody else up. No error ends it."""

    def __init__(
        self,
        job: str,
        work: Callable[[], float],
        crashed: Callable[[Problem], None],
        finish: Callable[[], None],
    ) -> None:
        self._job, self._work, self._crashed, self._finish = job, work, crashed, finish
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, within: float) -> None:
        self._stopping = True
        self.wake()
        if self._thread.ident:
            self._thread.join(within)

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._stopping:
                return self._finish()
            try:
                rest = self._work()
            except Exception as error:
                with contextlib.suppress(Exception):  # such as a second MemoryError
                    self._crashed(unexpected(self._job, error))
                rest = REST_AFTER_A_BUG
            self._woken.wait(min(rest, _LONGEST_REST))


class Runtime:
    def __init__(self) -> None:
        self.random = random.Random()

    def now(self) -> float:
        """Seconds that never step, and are the same for all processes of this node."""
        return time.monotonic()

    def wall(self) -> float:
        return time.time()

    def worker(
        self,
        job: str,
        work: Callable[[], float],
        crashed: Callable[[Problem], None],
        finish: Callable[[], None] = lambda: None,
    ) -> Worker:
        """`work` returns the seconds until it wants to be called again, unless woken."""
        return Worker(job, work, crashed, finish)


def run_blocking(calls: Mapping[K, Callable[[], T]], within: float) -> dict[K, T | Exception]:
    """Make calls that may hang, side by side. Returns the result or error of each that ended.

    No timeout bounds a name lookup or a stuck disk, so the others are left behind in their threads.
    """
    results: dict[K, T | Exception] = {}

    def call(key: K) -> None:
        try:
            results[key] = calls[key]()
        except Exception as error:
            results[key] = error

    deadline = time.monotonic() + within
    threads = []
    for key in calls:
        try:
            (thread := threading.Thread(target=call, args=(key,), daemon=True)).start()
            threads.append(thread)
        except RuntimeError as error:  # the node is out of processes
            results[key] = error
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(results)
