"""Keeps a label on this Node while a job can run on it."""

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
_LAST_ATTEMPTS = 3  # to remove it when the supervisor ends, since no other may follow


def _label_of(node: Json) -> str | None:
    return field(node, "metadata.labels", {}).get(READY_LABEL)


class NodeLabel:
    def __init__(
        self, api: Api, pod: OwnPod, runtime: Runtime, trouble: Callable[[Problem | None], None]
    ) -> None:
        self._api, self._pod, self._runtime, self._trouble = api, pod, runtime, trouble
        self.worker = runtime.worker("labelling the Node", self._pass, trouble, self._finish)
        self._usable: bool | None = None
        self._mirror: Mirror[str | None] | None = None
        self._known_removed = False  # our last write removed it, and was answered
        # Only setting it is limited, which also bounds a fight with whoever keeps removing it.
        self._budget = TokenBucket(burst=5, per_second=1 / 30)
        self._backoff, self._retry_at = Backoff(runtime.random), 0.0
        pod.listeners.append(lambda _: self.worker.wake())
        self.worker.start()

    def set(self, usable: bool) -> None:
        if usable != self._usable:
            self._usable, self._retry_at = usable, self._retry_at if usable else 0
            self.worker.wake()

    def _pass(self) -> float:
        now, usable = self._runtime.now(), False if self._pod.ending else self._usable
        if now < self._retry_at:
            return self._retry_at - now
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
        differs = mirror.listed and mirror.items() != [wanted]
        # While the watch fails the copy proves nothing, and a label must not outlast its truth.
        if not (differs or (mirror.problem and not usable and not self._known_removed)):
            self._warn(mirror.problem)
            return math.inf
        if usable and (rest := self._budget.wait(now)):
            return rest
        try:
            mirror.store(self._write(wanted))
        except ApiError as error:
            self._warn(error.problem)
            self._retry_at = self._runtime.now() + self._backoff.next_delay(error.retry_after)
            return 0
        self._budget.take(now, int(usable))
        if mirror.items() == [wanted]:
            self._backoff.reset()
        else:  # the copy is behind, or a webhook undoes the write
            self._retry_at = self._runtime.now() + self._backoff.next_delay()
        return 0

    def _write(self, value: str | None) -> Json:
        self._known_removed, body = False, {"metadata": {"labels": {READY_LABEL: value}}}
        node = self._api.request("PATCH", path_of("nodes", name=self._pod.node), body)
        self._known_removed = value is None
        return node

    def _warn(self, why: Problem | None) -> None:
        cause = f"the Node's label {READY_LABEL} may be out of date: {why and why.cause}"
        fix = "let the account list, watch and patch nodes, and check NODE_NAME and the API server"
        self._trouble(why and Problem("node-label", cause, fix))

    def _finish(self) -> None:
        pod = self._pod
        if self._mirror:
            self._mirror.stop()
        if self._usable is not False and not pod.ending and pod.writable:
            with contextlib.suppress(ApiError):
                pod.patch()  # is the pod being deleted? SIGTERM can be quicker than the watch
        if pod.node and (self._usable is False or pod.ending or pod.gone):
            for _ in range(_LAST_ATTEMPTS):
                with contextlib.suppress(ApiError):
                    self._write(None)
                    return
