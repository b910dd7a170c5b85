"""Posts Events on this pod. One that fails is dropped: the log and the status say the same."""

import math
import time
from collections import deque
from collections.abc import Callable

from imexd.common.pacing import TokenBucket
from imexd.common.problem import Problem
from imexd.common.records import Json
from imexd.common.runtime import Runtime
from imexd.kube.api import Api, ApiError, path_of
from imexd.peers.own_pod import OwnPod

BURST, PER_SECOND = 5, 1 / 60
_REST_AFTER_REFUSAL = 3600


class Events:
    def __init__(
        self, api: Api, pod: OwnPod, runtime: Runtime, trouble: Callable[[Problem | None], None]
    ) -> None:
        self._api, self._pod, self._runtime, self._trouble = api, pod, runtime, trouble
        self.worker = runtime.worker("posting Events", self._pass, trouble, self._post_all)
        self._queue: deque[tuple[Problem, bool, float]] = deque(maxlen=BURST)
        self._budget = TokenBucket(BURST, PER_SECOND)
        self._refused_until = -math.inf

    def add(self, problem: Problem, warning: bool) -> None:
        now = self._runtime.now()
        if now >= self._refused_until and self._budget.take(now):
            self._queue.append((problem, warning, self._runtime.wall()))
            self.worker.start()

    def _pass(self) -> float:
        self._post_all()
        self._trouble(None)
        return 1 if self._queue else math.inf

    def _post_all(self) -> None:
        while self._queue and self._pod.writable and self._pod.uid:
            try:
                body = self._event(*self._queue.popleft())
                self._api.request("POST", path_of("events", self._pod.namespace), body)
            except ApiError as error:
                if error.status == 403:  # the permission is optional
                    self._refused_until = self._runtime.now() + _REST_AFTER_REFUSAL
                    self._queue.clear()

    def _event(self, problem: Problem, warning: bool, at: float) -> Json:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))
        return {
            "metadata": {"generateName": f"{self._pod.name[:200]}."},
            "involvedObject": {**self._pod.reference(), "namespace": self._pod.namespace},
            "type": "Warning" if warning else "Normal",
            "reason": problem.code.title().replace("-", ""),
            "message": str(problem)[:1000],
            "source": {"component": "imexd", "host": self._pod.node},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
