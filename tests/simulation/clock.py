"""Virtual time, and processes that can be frozen, blocked and killed."""

import heapq
import itertools
import math
import threading

EPOCH, START = 1_800_000_000, 1000.0
STEP = 0.001  # what waking a thread or passing a message takes


class Clock:
    def __init__(self):
        self.now = START
        self.may_block = False  # a disk stalls somewhere, so calls need a stack of their own
        self.running_call = None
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


class BlockingCall:
    """A call that can be suspended. It has a real thread, which runs only while the clock waits."""

    def __init__(self, process, action):
        self.process, self._error, self._abandoned = process, None, False
        self._its_turn, self._our_turn = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=(action,), daemon=True).start()

    def resume(self):
        self.process.clock.running_call = self
        self._its_turn.release()
        self._our_turn.acquire()
        self.process.clock.running_call = None
        if self._error and not self._abandoned:
            raise self._error

    def suspend(self):
        if not self._abandoned:
            self._our_turn.release()
            self._its_turn.acquire()
        if self._abandoned:
            raise SystemExit

    def abandon(self):
        self._abandoned = True
        self.resume()

    def _run(self, action):
        self._its_turn.acquire()
        try:
            action()
        except BaseException as error:
            self._error = error
        self._our_turn.release()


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
        elif self._process.clock.may_block:
            BlockingCall(self._process, self._call).resume()
        else:
            self._action()

    def _call(self):
        self._blocked, self._woken_meanwhile = True, False
        self._action()
        self._blocked = False
        if self._woken_meanwhile:
            self.wake()
