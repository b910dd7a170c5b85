"""The connection to the holder. It needs no event loop, so it can attach before slow imports."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from imexd.common import files
from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.holder import wire
from imexd.holder.folder import READY_FILE

_LOOK_AGAIN = 0.1


class Holder:
    """What a loop needs of its holder. This one is for running without any."""

    def __init__(self) -> None:
        self.greeting: wire.Message = {"record": ""}  # the answer to `attach`

    def send(self, kind: str, fields: Mapping[str, str] | None = None, **more: str) -> None:
        """There is nobody to tell."""


class HolderLink(Holder):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.socket = connection
        self.opened_at = time.monotonic()
        self.lost = False
        self._unread = bytearray()
        self._ready_file: Path | None = None

    @classmethod
    def inherited(cls) -> "HolderLink":
        """In a child of the holder."""
        os.set_inheritable(wire.CHILD_DESCRIPTOR, False)  # or our children would keep it open
        return cls(socket.socket(fileno=wire.CHILD_DESCRIPTOR))

    @classmethod
    def wait_for(cls, settings: Settings) -> "HolderLink":
        """To a holder that runs by itself, and may not have started yet."""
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
                files.remove(settings.state_dir / READY_FILE)  # left by a holder that was killed
                time.sleep(_LOOK_AGAIN)
            else:
                return cls(connection)

    def attach(self, settings: Settings) -> bool:
        """False if another supervisor has the holder."""
        ready_file = settings.state_dir / READY_FILE
        self.send("attach", v=wire.VERSION, ready_file=str(ready_file))
        while not (greeting := wire.take(self._unread)) and self._read(0):
            pass
        if not greeting or greeting["is"] == "refused":
            return False
        self.greeting, self._ready_file = greeting, ready_file
        # Probes look for the holder in the state folder. A 0.2 holder does not listen there itself.
        for_probes = settings.state_dir / wire.SOCKET_FILE
        elsewhere = settings.holder and settings.holder.resolve() != for_probes.resolve()
        if elsewhere and "last_error" not in greeting:
            with contextlib.suppress(OSError):  # the probes then say that they find no holder
                settings.state_dir.mkdir(parents=True, exist_ok=True)
                for_probes.symlink_to(str(settings.holder))
        return True

    def receive(self) -> list[wire.Message]:
        """Whatever has come. Never waits."""
        with contextlib.suppress(BlockingIOError):
            self._read(socket.MSG_DONTWAIT)
        return list(iter(lambda: wire.take(self._unread), None))

    def send(self, kind: str, fields: Mapping[str, str] | None = None, **more: str) -> None:
        with contextlib.suppress(OSError):  # the next read finds that the holder is gone
            self.socket.sendall(wire.pack({"is": kind, **(fields or {}), **more}))

    def quit(self, status: int, why: Problem) -> None:
        self.send("quit", status=str(status), why=str(why), cause=why.cause, fix=why.fix)

    def drop_readiness(self) -> None:
        """The holder removes the file too, but it may be the holder's death that ends us."""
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
