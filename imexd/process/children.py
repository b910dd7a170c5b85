"""One reaper owns every child, so imexd is right as PID 1 and never loses an exit status."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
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
        """Waits for the child's end, and not for its pipe's, which an orphan may keep open."""
        output, over = bytearray(), self._living.get(child.pid, (child, asyncio.Event()))[1]
        loop = asyncio.get_running_loop()  # a task for each pipe would cost more than the call

        def drain() -> None:
            """Takes all that the pipe holds, which can be 1 MiB."""
            chunk = None
            while len(output) <= limit and (chunk := child.read()):
                output.extend(chunk)
            if chunk is not None:
                loop.remove_reader(child.output)
            if len(output) > limit:
                over.set()

        try:
            loop.add_reader(child.output, drain)
            if child.status is None:
                with anyio.move_on_after(within):
                    await over.wait()
            drain()
        finally:
            loop.remove_reader(child.output)
            os.close(child.output)
            if child.status is None:
                child.kill()
                self._abandoned.append(child)
        if len(output) > limit:
            cause = f"{child.name} printed more than the limit of {limit // MIB} MiB"
            raise ImexdError("too-large", cause, "run it by hand to see what it prints")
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

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, children.reap)
    try:
        children.reap()
        yield children
    finally:
        loop.remove_signal_handler(signal.SIGCHLD)
