"""Wake the loop's task from a task or a thread."""

import asyncio
import contextlib
import threading


class Wakeup:
    """Calls made while nobody waits are not lost, and many count as one."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()  # anyio's way in from a thread would block it
        self._thread = threading.get_ident()
        self._event = asyncio.Event()

    def set(self) -> None:
        if threading.get_ident() == self._thread:
            self._event.set()
            return
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._event.set)  # cheaper than a cancellation
        await self._event.wait()
        timer.cancel()
        self._event.clear()
