"""The holder's protocol: messages of named text fields. docs/architecture.md lists them.

A holder runs for months, so a released field never changes its meaning, and both sides ignore
the fields and messages that they do not know. It is not JSON, because importing
that would double the cost of a probe.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

VERSION = "1"
DEFAULT_STATE_DIR, SOCKET_FILE = "/run/imexd", "holder.sock"
# A holder's own child finds its connection open at this descriptor, and this variable set.
CHILD_DESCRIPTOR, CHILD_VARIABLE = 3, "IMEXD_IS_HELD"
BEAT = 2  # a supervisor sends something this often
FROZEN_AFTER = 15  # and counts as frozen once it is this late
LONGEST_MESSAGE = 4 * 2**20  # from the supervisor; a report on 1024 nodes has at most half of it
LONGEST_QUESTION = 8192  # from any other caller
NO_DAEMON = "none"

Message = dict[str, str]


def state_dir(given: str, socket_path: str) -> str:
    """A holder that is only told where to listen keeps its lock there too."""
    return given or os.path.dirname(socket_path) or DEFAULT_STATE_DIR


def flag(value: object) -> str:
    return "1" if value else ""


def text(data: bytes | bytearray) -> str:
    return data.decode(errors="surrogateescape")


def raw(field: str) -> bytes:
    return field.encode(errors="surrogateescape")


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def pack(message: Message) -> bytes:
    return _framed(b"".join(_framed(raw(part)) for field in message.items() for part in field))


def _take_frame(buffer: bytearray) -> bytearray | None:
    end = 4 + int.from_bytes(buffer[:4], "big")
    if len(buffer) < end:
        return None
    frame = buffer[4:end]
    del buffer[:end]
    return frame


def take(buffer: bytearray) -> Message | None:
    """Remove the first message from `buffer`, if it is all there."""
    if (body := _take_frame(buffer)) is None:
        return None
    parts = [text(part) for part in iter(lambda: _take_frame(body), None)]
    return dict(zip(parts[::2], parts[1::2], strict=False))


def at_socket_path(use: "Callable[[str], object]", path: str) -> None:
    """Bind or connect. A socket's own path may have only 107 bytes, so go by way of its folder."""
    if len(os.fsencode(path)) < 108:
        use(path)
        return
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        use(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)
