"""Wake a task from a task or a thread."""

import asyncio
import contextlib

import anyio


class Wakeup:
    """Calls made while nobody waits are not lost, and many count as one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()  # anyio's way in from a thread would block it
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    def set_from_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._event.wait()
        self._event.clear()
