"""systemd's notify protocol: one datagram a message."""

import contextlib
import os
import socket


def notify(message: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        address = "\0" + path[1:] if path.startswith("@") else path
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
