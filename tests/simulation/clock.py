"""Virtual time, and processes that can be frozen, blocked and killed."""

import heapq
import itertools
import math
import types

import greenlet

EPOCH, START = 1_800_000_000, 1000.0
STEP = 0.001  # what waking a thread or passing a message takes


class Clock:
    def __init__(self):
        self.now = START
        self._queue, self._order = [], itertools.count()

    def after(self, delay, action, process=None):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), action, process))

    def run(self, seconds):
        end, queue, busy = self.now + seconds, self._queue, 0
        while queue and queue[0][0] <= end:
            self.now, _, action, process = heapq.heappop(queue)
            if not process or (process.alive and not process.frozen):
                action()
            elif process.alive:
                process.postponed.append(action)
            assert (busy := busy + 1) < 5000 * (seconds + 10), "something never rests"
        self.now = end


class Process:
    def __init__(self, clock):
        self.clock, self.alive, self.frozen, self.postponed = clock, True, False, []

    @property
    def runs(self):
        return self.alive and not self.frozen

    def after(self, delay, action):
        self.clock.after(delay, action, self)

    def thaw(self):
        self.frozen = False
        postponed, self.postponed = self.postponed, []
        for action in postponed:
            self.after(0, action)

    def start_task(self, coroutine, is_wanted):
        """It may await only `until_called`, and is dropped once it is no longer wanted."""

        def go_on(value):
            try:
                timeout, by = coroutine.send(value)
            except StopIteration:
                return
            waiting = [True]

            def resume(value=None):
                if waiting and waiting.pop() and is_wanted():
                    go_on(value)

            if timeout is not None:
                self.after(timeout, resume)
            if by:
                by(lambda value: self.after(0, lambda: resume(value)))

        go_on(None)


@types.coroutine
def until_called(timeout=None, by=None):
    """Gives `by` a callback, and returns what that is called with; None at the timeout."""
    return (yield timeout, by)


_idle_stacks = []


def _serve(action):
    while True:
        action()
        _idle_stacks.append(stack := greenlet.getcurrent())
        action = stack.parent.switch()


def block(process, waiting):
    """Suspends the calling `Thread`. It joins that list, until `release` or `abandon`."""
    waiting.append((process, stack := greenlet.getcurrent()))
    stack.parent.switch()


def release(waiting):
    for process, stack in waiting:
        process.after(0, stack.switch)
    abandon(each for each in waiting if not each[0].alive)


def abandon(waiting):
    for _, stack in waiting:
        stack.throw()


class Thread:
    """Calls its action at the earliest of the times asked for since the last call began."""

    def __init__(self, process, action):
        self._process, self._action, self._at = process, action, math.inf
        self._blocked = self._woken_meanwhile = False

    def wake(self, delay=STEP):
        if (at := self._process.clock.now + delay) < self._at:
            self._at = at
            self._process.after(delay, lambda: self._ring(at))

    def _ring(self, at):
        if at != self._at:
            return
        self._at = math.inf
        if self._blocked:
            self._woken_meanwhile = True
        else:
            (_idle_stacks.pop() if _idle_stacks else greenlet.greenlet(_serve)).switch(self._call)

    def _call(self):
        self._blocked, self._woken_meanwhile = True, False
        self._action()
        self._blocked = False
        if self._woken_meanwhile:
            self.wake()
