import queue
import random

from imexd.common import runtime
from imexd.common.runtime import Backoff, Runtime


def test_retries_grow_to_30_s_and_are_spread_out():
    backoff = Backoff(random.Random(0))
    delays = [backoff.next_delay() for _ in range(200)]

    assert delays[0] <= 1 < 7.5 <= min(delays[5:]) < 12 < 26 < max(delays) <= 30
    assert backoff.next_delay(at_least=60) > 60


def test_a_worker_outlives_a_bug_even_in_reporting_one(monkeypatch):
    monkeypatch.setattr(runtime, "REST_AFTER_A_BUG", 0.01)
    told = queue.Queue()

    def crashed(problem):
        told.put(problem)
        raise MemoryError

    worker = Runtime().worker("dividing", lambda: 1 / 0, crashed, lambda: told.put("finished"))
    worker.start()
    first, second = told.get(timeout=60), told.get(timeout=60)
    worker.stop(60)

    assert first == second
    assert first.cause.startswith("dividing failed: ZeroDivisionError")
    assert told.queue[-1] == "finished"
