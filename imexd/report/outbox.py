"""The publisher in Kubernetes: the pod's annotation, Events, and the Node's label."""

import functools
import threading
from collections.abc import Callable

from imexd.common.problem import Problem
from imexd.common.records import Json
from imexd.common.runtime import Runtime
from imexd.kube.api import Api
from imexd.peers.own_pod import OwnPod
from imexd.report.annotation import StatusAnnotation
from imexd.report.events import Events
from imexd.report.node_label import NodeLabel
from imexd.report.publisher import Publisher


class Outbox(Publisher):
    """Each kind of write has its own worker, so that a slow one holds up no other."""

    def __init__(
        self,
        api: Api,
        pod: OwnPod,
        runtime: Runtime,
        trouble: Callable[[Problem | None], None],
        *,
        label_node: bool = False,
    ) -> None:
        """`trouble` is told why the writes do not get through, and None once they do."""
        self._runtime, self._trouble = runtime, trouble
        self._troubles: list[Problem | None] = [None] * 3
        self._lock = threading.Lock()
        told = [functools.partial(self._note, kind) for kind in range(3)]
        self._label = NodeLabel(api, pod, runtime, told[0]) if label_node else None
        self._annotation = StatusAnnotation(pod, runtime, told[1])
        self._events = Events(api, pod, runtime, told[2])

    def publish(self, report: Json) -> None:
        self._annotation.set(report)

    def announce(self, problem: Problem, *, warning: bool) -> None:
        self._events.add(problem, warning)

    def set_usable(self, usable: bool) -> None:
        if self._label:
            self._label.set(usable)

    def detach(self, within: float) -> None:
        deadline = self._runtime.now() + within
        workers = [each.worker for each in (self._label, self._annotation, self._events) if each]
        for worker in workers:  # so that they finish side by side
            worker.stop(0)
        for worker in workers:
            worker.stop(max(0, deadline - self._runtime.now()))

    def _note(self, kind: int, problem: Problem | None) -> None:
        with self._lock:
            if problem != self._troubles[kind]:
                self._troubles[kind] = problem
                self._trouble(next(filter(None, self._troubles), None))
