"""Answer `imexd wait` with a link reading that is newer than its caller. Callers share readings."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import anyio
import anyio.abc

from imexd.holder.probe import signature
from imexd.holder.wire import at_socket_path
from imexd.nvidia.imex.links import LinkReading, reading_of
from imexd.report import clients
from imexd.status.gate import FORMAT, LONGEST_HOLD, Side, Snapshot
from imexd.supervisor.loop import Supervisor
from imexd.supervisor.policy import events

_LONGEST_QUEUE = 5


class Gate:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._turned = supervisor, anyio.Event()
        self._check_socket: Callable[[], None] = lambda: None
        self._wanted_after: tuple[int, float] | None = None  # which reading, of which daemon

    def turned(self) -> None:
        """Call it after each turn of the loop."""
        self._check_socket()
        self._turned.set()
        self._turned = anyio.Event()

    async def answer(self, age: str, queued: float = 0) -> bytes:
        """`age` is how many milliseconds ago the caller began to wait."""
        since = time.monotonic() - queued
        since -= int(age) / 1000 if age.isdecimal() and len(age) < 10 else 0
        with anyio.move_on_after(LONGEST_HOLD):
            while self._is_worth_waiting(since):
                await self._turned.wait()
        if not (latest := self._supervisor.reports.latest):
            return b""
        snapshot = Snapshot(
            v=FORMAT, fresh=self._is_fresh(since), status=latest.status, sides=self._sides()
        )
        return json.dumps(snapshot).encode()

    async def serve_socket(self, path: Path) -> None:
        """Returns once the socket has gone from its folder."""

        async def exchange(stream: anyio.abc.SocketStream) -> None:
            request = (await stream.receive(32)).decode(errors="replace")
            age, _, asked_at = request.strip().partition(" ")
            # The caller has our clock, and its time in the queue must not ask for a newer reading.
            queued = time.monotonic() - int(asked_at) / 1000 if asked_at.isdecimal() else 0
            await stream.send(await self.answer(age, queued if 0 < queued < _LONGEST_QUEUE else 0))

        with _listen(path) as listening:
            made = signature(str(path))
            self._supervisor.post(events.Troubled("gate", ()))
            with anyio.CancelScope() as serving:

                def check_socket() -> None:
                    if signature(str(path)) != made:
                        serving.cancel()

                self._check_socket = check_socket
                await clients.serve(listening, exchange)

    def _is_fresh(self, since: float) -> bool:
        run = self._supervisor.state.run
        return bool(run and run.links.asked_at >= since)

    def _is_worth_waiting(self, since: float) -> bool:
        """Also has a reading made, if that is what it takes."""
        state, latest = self._supervisor.state, self._supervisor.reports.latest
        if not latest:
            return True
        if not state.run or not state.run.serving or not latest.status["peers"]:
            return False
        if self._is_fresh(since):
            return False
        last = state.run.number, state.run.links.asked_at
        if events.Question.LINKS not in state.asked_at and last != self._wanted_after:
            self._wanted_after = last
            self._supervisor.post(events.LinksWanted())
        return True

    def _sides(self) -> dict[str, Side]:
        run, roster = self._supervisor.state.run, self._supervisor.state.roster
        sides = {}
        for member in roster.members if run and roster else ():
            assert run
            line = run.roster.node_id(member)
            seen = reading_of(member, run.roster, run.links.readings or {}) or LinkReading("")
            sides[str(member.slot)] = Side(
                line="" if line is None else run.roster.nodes[line],
                state=seen.state,
                word_back=seen.word_back,
            )
        return sides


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
