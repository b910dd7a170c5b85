"""A model of the API server, and of one node's unreliable way to it."""

import copy
import itertools
import time

from tests.simulation.clock import EPOCH

BOOKMARK_EVERY = 60  # if some object of the kind has changed since the watch began


class RefusedError(Exception):
    """Its arguments are the status and the message."""


def merge(target, patch):
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    merged = base | {key: merge(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(EPOCH + seconds))


def _selects(query, resource):
    metadata = resource["metadata"]
    if terms := query.get("labelSelector"):
        pairs = (term.partition("=") for term in terms.split(","))
        if any(metadata.get("labels", {}).get(key) != value for key, _, value in pairs):
            return False
    if term := query.get("fieldSelector"):
        path, _, value = term.partition("=")
        part, key = path.split(".")
        return resource[part].get(key) == value
    return True


def _json_patch(resource, steps):
    resource = copy.deepcopy(resource)
    for step in steps:
        *parents, last = (int(x) if x.isdigit() else x for x in step["path"].split("/")[1:])
        try:
            target = resource
            for key in parents:
                target = target[key]
            if step["op"] == "add":
                target[last] = step["value"]
            elif step["op"] == "remove":
                del target[last]
            elif target[last] != step["value"]:
                raise LookupError
        except LookupError:
            raise RefusedError(422, "the patch's test failed") from None
    return resource


class Server:
    """Stored objects are never changed in place, so a copy of the dict is a backup."""

    def __init__(self, clock):
        self.clock, self.objects, self.history, self.watches = clock, {}, [], []
        self._uids = itertools.count(1)

    def get(self, kind, name):
        return self.objects.get((kind, name))

    def all(self, kind):
        return [resource for (k, _), resource in self.objects.items() if k == kind]

    def put(self, kind, resource):
        metadata = {
            "uid": f"uid-{next(self._uids)}",
            "creationTimestamp": stamp(self.clock.now),
            **resource["metadata"],
            "resourceVersion": str(len(self.history) + 1),
        }
        key = kind, metadata["name"]
        self._record(kind, self.objects.get(key), stored := {**resource, "metadata": metadata})
        self.objects[key] = stored
        return stored

    def patch(self, kind, name, changes):
        if (current := self.get(kind, name)) and (merged := merge(current, changes)) != current:
            return self.put(kind, merged)
        return current

    def delete(self, kind, name):
        if before := self.objects.pop((kind, name), None):
            self._record(kind, before, None)

    def has_silent_watch(self, node):
        return any(watch.silent and watch.node is node and watch.is_open for watch in self.watches)

    def backup(self):
        return dict(self.objects), list(self.history)

    def restore(self, backup):
        self.objects, self.history = dict(backup[0]), list(backup[1])
        for watch in self.watches[:]:
            watch.break_off()

    def _record(self, kind, before, after):
        self.history.append((kind, before, after))
        for watch in self.watches:
            if watch.kind == kind:
                watch.notify()

    def answer(self, method, kind, name, body, query):
        if method == "GET" and not name:
            if int(query.get("resourceVersion", 0)) > len(self.history):
                raise RefusedError(504, "Too large resource version")
            items = [each for each in self.all(kind) if _selects(query, each)]
            return {"metadata": {"resourceVersion": str(len(self.history))}, "items": items}
        if method == "POST":
            if kind != "events" and self.get(kind, body["metadata"]["name"]):
                raise RefusedError(409, "already exists")
            return body if kind == "events" else self.put(kind, body)
        if not (current := self.get(kind, name)):
            raise RefusedError(404, "not found")
        if method == "GET":
            return current
        if isinstance(body, list):
            return self.put(kind, _json_patch(current, body))
        for key in ("uid", "resourceVersion"):
            if body["metadata"].get(key) not in (None, current["metadata"][key]):
                raise RefusedError(409, f"its {key} is another")
        if method == "PATCH":
            return self.patch(kind, name, body)
        kept = {key: current["metadata"][key] for key in ("uid", "creationTimestamp")}
        return self.put(kind, {**body, "metadata": body["metadata"] | kept})


class Watch:
    """Like the real one, it accepts a version from the future, and is silent until that comes."""

    def __init__(self, client, kind, query, seconds, wake):
        self.kind, self.node, self.silent = kind, client.node, False
        self._client, self._server, self._query, self._wake = client, client.server, query, wake
        self._position = self._arrived = int(query["resourceVersion"])
        self._ends_at, self._broken = client.server.clock.now + seconds, False
        self._opened_on, self._bookmark_due = self._position, False
        client.process.after(seconds, wake)
        client.process.after(BOOKMARK_EVERY, self._bookmark)
        self._server.watches = [*(each for each in self._server.watches if each.is_open), self]
        self.notify()

    def notify(self):
        def arrive(upto=len(self._server.history)):  # noqa: B008
            self._arrived = max(self._arrived, upto)
            self._wake()

        self._client.process.after(self.node.watch_lag, arrive)

    def _bookmark(self):
        if self in self._server.watches:
            changes = self._server.history[self._opened_on : self._arrived]
            self._bookmark_due = any(kind == self.kind for kind, _, _ in changes)
            self._client.process.after(BOOKMARK_EVERY, self._bookmark)
            self._wake()

    @property
    def is_open(self):
        return self._client.process.alive

    def break_off(self):
        self._broken = True
        self._wake()

    def close(self):
        if self in self._server.watches:
            self._server.watches.remove(self)

    def read(self):
        now = self._server.clock.now
        if self._broken:
            raise self._client.error(0, "the connection broke")
        if self.silent:
            return []
        events, start = [], self._position
        for version, (kind, before, after) in enumerate(
            self._server.history[start : self._arrived], start + 1
        ):
            self._position = version
            if kind == self.kind and after and _selects(self._query, after):
                events.append({"type": "MODIFIED", "object": after})
            elif kind == self.kind and before and _selects(self._query, before):
                gone = merge(before, {"metadata": {"resourceVersion": str(version)}})
                events.append({"type": "DELETED", "object": gone})
        if self._bookmark_due:
            self._bookmark_due, version = False, {"resourceVersion": str(self._position)}
            events.append({"type": "BOOKMARK", "object": {"metadata": version}})
        if events and self.node.repeats_events:
            events += events
        return events or (None if now >= self._ends_at else [])


class Client:
    """A subclass says what `error` to raise for a status, which is 0 if no answer came."""

    def __init__(self, server, node, process):
        self.server, self.node, self.process = server, node, process

    def request(self, method, path, body=None, query=None):
        kind, name = self._admit(path)
        only_reads = method == "GET" or body == {"metadata": {"uid": self.process.pod.uid}}
        self.node.api_writes += not only_reads
        try:
            answer = self.server.answer(method, kind, name, body, query or {})
        except RefusedError as refused:
            raise self.error(*refused.args) from None
        if self.node.api_fault == "unanswered":
            raise self.error(0, "no answer, though it took effect")
        return answer

    def watch(self, path, query, seconds, wake):
        return Watch(self, self._admit(path)[0], query, seconds, wake)

    def _admit(self, path):
        if isinstance(status := self.node.api_fault, int):
            raise self.error(status, "injected")
        words = path.split("/")
        at = words.index("namespaces") + 2 if "namespaces" in words else words.index("nodes")
        kind, name, *_ = (*words[at:], "")
        return kind, name
