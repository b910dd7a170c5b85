"""A local copy of some API objects, kept current by list and watch."""

import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.runtime import Backoff, Runtime
from imexd.kube.api import Api, ApiError, Watch

T = TypeVar("T")

# How long a watch lasts, and so the longest that a silent connection can hide a change.
WATCH_SECONDS = (60, 90)
_PUNCTUAL = 3  # how far from its time a watch may end
_HEALTHY_WATCH = 10
# An overloaded server ends watches early, and must not get a list for each of them.
_LIST_GAP = 60
# A restarted server makes every node list again. This spreads them out.
RELIST_SPREAD = 10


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
    """Keeps only what `parse` takes from each object, and calls `changed` from its own worker.

    After a watch that did not end on time the server may have been restored from a backup, and
    would accept a watch from a version that it never reached or has given out twice. So the mirror
    lists again, and a quiet cluster pays nothing.
    """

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
        self.listed = False
        self.problem: Problem | None = None
        self._api, self._runtime, self._path, self._selector = api, runtime, path, selector
        self._parse, self._changed = parse, changed
        self._items: dict[str, tuple[int, T]] = {}
        self._position = 0
        self._newest_seen: int | None = not_older_than  # None: ask for the very latest
        self._written: list[Json] = []  # since the last list began, if it is still under way
        self._must_list, self._doubted = True, False
        self._lock = threading.Lock()
        self._watch: Watch | None = None
        self.listed_at = self._opened_at = self._ends_at = self._retry_at = 0.0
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
        self.listed_at, self.listed, self._doubted = self._runtime.now(), True, False
        self._changed()

    def _open_watch(self) -> None:
        query = {"resourceVersion": str(self._position), "allowWatchBookmarks": "true"}
        seconds = self._runtime.random.randint(*WATCH_SECONDS)
        if self._doubted:
            seconds = max(1, round(self.listed_at + _LIST_GAP - self._runtime.now()))
        self._watch = self._api.watch(
            self._path, {**self._selector, **query}, seconds, self._worker.wake
        )
        self._opened_at = self._runtime.now()
        self._ends_at = self._opened_at + seconds
        self._set_problem(None)

    def _follow(self, watch: Watch) -> float:
        events = watch.read()
        if events is None:
            self._watch_ended(self._runtime.now())
            return 0
        changed = False
        with self._lock:
            for event in events:
                kind, resource = field(event, "type", ""), field(event, "object", {})
                if version_of(resource) > self._position:
                    self._position = version_of(resource)
                    changed |= kind != "BOOKMARK" and self._put(resource, deleted=kind == "DELETED")
        if changed:
            self._changed()
        return 0 if events else WATCH_SECONDS[1]

    def _watch_ended(self, now: float) -> None:
        self._doubted |= abs(now - self._ends_at) >= _PUNCTUAL
        if self._doubted and now >= self.listed_at + _LIST_GAP - _PUNCTUAL:
            self._start_over(self.problem)
            return
        self._close_watch()
        if self._doubted:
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
            if self._runtime.now() - self._opened_at > _HEALTHY_WATCH:
                self._backoff.reset()

    def _set_problem(self, problem: Problem | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._changed()
