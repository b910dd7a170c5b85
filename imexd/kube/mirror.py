"""A local copy of some API objects, kept current by list and watch."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from imexd.kube.api import Api, ApiError
from imexd.pacing import Backoff
from imexd.problem import Problem
from imexd.records import Json, field

T = TypeVar("T")

# How long a watch lasts, and so the longest that a silent connection can hide a change.
WATCH_SECONDS = (60, 90)
_HEALTHY_WATCH = 10
# A restarted server tells every node at once to list again. This spreads them out.
RELIST_SPREAD = 10


def version_of(resource: Json) -> int:
    text = field(resource, "metadata.resourceVersion", "")
    return int(text) if text.isdecimal() else 0


def from_cache(version: int) -> dict[str, str]:
    """The query for a list that the server's cache can answer. A plain one would scan etcd."""
    return {"resourceVersion": str(version), "resourceVersionMatch": "NotOlderThan"}


def with_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {"labelSelector": ",".join(map("=".join, labels.items()))}


class Mirror(Generic[T]):
    """Keeps only what `parse` takes from each object, and calls `changed` from its own thread."""

    def __init__(
        self,
        api: Api,
        path: str,
        selector: Mapping[str, str],
        parse: Callable[[Json], T],
        changed: Callable[[], None],
        not_older_than: int = 0,
    ) -> None:
        self.listed = False
        self.problem: Problem | None = None
        self._api, self._path, self._selector = api, path, selector
        self._parse, self._changed = parse, changed
        self._items: dict[str, tuple[int, T]] = {}
        self._position: int | None = not_older_than  # None: ask for the very latest
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._watch: Any = None
        threading.Thread(target=self._run, daemon=True).start()

    def items(self) -> list[T]:
        with self._lock:
            return [item for _, item in self._items.values()]

    def store(self, resource: Json) -> None:
        """Take in the answer to our own write, unless the watch is already past it."""
        with self._lock:
            if version_of(resource) > (self._position or 0):
                self._put(resource)

    def refresh(self, name: str) -> None:
        """Read one object directly, for when the copy has proved stale."""
        try:
            resource = self._api.request("GET", f"{self._path}/{name}")
        except ApiError as error:
            if error.status != 404:
                raise
            with self._lock:
                self._items.pop(name, None)
        else:
            with self._lock:
                self._put(resource)

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(Exception):  # it may be closed, or not open yet
            self._watch.shutdown()

    def _put(self, resource: Json, *, deleted: bool = False) -> bool:
        name, version = field(resource, "metadata.name", ""), version_of(resource)
        known = self._items.get(name)
        if known and known[0] > version:
            return False
        if deleted:
            return self._items.pop(name, None) is not None
        self._items[name] = version, self._parse(resource)
        return not known or known[1] != self._items[name][1]

    def _run(self) -> None:
        backoff, must_list = Backoff(), True
        while not self._stopped.is_set():
            began, retry_after = time.monotonic(), 0
            try:
                if must_list:
                    self._list()
                    must_list = False
                self._follow()
                if time.monotonic() - began > _HEALTHY_WATCH:
                    backoff.reset()
                    continue
            except ApiError as error:
                retry_after = error.retry_after
                if error.status in (410, 504):  # our position is too old, or ahead after a restore
                    self._position = None if must_list else self._position
                    must_list = True
                if error.status == 410:
                    self._stopped.wait(random.uniform(0.1, RELIST_SPREAD))
                    continue
                self._set_problem(error.problem)
            self._stopped.wait(backoff.next_delay(retry_after))

    def _list(self) -> None:
        query = dict(self._selector)
        if self._position is not None:
            query |= from_cache(self._position)
        answer = self._api.request("GET", self._path, query=query)
        with self._lock:
            written_since = self._items if self._position is not None else {}
            self._position = version_of(answer)
            self._items = {k: item for k, item in written_since.items() if item[0] > self._position}
            for resource in field(answer, "items", []):
                self._put(resource)
        self.listed = True
        self._changed()

    def _follow(self) -> None:
        query = {"resourceVersion": str(self._position), "allowWatchBookmarks": "true"}
        seconds = random.randint(*WATCH_SECONDS)
        self._watch = self._api.watch(self._path, {**self._selector, **query}, seconds)
        if self._stopped.is_set():
            self._watch.close()
            return
        self._set_problem(None)
        for event in self._api.events(self._watch):
            kind, resource = field(event, "type", ""), field(event, "object", {})
            with self._lock:
                self._position = version_of(resource) or self._position
                changed = kind != "BOOKMARK" and self._put(resource, deleted=kind == "DELETED")
            if changed:
                self._changed()

    def _set_problem(self, problem: Problem | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._changed()
