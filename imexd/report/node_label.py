"""Keep a label on this Node while a job can run on it."""

import contextlib
import math
from collections.abc import Callable

from imexd.common.pacing import TokenBucket
from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.runtime import Backoff, Runtime
from imexd.kube.api import Api, ApiError, path_of
from imexd.kube.mirror import Mirror, named
from imexd.peers.own_pod import OwnPod

READY_LABEL = "imexd/ready"
# Only setting it is rationed, which also bounds a fight with whoever keeps taking it off.
_RATION = 5, 1 / 30


def _label_of(node: Json) -> str | None:
    return field(node, "metadata.labels", {}).get(READY_LABEL)


class NodeLabel:
    def __init__(
        self, api: Api, pod: OwnPod, runtime: Runtime, trouble: Callable[[Problem | None], None]
    ) -> None:
        self._api, self._pod, self._runtime, self._trouble = api, pod, runtime, trouble
        self.worker = runtime.worker("labelling the Node", self._pass, trouble, self._farewell)
        self.remove_at_end = False
        self._usable: bool | None = None
        self._mirror: Mirror[str | None] | None = None
        self._budget = TokenBucket(*_RATION)
        self._backoff = Backoff(runtime.random)
        self._retry_at = 0.0
        pod.listeners.append(lambda _: self.worker.wake())
        self.worker.start()

    def set(self, usable: bool) -> None:
        if usable != self._usable:
            self._usable = usable
            self.worker.wake()

    def _pass(self) -> float:
        now = self._runtime.now()
        if now < self._retry_at:
            return self._retry_at - now
        usable = False if self._pod.ending else self._usable
        if usable is None or not self._pod.node:
            return math.inf
        mirror = self._mirror = self._mirror or Mirror(
            self._api,
            self._runtime,
            path_of("nodes"),
            named(self._pod.node),
            _label_of,
            self.worker.wake,
        )
        wanted = "true" if usable else None
        if not mirror.listed or mirror.items() == [wanted]:
            self._trouble(mirror.problem and self._problem(mirror.problem))
            return math.inf
        if usable and (rest := self._budget.wait(now)):
            return rest
        try:
            mirror.store(self._write(wanted))
        except ApiError as error:
            self._trouble(self._problem(error.problem))
            self._retry_at = self._runtime.now() + self._backoff.next_delay(error.retry_after)
            return 0
        self._budget.take(now, int(usable))
        if mirror.items() == [wanted]:
            self._backoff.reset()
        else:  # the copy is behind, or a webhook undoes the write
            self._retry_at = self._runtime.now() + self._backoff.next_delay()
        return 0

    def _write(self, value: str | None) -> Json:
        body = {"metadata": {"labels": {READY_LABEL: value}}}
        return self._api.request("PATCH", path_of("nodes", name=self._pod.node), body)

    def _problem(self, problem: Problem) -> Problem:
        cause = f"the Node's label {READY_LABEL} may be out of date: {problem.cause}"
        fix = "let the account list, watch and patch nodes, and check NODE_NAME and the API server"
        return Problem("node-label", cause, fix)

    def _farewell(self) -> None:
        if self._mirror:
            self._mirror.stop()
        with contextlib.suppress(ApiError):
            if not self.remove_at_end and not self._pod.ending and self._pod.writable:
                self._pod.patch()  # SIGTERM can be quicker than the watch
        with contextlib.suppress(ApiError):
            if self._pod.node and (self.remove_at_end or self._pod.ending or self._pod.gone):
                self._write(None)
