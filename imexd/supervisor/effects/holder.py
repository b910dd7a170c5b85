"""The supervisor's end of the holder's socket. Needs no event loop, so it can attach early."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from imexd.common import files
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.holder.folder import READY_FILE
from imexd.process.spawn import Command

_LOOK_AGAIN = 0.1


class HolderLink:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.greeting: wire.Message = {}
        self.opened_at = time.monotonic()
        self.lost = self.closing = False  # the holder is gone; it has said that it is going
        self._unread = bytearray()
        self._ready_file: Path | None = None

    @classmethod
    def inherited(cls) -> "HolderLink":
        os.set_inheritable(wire.CHILD_DESCRIPTOR, False)  # the holder must see its end when we die
        return cls(socket.socket(fileno=wire.CHILD_DESCRIPTOR))

    @classmethod
    def wait_for(cls, settings: Settings) -> "HolderLink":
        said = False
        while True:
            connection = socket.socket(socket.AF_UNIX)
            try:
                wire.at_socket_path(connection.connect, str(settings.holder))
            except OSError as error:
                connection.close()
                if not said:
                    waiting = f"waiting for `imexd hold` at {settings.holder}: {error.strerror}"
                    print(f"imexd: {waiting}", file=sys.stderr, flush=True)
                said = True
                files.remove(settings.state_dir / READY_FILE)  # of a holder that was killed
                time.sleep(_LOOK_AGAIN)
            else:
                return cls(connection)

    def attach(self, settings: Settings) -> bool:
        """False if another supervisor has the holder."""
        ready_file, probes_socket = (
            settings.state_dir / READY_FILE,
            settings.state_dir / wire.SOCKET_FILE,
        )
        self.send("attach", v=wire.VERSION, ready_file=str(ready_file))
        while not (greeting := wire.take(self._unread)) and self._read(0):
            pass
        if not greeting or greeting["is"] == "refused":
            return False
        self.greeting, self._ready_file = greeting, ready_file
        if settings.holder and settings.holder.resolve() != probes_socket.resolve():
            with contextlib.suppress(OSError):  # the probes then say that they find no holder
                settings.state_dir.mkdir(parents=True, exist_ok=True)
                probes_socket.unlink(missing_ok=True)
                probes_socket.symlink_to(settings.holder)
        return True

    def receive(self) -> list[wire.Message]:
        """Whatever has come. Never waits."""
        with contextlib.suppress(BlockingIOError):
            self._read(socket.MSG_DONTWAIT)
        return list(iter(lambda: wire.take(self._unread), None))

    def send(self, kind: str, fields: Mapping[str, str] | None = None, **more: str) -> None:
        with contextlib.suppress(OSError):  # the next read finds that the holder is gone
            self.socket.sendall(wire.pack({"is": kind, **(fields or {}), **more}))

    def start(self, command: Command, grace: float, record: str) -> None:
        environment = "\0".join(map("=".join, command.environment.items()))
        arguments = "\0".join(command.arguments)
        self.send(
            "start", arguments=arguments, environment=environment, grace=str(grace), record=record
        )

    def stop(self, delay: float, grace: float, record: str) -> None:
        self.send("stop", delay=str(delay), grace=str(grace), record=record)

    def signal(self, number: signal.Signals, record: str) -> None:
        self.send("signal", number=str(number.value), record=record)

    def quit(self, status: int, why: str) -> None:
        self.send("quit", status=str(status), why=why)

    def drop_readiness(self) -> None:
        """The holder would do it too, unless it is the holder's death that ends us."""
        if self._ready_file:
            files.remove(self._ready_file)

    def _read(self, flags: int) -> bool:
        try:
            chunk = self.socket.recv(2**20, flags)
        except ConnectionError:
            chunk = b""
        self._unread += chunk
        self.lost = not chunk
        return bool(chunk)
