"""Take turns at adding rows. All write to one object, so nodes that start together would conflict.

Labelling the pod draws the ticket. The order only saves retries: nothing depends on it.
"""

from imexd.kube.api import Api, path_of
from imexd.kube.mirror import from_cache, version_of, with_labels
from imexd.peers.driver.rows import Rows
from imexd.peers.membership import Step
from imexd.peers.model import View
from imexd.peers.own_pod import OwnPod
from imexd.records import field
from imexd.runtime import Runtime

_PATIENCE = 1  # with a queue that does not move


class JoinQueue:
    def __init__(self, api: Api, pod: OwnPod, runtime: Runtime, labels: dict[str, str]) -> None:
        self._api, self._namespace, self._node = api, pod.namespace, pod.node
        self._runtime, self._labels, self._ticket = runtime, labels, pod.version
        self._ahead: list[str] | None = None
        self._rows_seen, self._moved_at = -1, 0.0

    def wait(self, rows: Rows) -> Step | None:
        """What to do until it is this node's turn, or None if it is."""
        if self._ahead is None:
            return Step(View(), self._look_ahead)
        now = self._runtime.now()
        if len(rows.taken) != self._rows_seen:
            self._rows_seen, self._moved_at = len(rows.taken), now
        rest = self._moved_at + _PATIENCE - now
        if rest > 0 and self._ahead and self._ahead[-1] not in rows.taken.values():
            return Step(View(), look_again_in=rest)
        return None

    def _look_ahead(self) -> None:
        self._ahead = []  # if the list fails, go without
        query = with_labels(self._labels) | from_cache(self._ticket)
        pods = self._api.request("GET", path_of("pods", self._namespace), query=query)
        earlier = [pod for pod in field(pods, "items", []) if version_of(pod) < self._ticket]
        nodes = [field(pod, "spec.nodeName", "") for pod in sorted(earlier, key=version_of)]
        self._ahead = [node for node in nodes if node != self._node]
