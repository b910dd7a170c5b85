"""Start a child that cannot outlive us. Needs no event loop, so it can run before the imports."""

import contextlib
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from imexd.common.problem import ImexdError
from imexd.holder.system import Group

CANNOT_EXECUTE_FIX = "check that it is executable, built for this CPU, and that the image has glibc"


class Command(NamedTuple):
    arguments: list[str]  # the first is the program's path
    environment: Mapping[str, str]

    @property
    def name(self) -> str:
        return os.path.basename(self.arguments[0])


class Child:
    """A process in a group of its own. Its stdout and stderr arrive on `output`."""

    def __init__(self, command: Command) -> None:
        self.name, self.started_at = command.name, time.monotonic()
        self.status: int | None = None  # negative for a signal
        self.was_starved = False  # known once it has had to be killed
        self.output, theirs = os.pipe()
        try:
            self._group = Group(command.arguments, command.environment, {1: theirs, 2: theirs})
        except OSError as error:
            os.close(self.output)
            if not error.filename:  # the fault is not the program's: we are out of something
                raise
            cause = f"cannot run {error.filename}: {error.strerror}"
            raise ImexdError("cannot-execute", cause, CANNOT_EXECUTE_FIX) from None
        finally:
            os.close(theirs)
        self.pid = self._group.pid
        os.set_blocking(self.output, False)

    def kill(self) -> None:
        if self.status is None:
            self.was_starved = self._is_starved()
            self._group.send(signal.SIGKILL)

    def reaped(self, wait_status: int) -> None:
        """Record the exit, and kill whatever the child left behind in its group."""
        self.status = os.waitstatus_to_exitcode(wait_status)
        self._group.close()

    def read(self) -> bytes | None:
        """The next output: b"" at its end, None if there is none yet."""
        try:
            return os.read(self.output, 65536)
        except BlockingIOError:
            return None

    def _is_starved(self) -> bool:
        """Whether it has spent most of its life waiting for a CPU."""
        with contextlib.suppress(OSError, IndexError):
            waited = int(Path(f"/proc/{self.pid}/schedstat").read_text().split()[1]) / 1e9
            return 2 * waited > time.monotonic() - self.started_at
        return False
