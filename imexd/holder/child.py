"""The supervisor as the holder's own child: restarted with a backoff whenever it ends."""

import _socket
import os
import sys

from imexd.holder import wire
from imexd.holder.daemon import NEVER
from imexd.holder.system import Group, signal

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 30
# Being killed is not the supervisor's own fault, so its successor is likely to work.
_LONGEST_BACKOFF_AFTER_KILL = 0.4
_STABLE_AFTER = 30


class SupervisorChild:
    def __init__(self) -> None:
        self.process: Group | None = None
        self.start_at = 0.0
        self.starts = 0
        self._started_at = 0.0
        self._failures = 0

    def start(self, now: float) -> _socket.socket:
        """Run our own command line again, with the code now installed. Returns its connection."""
        self._started_at, self.start_at = now, NEVER
        ours, its = _socket.socketpair()
        # Only the holder speaks to systemd.
        environment = {name: v for name, v in os.environ.items() if name != "NOTIFY_SOCKET"}
        environment[wire.CHILD_VARIABLE] = "1"
        try:
            self.process = Group(
                [sys.executable, *sys.orig_argv[1:]],
                environment,
                {wire.CHILD_DESCRIPTOR: its.fileno()},
                signal.SIGTERM,  # not SIGKILL: if we die, it must still remove `ready`
            )
        finally:
            its.close()
        self.starts += 1
        return ours

    def replace(self) -> None:
        """On SIGHUP. This end counts as no failure, and the successor starts at once."""
        self._failures, self.start_at = -1, 0
        if self.process:
            self.process.send(signal.SIGTERM, all_of_it=False)

    def ended(self, status: int, now: float) -> None:
        if self.process:
            self.process.close()
            self.process = None
        if now - self._started_at >= _STABLE_AFTER:
            self._failures = min(self._failures, 0)
        killed = status in (-signal.SIGKILL, -signal.SIGTERM, 0)
        longest = _LONGEST_BACKOFF_AFTER_KILL if killed else _LONGEST_BACKOFF
        backoff = _FIRST_BACKOFF * 2 ** min(self._failures, 20)
        delay = min(longest, backoff) if self._failures > 0 else 0
        self.start_at, self._failures = now + delay, self._failures + 1
