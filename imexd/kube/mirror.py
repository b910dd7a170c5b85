"""A local copy of some API objects, kept current by list and watch.

A watch is trusted while the server shows signs of life: events, a bookmark every minute, or an
end on time. After any other end the objects are listed again, since the server may have been
restored from a backup, and would then accept a watch from a version that it never reached.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.runtime import Backoff, Runtime
from imexd.kube.api import LONGEST_SILENCE, Api, ApiError, Watch

T = TypeVar("T")

# The server sends no bookmarks while no object of that kind changes in the whole cluster. Watches
# are then short, so that they end before the silence has lasted too long.
WATCH_SECONDS, SHORT_WATCH_SECONDS = (600, 1200), (75, 85)
_ON_TIME = 3
_HEALTHY_AFTER = 10  # a watch that has lasted this long resets the backoff
_LIST_GAP = 60  # an overloaded server ends watches early, and must not get a list for each
RELIST_SPREAD = 10  # a restarted server makes every node list again


def version_of(resource: Json) -> int:
    text = field(resource, "metadata.resourceVersion", "")
    return int(text) if text.isdecimal() else 0


def from_cache(version: int) -> dict[str, str]:
    """The query for a list that the server's cache can answer. A plain one would scan etcd."""
    return {"resourceVersion": str(version), "resourceVersionMatch": "NotOlderThan"}


def with_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {"labelSelector": ",".join(map("=".join, labels.items()))}


def named(name: str) -> dict[str, str]:
    """The one selector that the server indexes for every resource."""
    return {"fieldSelector": f"metadata.name={name}"}


class Mirror(Generic[T]):
    """Keeps what `parse` takes from each object, and calls `changed` from its own thread."""

    def __init__(
        self,
        api: Api,
        runtime: Runtime,
        path: str,
        selector: Mapping[str, str],
        parse: Callable[[Json], T],
        changed: Callable[[], None],
        not_older_than: int = 0,
    ) -> None:
        self.listed, self.listed_at = False, 0.0
        self.problem: Problem | None = None  # why the copy may be out of date
        self._api, self._runtime, self._path, self._selector = api, runtime, path, selector
        self._parse, self._changed = parse, changed
        self._lock = threading.Lock()
        self._items: dict[str, tuple[int, T]] = {}  # by name, with the resourceVersion
        self._position = 0  # the version up to which the copy is complete
        self._newest_seen: int | None = not_older_than  # None: list the very latest
        self._written: list[Json] = []  # our own writes, which a list under way may lack
        self._must_list, self._list_after_gap, self._gets_bookmarks = True, False, True
        self._watch: Watch | None = None
        self._opened_at = self._heard_at = self._ends_at = self._retry_at = 0.0
        self._backoff = Backoff(runtime.random)
        job = f"watching {path.rpartition('/')[2]}"
        self._worker = runtime.worker(job, self._pass, self._start_over, self._close_watch)
        self._worker.start()

    def items(self) -> list[T]:
        with self._lock:
            return [item for _, item in self._items.values()]

    def store(self, resource: Json) -> None:
        """Take in the answer to our own write, unless the watch is already past it."""
        with self._lock:
            if self._must_list:
                self._written.append(resource)
            if version_of(resource) > self._position:
                self._put(resource)

    def write(self, method: str, name: str, body: Json | list[Json], subresource: str = "") -> Json:
        """Write one object. After a conflict it is read again, so the caller can plan anew."""
        path = self._path if method == "POST" else f"{self._path}/{name}{subresource}"
        try:
            resource = self._api.request(method, path, body)
        except ApiError as error:
            if error.status == 422 and isinstance(body, list):  # a JSON patch's test failed
                error.status = 409
            if error.is_conflict:
                self.refresh(name)
            raise
        self.store(resource)
        return resource

    def refresh(self, name: str) -> None:
        # A list, since a 404 for a get can also come from a proxy or a server that is starting.
        version, resources = self._fetch(named(name))
        with self._lock:
            if name in self._items and self._items[name][0] <= version:
                del self._items[name]
            for resource in resources:
                if field(resource, "metadata.name", "") == name:
                    self._put(resource)

    def stop(self) -> None:
        self._worker.stop(0)
        if watch := self._watch:
            watch.close()

    def _put(self, resource: Json, *, deleted: bool = False) -> bool:
        name, version = field(resource, "metadata.name", ""), version_of(resource)
        known = self._items.get(name)
        if known and known[0] > version:
            return False
        self._newest_seen = max(self._newest_seen or 0, version)
        if deleted:
            return self._items.pop(name, None) is not None
        self._items[name] = version, self._parse(resource)
        return not known or known[1] != self._items[name][1]

    def _pass(self) -> float:
        if (too_soon := self._retry_at - self._runtime.now()) > 0:
            return too_soon
        try:
            if self._watch:
                return self._follow(self._watch)
            if self._must_list:
                self._list()
            else:
                self._open_watch()
        except ApiError as error:
            self._failed(error)
        return 0

    def _fetch(self, query: Mapping[str, str]) -> tuple[int, list[Json]]:
        answer = self._api.request("GET", self._path, query=query)
        if not version_of(answer) or "items" not in answer:  # it must not pass for an empty list
            cause = f"the answer to a list of {self._path} is not a list"
            raise ApiError(0, "api-error", cause, "check any proxy in front of the API server")
        return version_of(answer), field(answer, "items", [])

    def _list(self) -> None:
        with self._lock:
            self._written, floor = [], self._newest_seen
        version, resources = self._fetch(
            {**self._selector, **({} if floor is None else from_cache(floor))}
        )
        with self._lock:
            self._items, self._must_list = {}, False
            self._position = self._newest_seen = version
            newer = [each for each in self._written if version_of(each) > version]
            for resource in (*resources, *newer):
                self._put(resource)
        self.listed_at, self.listed, self._list_after_gap = self._runtime.now(), True, False
        self._changed()

    def _open_watch(self) -> None:
        query = {"resourceVersion": str(self._position), "allowWatchBookmarks": "true"}
        span = WATCH_SECONDS if self._gets_bookmarks else SHORT_WATCH_SECONDS
        seconds = self._runtime.random.randint(*span)
        if self._list_after_gap:
            seconds = max(1, round(self.listed_at + _LIST_GAP - self._runtime.now()))
        self._watch = self._api.watch(
            self._path, {**self._selector, **query}, seconds, self._worker.wake
        )
        self._opened_at = self._heard_at = self._runtime.now()
        self._ends_at, self._gets_bookmarks = self._opened_at + seconds, False
        self._set_problem(None)

    def _follow(self, watch: Watch) -> float:
        events, now = watch.read(), self._runtime.now()
        if events == [] and now < self._heard_at + LONGEST_SILENCE:
            return self._heard_at + LONGEST_SILENCE - now
        if not events:
            self._watch_ended(now)
            return 0
        changed, self._heard_at = False, now
        with self._lock:
            for event in events:
                kind, resource = field(event, "type", ""), field(event, "object", {})
                self._gets_bookmarks |= kind == "BOOKMARK"
                if version_of(resource) > self._position:
                    self._position = version_of(resource)
                    changed |= kind != "BOOKMARK" and self._put(resource, deleted=kind == "DELETED")
        if changed:
            self._changed()
        return 0

    def _watch_ended(self, now: float) -> None:
        self._close_watch()
        silent = now - self._heard_at >= LONGEST_SILENCE
        self._list_after_gap |= silent or abs(now - self._ends_at) >= _ON_TIME
        if self._list_after_gap:
            self._must_list = now >= self.listed_at + _LIST_GAP - _ON_TIME
            self._retry_at = now + self._backoff.next_delay()

    def _failed(self, error: ApiError) -> None:
        if error.status == 410:  # routine: our position is too old
            self._start_over(self.problem, self._runtime.random.uniform(0, RELIST_SPREAD))
            return
        if error.status == 504:  # the server is behind what we have seen, as after a restore
            self._newest_seen = None
        self._start_over(error.problem, error.retry_after)

    def _start_over(self, problem: Problem | None, not_before: float = 0) -> None:
        self._close_watch()
        self._must_list = True
        self._retry_at = self._runtime.now() + self._backoff.next_delay(not_before)
        self._set_problem(problem)

    def _close_watch(self) -> None:
        if watch := self._watch:
            self._watch = None
            watch.close()
            if self._runtime.now() - self._opened_at > _HEALTHY_AFTER:
                self._backoff.reset()

    def _set_problem(self, problem: Problem | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._changed()
