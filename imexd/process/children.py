"""One reaper owns every child, so imexd is right as PID 1 and never loses an exit status."""

import contextlib
import os
import signal
from collections.abc import AsyncIterator
from typing import NamedTuple

import anyio

from imexd.files import MIB
from imexd.problem import ImexdError
from imexd.process.spawn import Child, Command

# A call on a sick GPU can survive SIGKILL. With this many stuck, no more are made.
MOST_STUCK_CALLS = 2


class Result(NamedTuple):
    status: int | None  # None: it timed out
    output: bytes


class Children:
    def __init__(self) -> None:
        self._living: dict[int, tuple[Child, anyio.Event]] = {}
        self._abandoned: list[Child] = []

    def spawn(self, command: Command) -> Child:
        self._abandoned = [child for child in self._abandoned if child.status is None]
        if sum(child.name == command.name for child in self._abandoned) >= MOST_STUCK_CALLS:
            raise ImexdError(
                "stuck-calls",
                f"{MOST_STUCK_CALLS} earlier calls of {command.name} hang and cannot be killed",
                "look for Xid errors in dmesg; the node probably needs a GPU reset or a reboot",
            )
        return self.adopt(Child(command))

    def adopt(self, child: Child) -> Child:
        self._living[child.pid] = child, anyio.Event()
        return child

    async def run(self, command: Command, *, within: float, limit: int = MIB) -> Result:
        return await self.collect(self.spawn(command), within=within, limit=limit)

    async def collect(self, child: Child, *, within: float, limit: int = MIB) -> Result:
        output = bytearray()

        def drain() -> bool:
            """Take all that the pipe holds, which may be 1 MiB. Returns whether more can come."""
            chunk = None
            while len(output) <= limit and (chunk := child.read()):
                output.extend(chunk)
            return chunk is None

        async def pump(scope: anyio.CancelScope) -> None:
            while drain():
                await anyio.wait_readable(child.output)
            if len(output) > limit:
                scope.cancel()

        try:
            if child.status is None:
                _, ended = self._living[child.pid]
                async with anyio.create_task_group() as tasks:
                    tasks.cancel_scope.deadline = anyio.current_time() + within
                    tasks.start_soon(pump, tasks.cancel_scope)
                    await ended.wait()  # and not for the pipe's end: an orphan may keep it open
                    tasks.cancel_scope.cancel()
            drain()
        finally:
            os.close(child.output)
            if child.status is None:
                child.kill()
                self._abandoned.append(child)
        if len(output) > limit:
            raise ImexdError(
                "too-large",
                f"{child.name} printed more than the limit of {limit // MIB} MiB",
                "run it by hand to see what it prints",
            )
        return Result(child.status, bytes(output))

    def reap(self) -> None:
        # Only PID 1 inherits orphans. Otherwise leave alone what a kubeconfig plugin started.
        for target in [-1] if os.getpid() == 1 else list(self._living):
            with contextlib.suppress(ChildProcessError):
                while (ended := os.waitpid(target, os.WNOHANG))[0]:
                    if living := self._living.pop(ended[0], None):
                        living[0].reaped(ended[1])
                        living[1].set()


@contextlib.asynccontextmanager
async def open_children(*early: Child) -> AsyncIterator[Children]:
    children = Children()
    for child in early:
        children.adopt(child)

    async def reap_on(signals: AsyncIterator[signal.Signals]) -> None:
        children.reap()
        async for _ in signals:
            children.reap()

    with anyio.open_signal_receiver(signal.SIGCHLD) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reap_on, signals)
            try:
                yield children
            finally:
                tasks.cancel_scope.cancel()
