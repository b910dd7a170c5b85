"""The read-only HTTP endpoints. They share the supervisor's loop, so a frozen one cannot answer."""

import contextlib
import json
import socket
from collections.abc import Awaitable, Callable, Mapping

import anyio.abc
import h11

from imexd.common.problem import ImexdError
from imexd.holder import probe
from imexd.report import clients, metrics
from imexd.status import link_check
from imexd.status.model import Verdicts, summary

PROBE_ROUTES = {"/readyz": "readiness", "/healthz": "liveness", "/startupz": "startup"}
ROUTES = (*PROBE_ROUTES, "/status", "/metrics", link_check.ROUTE)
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
        self,
        latest: Callable[[], Verdicts | None],
        api_errors: Mapping[str, int],
        check_links: Callable[[str], Awaitable[bytes]],
    ) -> None:
        self._latest, self._api_errors, self._check_links = latest, api_errors, check_links

    async def serve(self, listening: socket.socket) -> None:
        await clients.serve(listening, self._serve_client)

    async def _serve_client(self, stream: anyio.abc.SocketStream) -> None:
        with contextlib.suppress(h11.ProtocolError):
            await self._exchange(stream)

    async def _exchange(self, stream: anyio.abc.SocketStream) -> None:
        connection = h11.Connection(h11.SERVER, max_incomplete_event_size=16384)
        while (request := connection.next_event()) is h11.NEED_DATA:
            connection.receive_data(await stream.receive(4096))
        if not isinstance(request, h11.Request):
            return
        path, _, query = request.target.decode().partition("?")
        code, kind, body = await self._respond(request.method, path, query)
        headers = {"Content-Type": kind, "Content-Length": str(len(body)), "Connection": "close"}
        headers |= {"Allow": "GET, HEAD"} if code == 405 else {}
        head = connection.send(h11.Response(status_code=code, headers=list(headers.items())))
        await stream.send(head + (b"" if request.method == b"HEAD" else body))

    async def _respond(self, method: bytes, path: str, query: str) -> tuple[int, str, bytes]:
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
            return 200, metrics.CONTENT_TYPE, metrics.render(status, self._api_errors)
        if path == link_check.ROUTE:
            return 200, "application/json", await self._check_links(query.removeprefix("age="))
        return 404, _TEXT, f"try {', '.join(ROUTES)}\n".encode()
