"""Answer those who ask this node: `imexd wait` on gate.sock, and anybody on the HTTP port."""

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import anyio.abc

from imexd.common.pacing import doubling
from imexd.common.problem import unexpected
from imexd.holder.probe import signature
from imexd.holder.wire import at_socket_path
from imexd.policy.decide import has_fresh_readings
from imexd.policy.events.node import FreshReadingsWanted, Troubled
from imexd.report import clients
from imexd.status import link_check
from imexd.watch.loop import Loop

_LONGEST_QUEUE = 5


class Servers:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._turned = loop, anyio.Event()
        self._check_socket: Callable[[], None] = lambda: None

    def start(self, tasks: anyio.abc.TaskGroup) -> None:
        tasks.start_soon(self._keep_serving, "serving `imexd wait`", self._serve_socket)
        if self._loop.settings.http:
            tasks.start_soon(self._keep_serving, "serving HTTP", self._serve_http)

    def turned(self) -> None:
        """Call it after each turn of the loop."""
        self._check_socket()
        self._turned.set()
        self._turned = anyio.Event()

    async def answer_wait(self, age: str, queued: float = 0) -> bytes:
        """`age` is how many milliseconds ago the caller began. Callers share readings."""
        since = time.monotonic() - queued
        since -= int(age) / 1000 if age.isdecimal() and len(age) < 10 else 0
        self._loop.post(FreshReadingsWanted(since))
        with anyio.move_on_after(link_check.LONGEST_HOLD):
            while not self._loop.can_answer_wait(since):
                await self._turned.wait()
        if not (latest := self._loop.latest):
            return b""
        return link_check.answer(latest.status, has_fresh_readings(self._loop.state, since))

    async def _keep_serving(self, job: str, serve: Callable[[str], Awaitable[None]]) -> None:
        for attempt in itertools.count():
            try:
                await serve(job)
            except Exception as error:
                self._loop.post(Troubled(job, (unexpected(job, error),)))
            await anyio.sleep(doubling(0.1, 5, attempt))

    async def _serve_http(self, job: str) -> None:
        from imexd.report import http

        assert self._loop.settings.http
        server = http.Server(lambda: self._loop.latest, self._loop.api_errors, self.answer_wait)
        listening = http.listen(*self._loop.settings.http)
        self._loop.post(Troubled(job, ()))
        await server.serve(listening)

    async def _serve_socket(self, job: str) -> None:
        """Returns once the socket has gone from its folder."""
        path = self._loop.settings.state_dir / link_check.SOCKET_FILE
        with _listen(path) as listening, anyio.CancelScope() as serving:
            made = signature(str(path))
            self._check_socket = lambda: serving.cancel() if signature(str(path)) != made else None
            self._loop.post(Troubled(job, ()))
            await clients.serve(listening, self._exchange)

    async def _exchange(self, stream: anyio.abc.SocketStream) -> None:
        request = (await stream.receive(32)).decode(errors="replace")
        age, _, asked_at = request.strip().partition(" ")
        # A local caller also sends the time, so that its wait in our queue costs no extra reading.
        queued = time.monotonic() - int(asked_at) / 1000 if asked_at.isdecimal() else 0
        await stream.send(await self.answer_wait(age, queued if 0 < queued < _LONGEST_QUEUE else 0))


def _listen(path: Path) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        listening = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        at_socket_path(listening.bind, str(path))
        os.chmod(path, 0o666)  # jobs run as any user
        listening.listen(512)
        on_failure.pop_all()
    return listening
