"""The IMEX process: starting it, stopping it, and keeping its latest output."""

import os

from imexd.holder.system import Group, signal
from imexd.holder.wire import NO_DAEMON

NEVER = float("inf")
RING = 128 * 1024  # bytes of output that are kept
_LARGEST_PIPE = 2**20  # with 64 KiB pages
_CHUNK = RING // 2


class Daemon:
    def __init__(self) -> None:
        self.run = 0  # counts the starts
        self.process: Group | None = None
        self.exit = ""  # of the last run: its status, negative for a signal
        self.error = ""  # or why it could not be started
        self.output: int | None = None
        # A ring of fixed size, because growing and trimming a buffer fragments the heap.
        self._ring = memoryview(bytearray(RING))
        self.printed = self.run_began = 0  # in bytes of all runs' output
        self.grace = 0.0
        self.killed_at = NEVER
        self._term_at = self._kill_at = NEVER

    @property
    def stopping(self) -> bool:
        return self._kill_at < NEVER or self.killed_at < NEVER

    @property
    def life(self) -> str:
        """A report is green only while its `public.about` equals this."""
        if not self.process:
            return NO_DAEMON
        return "stopping" if self.stopping else str(self.run)

    def start(self, arguments: list[str], environment: dict[str, str], grace: float) -> None:
        self.run, self.run_began, self.grace = self.run + 1, self.printed, grace
        self.exit = self.error = ""
        ends: tuple[int, ...] = ()
        try:
            ends = os.pipe()
            self.process = Group(arguments, environment, {1: ends[1], 2: ends[1]})
            self.output, ends = ends[0], ends[1:]
            os.set_blocking(self.output, False)
        except (OSError, ValueError) as error:
            self.error = f"cannot run {arguments[0]}: {getattr(error, 'strerror', error)}"
        for end in ends:
            os.close(end)

    def stop(self, term_at: float, grace: float) -> None:
        if self.process and not self.stopping:
            self._term_at, self._kill_at = term_at, term_at + grace

    def keep_time(self, now: float) -> float:
        """Send the signals that are due, and say when the next is."""
        if self.process and self._term_at <= now:
            self._kill_at += now - self._term_at  # it gets its whole grace, even if we are late
            self._term_at = NEVER
            self.process.send(signal.SIGTERM)
            self.process.send(signal.SIGCONT)  # a stopped process cannot act on SIGTERM
        if self.process and self._kill_at <= now:
            self._kill_at, self.killed_at = NEVER, now
            self.process.send(signal.SIGKILL)
        return min(self._term_at, self._kill_at)

    def drain(self) -> bool:
        """Read some output, and say whether there was any. IMEX never waits for a reader."""
        if self.output is None:
            return False
        try:
            count = os.readv(self.output, self._slices(self.printed, _CHUNK))
        except BlockingIOError:
            return False
        if not count:
            self._close_output()
        self.printed += count
        return bool(count)

    def output_since(self, position: int) -> bytes:
        position = max(position, self.printed - RING)
        return b"".join(self._slices(position, self.printed - position))

    def _slices(self, position: int, length: int) -> list[memoryview]:
        start = position % RING
        return [self._ring[start : start + length], self._ring[: max(0, start + length - RING)]]

    def reaped(self, status: int) -> None:
        assert self.process
        self.process.close()
        # Read what is left in the pipe, up to a limit: an orphan may go on writing to it.
        enough = self.printed + _LARGEST_PIPE
        while self.printed < enough and self.drain():
            pass
        self._close_output()
        self.process, self.exit = None, str(status)
        self._term_at = self._kill_at = self.killed_at = NEVER

    def _close_output(self) -> None:
        if self.output is not None:
            os.close(self.output)
            self.output = None
