"""Read JSON that somebody else wrote: a field of the wrong type reads as absent."""

import json
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T", str, int, bool, list[Any], Json)


def field(source: object, path: str | tuple[str, ...], default: T) -> T:
    """The value at a dotted path, if it has the type of `default`."""
    for key in path.split(".") if isinstance(path, str) else path:
        source = source.get(key) if isinstance(source, dict) else None
    return source if type(source) is type(default) else default


def versioned(text: str | bytes, version: int) -> Json | None:
    """The object in `text`, if it is one and has this format version."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if field(record, "v", 0) == version else None


def compact(record: Json) -> str:
    return json.dumps(record, separators=(",", ":"))
