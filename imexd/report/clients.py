"""Accept connections, with limits on their number and time. For HTTP and for gate.sock."""

import contextlib
import socket
from collections.abc import Awaitable, Callable

import anyio
import anyio.abc

CLIENT_DEADLINE = 5
MOST_CLIENTS = 128
_BROKEN = anyio.EndOfStream, anyio.BrokenResourceError, OSError


async def serve(
    listening: socket.socket, exchange: Callable[[anyio.abc.SocketStream], Awaitable[None]]
) -> None:
    clients: list[anyio.CancelScope] = []

    async def serve_one(stream: anyio.abc.SocketStream) -> None:
        # The oldest is dropped, so idle clients cannot lock the kubelet's probe out.
        if len(clients) >= MOST_CLIENTS:
            clients.pop(0).cancel()
        with anyio.move_on_after(CLIENT_DEADLINE) as scope, contextlib.suppress(*_BROKEN):
            clients.append(scope)
            async with stream:
                await exchange(stream)
        with contextlib.suppress(ValueError):
            clients.remove(scope)

    listener = await anyio.abc.SocketListener.from_socket(listening)
    async with listener, anyio.create_task_group() as tasks:
        while True:
            try:
                tasks.start_soon(serve_one, await listener.accept())
            except _BROKEN:  # out of descriptors, or the client is already gone
                await anyio.sleep(0.1)
