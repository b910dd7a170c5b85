"""The objects of the embedded API server, and the history of their changes."""

import threading
import time
import uuid

from imexd.common.records import Json, field


def merge(target: object, patch: object) -> object:
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    merged = base | {key: merge(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def matches(resource: Json | None, selector: str) -> bool:
    labels = field(resource, "metadata.labels", {})
    terms = [term.partition("=")[::2] for term in selector.split(",") if term]
    return resource is not None and all(labels.get(key) == value for key, value in terms)


class Store:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        # Entry n is the change to version n + 1: the kind, and the object before and after.
        self.history: list[tuple[str, Json | None, Json | None]] = []
        self._objects: dict[tuple[str, str], Json] = {}

    def get(self, kind: str, name: str) -> Json | None:
        return self._objects.get((kind, name))

    def select(self, kind: str, selector: str = "") -> list[Json]:
        with self.changed:
            return [o for (k, _), o in self._objects.items() if k == kind and matches(o, selector)]

    def put(self, kind: str, resource: Json) -> Json:
        with self.changed:
            name = field(resource, "metadata.name", "") or str(uuid.uuid4())
            metadata = {
                "uid": str(uuid.uuid4()),
                "creationTimestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
                **resource["metadata"],
                "name": name,
                "resourceVersion": str(len(self.history) + 1),
            }
            stored = {**resource, "metadata": metadata}
            self.history.append((kind, self.get(kind, name), stored))
            self._objects[kind, name] = stored
            self.changed.notify_all()
            return stored

    def answer(
        self, method: str, kind: str, name: str, query: dict[str, str], body: Json
    ) -> tuple[int, Json]:
        """The HTTP status and body for any request except a watch."""
        with self.changed:
            name = name or field(body, "metadata.name", "")
            current, latest = self.get(kind, name), len(self.history)
            if method == "POST":
                return (
                    (409, {"message": "already exists"}) if current else (201, self.put(kind, body))
                )
            if not name:
                if int(query.get("resourceVersion", 0)) > latest:
                    return 504, {"message": "Too large resource version"}
                items = self.select(kind, query.get("labelSelector", ""))
                return 200, {"metadata": {"resourceVersion": str(latest)}, "items": items}
            if not current:
                return 404, {"kind": "Status", "message": f"{kind} {name} not found"}
            version = current["metadata"]["resourceVersion"]
            if field(body, "metadata.resourceVersion", version) != version:
                return 409, {"message": "the object has been modified"}
            merged = merge(current, body)
            assert isinstance(merged, dict)
            return 200, current if merged == current else self.put(kind, merged)

    def delete(self, kind: str, name: str) -> None:
        with self.changed:
            self.history.append((kind, self._objects.pop((kind, name)), None))
            self.changed.notify_all()
