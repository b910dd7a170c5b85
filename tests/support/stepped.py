"""A runtime whose clock the test moves, and a small API server in memory for it to talk to."""

import math
import time
from collections import Counter

from imexd.common.problem import unexpected
from imexd.common.runtime import REST_AFTER_A_BUG, Runtime
from imexd.kube.api import ApiError, refusal
from imexd.sim.store import Store, matches, merge

EPOCH = time.time()


class SteppedWorker:
    def __init__(self, runtime, job, work, crashed, finish):
        self._runtime, self.job = runtime, job
        self._work, self._crashed, self._finish = work, crashed, finish
        self.started = self.stopped = self.blocked = False
        self.due = 0

    def start(self):
        self.started = True
        self.wake()

    def wake(self):
        self.due = self._runtime.now()

    def stop(self, within):
        if self.started and not self.stopped:
            self.stopped = True
            self._finish()

    def run(self):
        self.due = math.inf
        try:
            rest = self._work()
        except Exception as error:
            if not self._runtime.expects_bugs:
                raise
            self._crashed(unexpected(self.job, error))
            rest = REST_AFTER_A_BUG
        self.due = min(self.due, self._runtime.now() + (rest and max(rest, 1e-6)))


class SteppedRuntime(Runtime):
    def __init__(self):
        super().__init__()
        self.random.seed(0)
        self.clock, self.skew, self.workers = 1000.0, 0, []
        self.expects_bugs = False

    def now(self):
        return self.clock

    def wall(self):
        return EPOCH + self.clock + self.skew

    def worker(self, job, work, crashed, finish=lambda: None):
        self.workers.append(SteppedWorker(self, job, work, crashed, finish))
        return self.workers[-1]

    def run(self, seconds=1):
        end = self.clock + seconds
        for _ in range(200_000):
            able = [w for w in self.workers if w.started and not w.stopped and not w.blocked]
            worker = min(able, key=lambda each: each.due, default=None)
            if not worker or worker.due > end:
                self.clock = end
                return
            self.clock = max(self.clock, worker.due)
            self.workers.append(self.workers.pop(self.workers.index(worker)))  # take turns
            worker.run()
        raise AssertionError("a worker never rests")


class MemoryWatch:
    def __init__(self, api, kind, query, seconds, wake):
        self._api, self._kind, self._selector = api, kind, query.get("labelSelector", "")
        self._position, self._ends_at = int(query["resourceVersion"]), api.runtime.now() + seconds
        self.wake, self.broken = wake, False
        self._first, self._bookmark_at = self._position, api.runtime.now() + 60
        self._alarm = api.runtime.worker("ending a watch", self._ring, None)
        self._alarm.start()

    def _ring(self):
        self.wake()
        rest = self._ends_at - self._api.runtime.now()
        return min(rest, 60) if rest > 0 else math.inf

    def read(self):
        if self.broken == "cleanly":
            return None
        if self.broken == "silently":
            return []
        if self.broken:
            raise ApiError(0, "api-unreachable", "connection reset", "")
        events = []
        for kind, before, after in self._api.store.history[self._position :]:
            self._position += 1
            stays = matches(after, self._selector)
            if kind == self._kind and (stays or matches(before, self._selector)):
                version = {"metadata": {"resourceVersion": str(self._position)}}
                resource = merge(after if stays else before, version)
                events.append({"type": "MODIFIED" if stays else "DELETED", "object": resource})
        if self._api.runtime.now() >= self._bookmark_at:
            self._bookmark_at += 60
            if self._position > self._first:  # as on a real server, none until something changes
                version = {"metadata": {"resourceVersion": str(self._position)}}
                events.append({"type": "BOOKMARK", "object": version})
        return events or (None if self._api.runtime.now() >= self._ends_at else [])

    def close(self):
        self._api.runtime.workers = [w for w in self._api.runtime.workers if w is not self._alarm]
        self._api.watches.pop(self, None)


class MemoryApi:
    def __init__(self, runtime):
        self.runtime, self.store, self.errors = runtime, Store(), Counter()
        self.watches, self.calls = {}, []
        self.fault = lambda method, kind: None  # an HTTP status to refuse with

    def connect(self):
        pass

    def put(self, kind, name, **changes):
        """Write as somebody else."""
        stored = self.store.get(kind, name) or {"metadata": {"name": name}}
        return self._changed(self.store.put(kind, merge(stored, changes)))

    def delete(self, kind, name):
        self._changed(self.store.delete(kind, name))

    def cut(self, how="abruptly"):
        for watch in self.watches:
            watch.broken = how
        self._changed(None)

    def count(self, method, kind):
        return self.calls.count((method, kind))

    def watch(self, path, query, seconds, wake):
        kind, _ = self._admit("WATCH", path)
        watch = MemoryWatch(self, kind, query, seconds, wake)
        self.watches[watch] = None
        return watch

    def request(self, method, path, body=None, query=None):
        kind, name = self._admit(method, path)
        code, answer = self.store.answer(method, kind, name, query or {}, body or {})
        if code >= 300:
            raise refusal(code, answer)
        return answer if method == "GET" else self._changed(answer)

    def _admit(self, method, path):
        kind, _, name = path.partition("/v1/")[2].removeprefix("namespaces/ns/").partition("/")
        self.calls.append((method, kind))
        if status := self.fault(method, kind):
            raise refusal(status, {"message": "injected"})
        return kind, name

    def _changed(self, resource):
        for watch in self.watches:
            watch.wake()
        return resource
