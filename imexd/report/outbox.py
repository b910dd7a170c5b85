"""What this node tells the cluster about itself: its status annotation, and Events."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from imexd.kube.api import Api, ApiError, path_of
from imexd.pacing import TokenBucket
from imexd.peers.own_pod import OwnPod
from imexd.peers.pods.objects import FORMAT, STATUS_ANNOTATION
from imexd.problem import Problem
from imexd.records import Json, compact
from imexd.runtime import Backoff, Runtime

# Every patch reaches each member's watch. So a report waits until it has stopped changing,
# but not for ever; only the loss of readiness is urgent.
QUIET, URGENT, LONGEST_WAIT = 3.0, 0.3, 10.0
EVENT_BURST, EVENTS_PER_SECOND = 5, 1 / 60


class Outbox:
    """Filled by the supervisor, and emptied by a thread of its own. Only `close` blocks."""

    def __init__(
        self, api: Api, pod: OwnPod, runtime: Runtime, trouble: Callable[[Problem | None], None]
    ) -> None:
        """`trouble` is told why the reports do not get through, and None once they do."""
        self._api, self._pod, self._runtime, self._trouble = api, pod, runtime, trouble
        self._worker = runtime.worker("publishing the status", self._pass, trouble, self._farewell)
        self._backoff = Backoff(runtime.random)
        self._lock = threading.Lock()
        self._report: Json = {}
        self._sent: Json = {}
        self._changed_at = self._waiting_since = 0.0
        self._events: deque[tuple[Problem, bool]] = deque(maxlen=EVENT_BURST)
        self._event_budget = TokenBucket(EVENT_BURST, EVENTS_PER_SECOND)
        self._events_allowed = True

    def publish(self, report: Json) -> None:
        with self._lock:
            if report == self._report:
                return
            self._changed_at = self._runtime.now()
            if self._report == self._sent:
                self._waiting_since = self._changed_at
            self._report = report
        self._worker.start()

    def announce(self, problem: Problem, *, warning: bool) -> None:
        if self._events_allowed and self._event_budget.take(self._runtime.now()):
            self._events.append((problem, warning))
            self._worker.start()

    def set_usable(self, usable: bool) -> None:
        self._usable = usable

    def close(self, within: float) -> None:
        self._worker.stop(within)

    def _pass(self) -> float:
        if not self._pod.writable:
            return 1
        try:
            if self.due_at() <= self._runtime.now():
                self.send_report()
                self._backoff.reset()
                self._trouble(None)
        except ApiError as error:
            self._trouble(error.problem)
            return self._backoff.next_delay(error.retry_after)
        self.send_events()
        return self.due_at() - self._runtime.now()

    def _farewell(self) -> None:
        with contextlib.suppress(ApiError):
            if self._pod.writable:
                self.send_report()
                self.send_events()

    def due_at(self) -> float:
        with self._lock:
            if self._report == self._sent or self._pod.gone:
                return math.inf
            if self._sent.get("ready") and not self._report["ready"]:
                return self._waiting_since + URGENT
            return min(self._changed_at + QUIET, self._waiting_since + LONGEST_WAIT)

    def send_report(self) -> None:
        report = self._report
        if report != self._sent and not self._pod.gone:
            # The time lets a reader tell a report that an earlier container left behind.
            text = compact({"v": FORMAT, "at": int(self._runtime.wall()), **report})
            self._pod.patch(annotations={STATUS_ANNOTATION: text})
            with self._lock:
                self._sent, self._waiting_since = report, self._runtime.now()

    def send_events(self) -> None:
        """An Event that fails is dropped: the log and the status say the same."""
        while self._events and self._events_allowed:
            try:
                body = self._event(*self._events.popleft())
                self._api.request("POST", path_of("events", self._pod.namespace), body)
            except ApiError as error:
                self._events_allowed = error.status != 403

    def _event(self, problem: Problem, warning: bool) -> Json:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._runtime.wall()))
        return {
            "metadata": {"generateName": f"{self._pod.name[:200]}."},
            "involvedObject": {**self._pod.reference(), "namespace": self._pod.namespace},
            "type": "Warning" if warning else "Normal",
            "reason": problem.code.title().replace("-", ""),
            "message": str(problem)[:1000],
            "source": {"component": "imexd", "host": self._pod.node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
