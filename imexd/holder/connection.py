"""One client of the holder. Nothing here waits for it."""

import _socket
import os
import sys

from imexd.holder import wire

_LONGEST_FROM_A_STRANGER = 4096


class Connection:
    def __init__(self, socket: _socket.socket) -> None:
        socket.setblocking(False)
        credentials = socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        self.trusted = int.from_bytes(credentials[4:8], sys.byteorder) in (0, os.geteuid())
        self.socket, self.ended = socket, False
        self.unsent = bytearray()
        self._unread = bytearray()

    def receive(self) -> list[wire.Message]:
        limit = wire.LONGEST_MESSAGE if self.trusted else _LONGEST_FROM_A_STRANGER
        try:
            while not self.ended:
                self._unread += (chunk := self.socket.recv(65536))
                self.ended = not chunk or len(self._unread) > limit
        except OSError as error:
            self.ended = not isinstance(error, BlockingIOError)
        return list(iter(lambda: wire.take(self._unread), None))

    def send(self, message: wire.Message) -> None:
        self.unsent += wire.pack(message)
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            return
        except OSError:
            self.unsent.clear()  # what it has sent is still to be read, and then its end
