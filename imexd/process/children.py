"""One reaper owns every child, so imexd is right as PID 1 and never loses an exit status."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

import anyio

from imexd.common.files import MIB
from imexd.common.problem import ImexdError
from imexd.process.spawn import Child, Command

# A call on a sick GPU can survive SIGKILL. With this many stuck, no more are made.
MOST_STUCK_CALLS = 2


class Result(NamedTuple):
    status: int | None  # None: it timed out
    output: bytes


class Call:
    def __init__(self, child: Child, limit: int, over: asyncio.Event) -> None:
        self._child, self._limit, self._over = child, limit, over
        self._output = bytearray()

    def drain(self) -> bool:
        """Take all that the pipe holds, which may be 1 MiB. Returns whether more can come."""
        chunk = None
        while len(self._output) <= self._limit and (chunk := self._child.read()):
            self._output.extend(chunk)
        if len(self._output) > self._limit:
            self._over.set()
            return False
        return chunk is None

    async def finishes(self, within: float) -> bool:
        """Waits for the child, and not for the pipe's end: an orphan may keep that open."""
        if self._child.status is None:
            with anyio.move_on_after(within):
                await self._over.wait()
        return self._child.status is not None or self._over.is_set()

    def result(self) -> Result:
        self.drain()
        if len(self._output) > self._limit:
            raise ImexdError(
                "too-large",
                f"{self._child.name} printed more than the limit of {self._limit // MIB} MiB",
                "run it by hand to see what it prints",
            )
        return Result(self._child.status, bytes(self._output))


class Children:
    def __init__(self) -> None:
        self._living: dict[int, tuple[Child, asyncio.Event]] = {}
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
        self._living[child.pid] = child, asyncio.Event()
        return child

    async def run(self, command: Command, *, within: float, limit: int = MIB) -> Result:
        return await self.collect(self.spawn(command), within=within, limit=limit)

    async def collect(self, child: Child, *, within: float, limit: int = MIB) -> Result:
        with self.follow(child, limit) as call:
            await call.finishes(within)
            return call.result()

    @contextlib.contextmanager
    def follow(self, child: Child, limit: int = MIB) -> Iterator[Call]:
        """Gathers the child's output, and kills it if it is still there at the end."""
        call = Call(child, limit, self._living.get(child.pid, (child, asyncio.Event()))[1])
        loop = asyncio.get_running_loop()  # a task for each pipe would cost more than the call

        def pump() -> None:
            if not call.drain():
                loop.remove_reader(child.output)

        try:
            loop.add_reader(child.output, pump)
            yield call
        finally:
            loop.remove_reader(child.output)
            os.close(child.output)
            if child.status is None:
                child.kill()
                self._abandoned.append(child)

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

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, children.reap)
    try:
        children.reap()
        yield children
    finally:
        loop.remove_signal_handler(signal.SIGCHLD)
