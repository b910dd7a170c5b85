"""The read-only HTTP endpoints. They share the supervisor's loop, so a frozen one cannot answer."""

import contextlib
import json
import socket
from collections.abc import Callable, Mapping

import anyio
import anyio.abc
import h11

from imexd import probe
from imexd.problem import ImexdError
from imexd.report import metrics
from imexd.status.model import Verdicts, summary

PROBE_ROUTES = {"/readyz": "readiness", "/healthz": "liveness", "/startupz": "startup"}
ROUTES = (*PROBE_ROUTES, "/status", "/metrics")
CLIENT_DEADLINE = 5
MOST_CLIENTS = 128
_TEXT = "text/plain; charset=utf-8"


def listen(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=both, backlog=512)
    except OSError as error:
        raise ImexdError(
            "http-port",
            f"cannot serve HTTP on {host}:{port}: {error.strerror}",
            "set IMEXD_HTTP to a free port on an address of this node",
        ) from None


class Server:
    def __init__(
        self, latest: Callable[[], Verdicts | None], api_errors: Mapping[str, int]
    ) -> None:
        self._latest, self._api_errors = latest, api_errors
        self._clients: list[anyio.CancelScope] = []

    async def serve(self, listening: socket.socket) -> None:
        listener = await anyio.abc.SocketListener.from_socket(listening)
        async with listener, anyio.create_task_group() as tasks:
            while True:
                try:
                    tasks.start_soon(self._serve_client, await listener.accept())
                except OSError:  # out of descriptors, or the client is already gone
                    await anyio.sleep(0.1)

    async def _serve_client(self, stream: anyio.abc.SocketStream) -> None:
        # The oldest makes room, so idle clients cannot lock the kubelet's probe out.
        if len(self._clients) >= MOST_CLIENTS:
            self._clients.pop(0).cancel()
        broken = h11.ProtocolError, anyio.EndOfStream, anyio.BrokenResourceError, OSError
        with anyio.move_on_after(CLIENT_DEADLINE) as scope, contextlib.suppress(*broken):
            self._clients.append(scope)
            async with stream:
                await self._exchange(stream)
        with contextlib.suppress(ValueError):
            self._clients.remove(scope)

    async def _exchange(self, stream: anyio.abc.SocketStream) -> None:
        connection = h11.Connection(h11.SERVER, max_incomplete_event_size=16384)
        while (request := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await stream.receive(4096))
        if not isinstance(request, h11.Request):
            return
        code, kind, body = self._respond(request.method, request.target.decode().partition("?")[0])
        headers = {"Content-Type": kind, "Content-Length": str(len(body)), "Connection": "close"}
        headers |= {"Allow": "GET, HEAD"} if code == 405 else {}
        head = connection.send(h11.Response(status_code=code, headers=list(headers.items())))
        await stream.send(head + (b"" if request.method == b"HEAD" else body))

    def _respond(self, method: bytes, path: str) -> tuple[int, str, bytes]:
        if method not in (b"GET", b"HEAD"):
            return 405, _TEXT, b"imexd's endpoints are read-only\n"
        if not (latest := self._latest()):
            return 200 if path == "/healthz" else 503, _TEXT, b"the supervisor is starting\n"
        status, passing = latest
        if kind := PROBE_ROUTES.get(path):
            passed = kind in passing
            line = probe.phrase(kind, passed, summary(status))
            return 200 if passed else 503, _TEXT, f"{line}\n".encode()
        if path == "/status":
            return 200, "application/json", json.dumps(status).encode()
        if path == "/metrics":
            return (
                200,
                metrics.CONTENT_TYPE,
                metrics.render(status, self._api_errors),
            )
        return 404, _TEXT, f"try {', '.join(ROUTES)}\n".encode()
