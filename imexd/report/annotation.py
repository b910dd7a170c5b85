"""Keeps this node's report in an annotation on its pod.

Every patch reaches each member's watch, so writes are batched and rate-limited. The news that the
node is no longer ready or usable is exempt: it cannot come more often than the opposite.
"""

import contextlib
import math
import threading
from collections.abc import Callable

from imexd.common.pacing import TokenBucket
from imexd.common.problem import Problem
from imexd.common.records import Json, compact, field, versioned
from imexd.common.runtime import Backoff, Runtime
from imexd.kube.api import ApiError
from imexd.peers.own_pod import OwnPod
from imexd.peers.pods.objects import FORMAT, STATUS_ANNOTATION, annotation
from imexd.status.published import HISTORY

# Seconds. A report waits until it has stopped changing, but not for ever.
QUIET, URGENT, LONGEST_WAIT = 3.0, 0.3, 10.0
_REREAD_UNWATCHED = 300
_GREEN = "ready", "usable"
_ACTED_ON = (*_GREEN, "daemon", "nodes_digest")  # the other keys are only read by people


class StatusAnnotation:
    def __init__(
        self, pod: OwnPod, runtime: Runtime, trouble: Callable[[Problem | None], None]
    ) -> None:
        self._pod, self._runtime, self._trouble = pod, runtime, trouble
        self.worker = runtime.worker("publishing the status", self._pass, trouble, self._finish)
        self._lock = threading.Lock()
        self._report: Json = {}  # without the history, which alone is no reason to write
        self._whole_report: Json = {}
        self._sent: Json = {}
        self._sent_text = self._text_on_pod = ""
        self._changed_at = self._waiting_since = self._retry_at = self._reread_at = 0.0
        self._state_budget = TokenBucket(burst=10, per_second=1 / 15)
        self._detail_budget = TokenBucket(burst=8, per_second=1 / 60)
        self._backoff = Backoff(runtime.random)
        pod.listeners.append(self._saw_pod)

    def set(self, whole_report: Json) -> None:
        report = {key: value for key, value in whole_report.items() if key != HISTORY}
        with self._lock:
            self._whole_report = whole_report
            if report == self._report:
                return
            self._note_change()
            self._report = report
        self.worker.start()

    def _saw_pod(self, pod: Json) -> None:
        with self._lock:
            if (text := annotation(pod, STATUS_ANNOTATION)) == self._text_on_pod:
                return
            self._note_change()
            self._text_on_pod = text
        self.worker.wake()

    def _is_current(self) -> bool:
        written = self._report == self._sent and self._text_on_pod == self._sent_text
        return written or not self._report

    def _note_change(self) -> None:
        self._changed_at = self._runtime.now()
        if self._is_current():
            self._waiting_since = self._changed_at

    def _pass(self) -> float:
        now = self._runtime.now()
        if not self._pod.writable or now < self._retry_at:
            return self._retry_at - now if self._pod.writable else 1
        due_at, budget = self._next_write(now)
        if due_at == math.inf and self._pod.watched:
            self._trouble(None)
            return math.inf
        only_reread = due_at == math.inf  # no watch would show that somebody has edited it
        if (rest := (self._reread_at if only_reread else due_at) - now) > 0:
            return rest
        try:
            self._pod.patch() if only_reread else self._send()
        except ApiError as error:
            self._trouble(None if self._pod.gone else error.problem)
            self._retry_at = self._runtime.now() + self._backoff.next_delay(error.retry_after)
            return 0
        if budget:
            budget.take(now)
        self._trouble(None)
        self._backoff.reset()
        self._reread_at = now + _REREAD_UNWATCHED
        return 0

    def _next_write(self, now: float) -> tuple[float, TokenBucket | None]:
        """When it is due, and the limit that it counts against."""
        with self._lock:
            report, sent = self._report, self._sent
            if self._is_current():
                return math.inf, None
            shown = sent or versioned(self._text_on_pod, FORMAT)
            if any(field(shown, key, False) and not report.get(key) for key in _GREEN):
                return self._waiting_since + URGENT, None
            settled_at = min(self._changed_at + QUIET, self._waiting_since + LONGEST_WAIT)
            matters = report == sent or any(report.get(key) != sent.get(key) for key in _ACTED_ON)
            budget = self._state_budget if matters else self._detail_budget
            return max(settled_at, now + budget.wait(now)), budget

    def _send(self) -> None:
        with self._lock:
            report = self._report
            # The time lets a reader tell a report that an earlier container left behind.
            text = compact({"v": FORMAT, "at": int(self._runtime.wall()), **self._whole_report})
            self._sent_text = text  # set first: a patch may take effect and still fail
        self._pod.patch(annotations={STATUS_ANNOTATION: text})
        with self._lock:
            self._sent, self._waiting_since = report, self._runtime.now()

    def _finish(self) -> None:
        with contextlib.suppress(ApiError):
            if self._pod.writable and not self._is_current():
                self._send()
