"""Start a child that cannot outlive us. Needs no event loop, so it can run before the imports."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Mapping
from typing import NamedTuple

from imexd.problem import ImexdError

# A child would inherit our ignoring them.
_RESET_SIGNALS = (signal.SIGHUP, signal.SIGPIPE, signal.SIGUSR1, signal.SIGXFSZ)


class Command(NamedTuple):
    arguments: list[str]  # the first is the program's path
    environment: Mapping[str, str]

    @property
    def name(self) -> str:
        return os.path.basename(self.arguments[0])


class Child:
    """A process in a group of its own. Its stdout and stderr arrive on `output`."""

    def __init__(self, command: Command) -> None:
        self.name = command.name
        self.status: int | None = None  # negative for a signal
        path = command.arguments[0]
        self.output, theirs = os.pipe()
        try:
            self.pid = os.posix_spawn(
                path,
                command.arguments,
                command.environment,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, theirs, 1),
                    (os.POSIX_SPAWN_DUP2, theirs, 2),
                ],
                setpgroup=0,
                setsigdef=_RESET_SIGNALS,
                setsigmask=(),
            )
        except OSError as error:
            os.close(self.output)
            raise ImexdError(
                "cannot-execute",
                f"cannot run {path}: {error.strerror}",
                "check that it is executable, built for this CPU, and that the image has glibc",
            ) from None
        finally:
            os.close(theirs)
        self._lifeline = _tie_to_our_life(self.pid)
        os.set_blocking(self.output, False)

    def send(self, number: signal.Signals, *, group: bool = True) -> None:
        if self.status is None:
            with contextlib.suppress(OSError):
                os.kill(-self.pid if group else self.pid, number)

    def reaped(self, wait_status: int) -> None:
        """Record the exit, and kill whatever the child left behind in its group."""
        self.status = os.waitstatus_to_exitcode(wait_status)
        for end in self._lifeline:
            os.close(end)

    def read(self) -> bytes | None:
        """The next output: b"" at its end, None if there is none yet."""
        try:
            return os.read(self.output, 65536)
        except BlockingIOError:
            return None


def _tie_to_our_life(group: int) -> tuple[int, int]:
    """Have the kernel SIGKILL `group` when the returned pipe closes, as it does when we die.

    Closing either end notifies the owner of the other. Unlike PR_SET_PDEATHSIG this reaches
    grandchildren, and needs no Python code between fork and exec.
    """
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends
