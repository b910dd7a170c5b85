"""Run a loop on the real clock: its timer, its watchers, its servers, signals and the holder."""

import asyncio
import contextlib
import gc
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from functools import partial

import anyio
import anyio.abc

from imexd.holder import wire
from imexd.policy.state import Call, Question
from imexd.process.children import open_children
from imexd.process.spawn import Child
from imexd.watch.holder_link import HolderLink
from imexd.watch.loop import Loop
from imexd.watch.servers import Servers
from imexd.watch.watchers import Inspect, Watchers

DETACH_SIGNALS = signal.SIGTERM, signal.SIGINT
_START_UP, _COLLECT_EVERY = 15, 30

# Background work that should be running just now, each under a key of its own.
Jobs = Mapping[Hashable, Callable[[], Awaitable[None]]]


class Wakeup:
    """Wakes the loop from any thread. Calls made while it is busy are not lost."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()  # anyio's way in from a thread blocks that thread
        self._event = asyncio.Event()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has ended
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._event.set)  # cheaper than a cancellation
        await self._event.wait()
        timer.cancel()
        self._event.clear()


async def take_turns(
    loop: Loop,
    wakeup: Wakeup,
    inspect: Inspect,
    early: Mapping[str, Child],
    jobs: Callable[[], Jobs],
    after_turn: Callable[[], None],
) -> None:
    """Until the loop's work is done. After each turn, its calls and `jobs` are what runs."""

    async def reply(call: Call) -> None:
        if loop.state.calls.get(call.question) is call:
            loop.post(await watchers.reply(call, loop.state))

    async def run_job(job: Callable[[], Awaitable[None]], scope: anyio.CancelScope) -> None:
        with scope:
            await job()

    running: dict[Hashable, anyio.CancelScope] = {}
    async with open_children(*early.values()) as children, anyio.create_task_group() as tasks:
        watchers = Watchers(loop.settings, children, inspect, early)
        while (wake_at := loop.turn()) is not None:
            wanted = dict(jobs())
            for question, call in loop.state.calls.items():
                if question is not Question.LAUNCH:  # the thread that writes the files replies
                    wanted[call] = partial(reply, call)
            for key in running.keys() - wanted.keys():
                running.pop(key).cancel()
            for key in wanted.keys() - running.keys():
                running[key] = anyio.CancelScope()
                tasks.start_soon(run_job, wanted[key], running[key])
            after_turn()
            await wakeup.wait(wake_at - time.monotonic())
        tasks.cancel_scope.cancel()


async def serve(
    loop: Loop,
    link: HolderLink,
    hear: Callable[[wire.Message], None],
    turns: Callable[[Callable[[], None]], Awaitable[None]],
) -> None:
    """Run `turns` as a service, until they end or a signal asks us to make way for a successor."""

    def read_holder() -> None:
        for message in link.receive():
            hear(message)
        if link.lost:
            loop.lose_holder()

    async def follow_holder() -> None:
        while not link.lost:
            read_holder()
            await anyio.wait_readable(link.socket)

    async def detach_on(signals: AsyncIterator[signal.Signals]) -> None:
        await anext(signals)
        read_holder()  # the signal may be the kernel's word that the holder has died
        if not (loop.state.closing or link.lost):  # or else the loop ends by itself, and says why
            tasks.cancel_scope.cancel()

    servers = Servers(loop)
    with anyio.open_signal_receiver(*DETACH_SIGNALS) as signals:
        async with anyio.create_task_group() as tasks:
            for job in (follow_holder, _collect_garbage, partial(detach_on, signals)):
                tasks.start_soon(job)
            servers.start(tasks)
            await turns(servers.turned)
            tasks.cancel_scope.cancel()
    for number in DETACH_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second one must not spoil the exit status
    link.drop_readiness()


async def _collect_garbage() -> None:
    """Collection was made rare for the imports. What they built need never be scanned again."""
    await anyio.sleep(_START_UP)
    gc.collect()
    gc.freeze()
    gc.set_threshold(700)
    # Left to itself, Python would let old cycles pile up for hours before a full collection.
    while True:
        await anyio.sleep(_COLLECT_EVERY)
        gc.collect()
