"""Child processes, sockets and systemd, without `subprocess` and `socket`: they weigh 2 MiB."""

import _socket
import fcntl
import os
import sys

from imexd.holder import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Mapping
else:
    import _signal as signal

__all__ = ["Connection", "Group", "notify_systemd", "signal"]

# We may ignore these, and a child would inherit that.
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
        """`descriptors` maps the child's numbers to ours. `end_with` is the signal that ends it."""
        # Made before the child, so that running out of descriptors leaves no child behind.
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
        # When this pipe is closed, by us or by our death, O_ASYNC has the kernel signal the group.
        # Unlike PR_SET_PDEATHSIG that reaches grandchildren, and needs no code in the child.
        for end in self._lifeline:
            fcntl.fcntl(end, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, end_with)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def send(self, number: int, *, all_of_it: bool = True) -> None:
        try:
            os.kill(-self.pid if all_of_it else self.pid, number)
        except OSError:
            return  # it has ended

    def close(self) -> None:
        for end in self._lifeline:
            os.close(end)


class Connection:
    """One client of the holder. No call blocks."""

    def __init__(self, socket: _socket.socket) -> None:
        socket.setblocking(False)
        credentials = socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        self.trusted = int.from_bytes(credentials[4:8], sys.byteorder) in (0, os.geteuid())
        self.socket, self.ended, self.answered = socket, False, False
        self.unsent, self._unread = bytearray(), bytearray()

    def receive(self, limit: int) -> wire.Message | None:
        """The next message, if it has all come. `limit` is in bytes."""
        while (size := int.from_bytes(self._unread[:4], "big")) <= limit:
            if (message := wire.take(self._unread)) is not None:
                return message
            try:
                chunk = self.socket.recv(65536)
            except BlockingIOError:
                return None
            except OSError:
                chunk = b""
            if not chunk:
                self.ended = True
                return None
            self._unread += chunk
        raise ValueError(f"a message of {size} bytes is over the limit of {limit}")

    def send(self, message: wire.Message) -> None:
        self.unsent += wire.pack(message)
        self.flush()

    def flush(self) -> None:
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            return
        except OSError:
            self.unsent.clear()  # the client is gone, but its last messages are still to be read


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
