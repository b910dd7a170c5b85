"""The system calls under the holder, without the convenience modules: they weigh 2 MiB."""

import _socket
import fcntl
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Mapping
else:
    import _signal as signal

__all__ = ["Group", "notify_systemd", "signal"]

# A child would inherit our ignoring them.
_RESET_SIGNALS = (signal.SIGHUP, signal.SIGPIPE, signal.SIGUSR1, signal.SIGXFSZ)


class Group:
    """A child in a process group of its own, which the kernel ends on `close` or if we die."""

    def __init__(
        self,
        arguments: list[str],
        environment: "Mapping[str, str]",
        descriptors: dict[int, int],
        end_with: int = signal.SIGKILL,
    ) -> None:
        """`descriptors` maps the child's numbers to ours."""
        # Made first: a child that could not be tied to us must not exist.
        self._lifeline = os.pipe()
        try:
            self.pid = os.posix_spawn(
                arguments[0],
                arguments,
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    *((os.POSIX_SPAWN_DUP2, ours, its) for its, ours in descriptors.items()),
                ],
                setpgroup=0,
                setsigdef=_RESET_SIGNALS,
                setsigmask=(),
            )
        except BaseException:
            self.close()
            raise
        # Closing either end notifies the owner of the other. Unlike PR_SET_PDEATHSIG this reaches
        # grandchildren, and needs no Python code between fork and exec.
        for end in self._lifeline:
            fcntl.fcntl(end, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, end_with)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def send(self, number: int, *, all_of_it: bool = True) -> None:
        try:
            os.kill(-self.pid if all_of_it else self.pid, number)
        except OSError:
            return

    def close(self) -> None:
        for end in self._lifeline:
            os.close(end)


def notify_systemd(message: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        address = "\0" + path[1:] if path.startswith("@") else path
        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            link.sendto(message.encode(errors="replace"), _socket.MSG_DONTWAIT, address)
        except OSError:
            return
        finally:
            link.close()
