"""Virtual time, and processes that can be frozen and killed."""

import heapq
import itertools
import math
import random

from imexd.common.runtime import Runtime

EPOCH = 1_800_000_000
STEP = 0.001  # what waking a thread or passing a message takes


class Clock:
    def __init__(self):
        self.now = 1000.0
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
        self.thawed_at = -math.inf

    def after(self, delay, action):
        self.clock.after(delay, action, self)

    def thaw(self):
        if self.frozen:  # another fault's end may have thawed it
            self.frozen, self.thawed_at = False, self.clock.now
        postponed, self.postponed = self.postponed, []
        for action in postponed:
            self.after(0, action)


class Alarm:
    """Calls its action at the earliest of the times asked for since the last call."""

    def __init__(self, process, action):
        self._process, self._action, self._at = process, action, math.inf

    def within(self, delay=STEP):
        if (at := self._process.clock.now + delay) < self._at:
            self._at = at
            self._process.after(delay, lambda: self._ring(at))

    def _ring(self, at):
        if at == self._at:
            self._at = math.inf
            self._action()


class Worker:
    """An exception ends the simulation: in a real worker it would only be a warning."""

    def __init__(self, process, work, finish):
        self._work, self._finish = work, finish
        self._alarm, self._running = Alarm(process, self._pass), None

    def start(self):
        self._running = self._running is not False
        self.wake()

    def wake(self):
        if self._running:
            self._alarm.within()

    def stop(self, within):
        running, self._running = self._running, False
        if running:
            self._finish()

    def _pass(self):
        if self._running:
            self._alarm.within(min(3600, max(STEP, self._work())))


class VirtualRuntime(Runtime):
    def __init__(self, process, node, seed):
        self._process, self._node, self.random = process, node, random.Random(seed)

    def now(self):
        return self._process.clock.now

    def wall(self):
        return EPOCH + self._process.clock.now + self._node.skew

    def worker(self, job, work, crashed, finish=lambda: None):
        return Worker(self._process, work, finish)
