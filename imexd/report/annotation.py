"""Keep this node's report in an annotation on its pod.

Every patch reaches each member's watch, so reports are batched and rationed. The loss of readiness
is exempt: it cannot be written more often than its return.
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
from imexd.status.published import PASSENGER

# A report waits until it has stopped changing, but not for ever.
QUIET, URGENT, LONGEST_WAIT = 3.0, 0.3, 10.0
# Writes at once, and then each second: of what peers act on, and of what only people read.
STATE_RATION, DETAIL_RATION = (10, 1 / 15), (8, 1 / 60)
_STATE = ("ready", "daemon", "nodes_digest")
REREAD_UNWATCHED = 300


class StatusAnnotation:
    def __init__(
        self, pod: OwnPod, runtime: Runtime, trouble: Callable[[Problem | None], None]
    ) -> None:
        self._pod, self._runtime, self._trouble = pod, runtime, trouble
        self.worker = runtime.worker("publishing the status", self._pass, trouble, self._farewell)
        self._lock = threading.Lock()
        self._report: Json = {}
        self._passenger: Json = {}
        self._sent: Json = {}
        self._sent_text = self._shown_text = ""
        self._changed_at = self._waiting_since = self._retry_at = self._reread_at = 0.0
        self._state_budget = TokenBucket(*STATE_RATION)
        self._detail_budget = TokenBucket(*DETAIL_RATION)
        self._backoff = Backoff(runtime.random)
        pod.listeners.append(self._compare)

    def set(self, report: Json) -> None:
        with self._lock:
            self._passenger = {key: value for key, value in report.items() if key == PASSENGER}
            report = {key: value for key, value in report.items() if key != PASSENGER}
            if report == self._report:
                return
            self._note_change()
            self._report = report
        self.worker.start()

    def _compare(self, pod: Json) -> None:
        with self._lock:
            if (text := annotation(pod, STATUS_ANNOTATION)) == self._shown_text:
                return
            self._note_change()
            self._shown_text = text
        self.worker.wake()

    @property
    def _is_current(self) -> bool:
        written = self._report == self._sent and self._shown_text == self._sent_text
        return written or not self._report

    def _note_change(self) -> None:
        self._changed_at = self._runtime.now()
        if self._is_current:
            self._waiting_since = self._changed_at

    def _pass(self) -> float:
        now = self._runtime.now()
        if not self._pod.writable:
            return 1
        if now < self._retry_at:
            return self._retry_at - now
        due_at, budget = self._next_write(now)
        reread_at = math.inf if self._pod.watched or due_at < math.inf else self._reread_at
        if now < min(due_at, reread_at):
            if due_at == math.inf and self._pod.watched:
                self._trouble(None)  # nothing is left to write
            return min(due_at, reread_at) - now
        try:
            if now < due_at:
                self._pod.patch()
            else:
                self._send()
                if budget:
                    budget.take(now)
        except ApiError as error:
            self._trouble(None if self._pod.gone else error.problem)
            self._retry_at = self._runtime.now() + self._backoff.next_delay(error.retry_after)
        else:
            self._trouble(None)
            self._backoff.reset()
            self._reread_at = now + REREAD_UNWATCHED
        return 0

    def _next_write(self, now: float) -> tuple[float, TokenBucket | None]:
        with self._lock:
            report, sent = self._report, self._sent
            if self._is_current:
                return math.inf, None
            before = sent or versioned(self._shown_text, FORMAT)
            if field(before, "ready", False) and not report.get("ready"):
                return self._waiting_since + URGENT, None
            settled_at = min(self._changed_at + QUIET, self._waiting_since + LONGEST_WAIT)
            matters = report == sent or any(report.get(key) != sent.get(key) for key in _STATE)
            budget = self._state_budget if matters else self._detail_budget
            return max(settled_at, now + budget.wait(now)), budget

    def _send(self) -> None:
        report = self._report
        # The time lets a reader tell a report that an earlier container left behind.
        text = compact({"v": FORMAT, "at": int(self._runtime.wall()), **report, **self._passenger})
        self._sent_text = text  # a patch may take effect and still fail
        self._pod.patch(annotations={STATUS_ANNOTATION: text})
        with self._lock:
            self._sent, self._waiting_since = report, self._runtime.now()

    def _farewell(self) -> None:
        with contextlib.suppress(ApiError):
            if self._pod.writable and self._report != self._sent:
                self._send()
