"""Lines of JSON over a socket, between two ranks or between a rank and its CUDA child."""

import json

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from imexd.common.records import Json, compact

SHORT_MESSAGE = 2**18  # a failed import from each of 1024 ranks
LONG_MESSAGE = 2**22  # the leader's lists, for 1024 ranks of 8 GPUs
_BROKEN = (
    OSError,
    ValueError,
    RecursionError,
    anyio.BrokenResourceError,
    anyio.ClosedResourceError,
    anyio.DelimiterNotFound,
    anyio.IncompleteRead,
)


class LinkError(Exception):
    """The other side has gone, is late, or sent something that is not a message."""


class Link:
    def __init__(self, stream: ByteStream, limit: int = SHORT_MESSAGE) -> None:
        self.stream, self._lines, self._limit = stream, BufferedByteReceiveStream(stream), limit
        self._sending = anyio.Lock()

    async def send(self, message: Json, within: float = 5) -> None:
        try:
            with anyio.fail_after(within):
                async with self._sending:
                    await self.stream.send(compact(message).encode() + b"\n")
        except _BROKEN as error:
            raise LinkError from error

    async def receive(self, within: float) -> Json:
        try:
            with anyio.fail_after(within):
                message = json.loads(await self._lines.receive_until(b"\n", self._limit))
        except _BROKEN as error:
            raise LinkError from error
        if not isinstance(message, dict):
            raise LinkError
        return message

    async def ask(self, request: Json, within: float) -> Json:
        await self.send(request)
        return await self.receive(within)
