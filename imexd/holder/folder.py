"""The holder's things in the state folder: the lock, the socket and the `ready` file."""

import _socket
import os
import time

from imexd.holder.wire import BEAT, at_socket_path

LOCK_FILE = "lock"  # its first byte, which a release without a holder locks too
READY_FILE = "ready"
# `ready` is dated ahead, so that a shell can tell by one `test -nt` that we still vouch for it.
_VOUCH_FOR = BEAT + 1


def _identity(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        return


class Folder:
    def __init__(self, path: str, socket_path: str) -> None:
        """Raises BlockingIOError if another imexd has the folder."""
        self.ready_path = f"{path}/{READY_FILE}"
        self.trouble = ""
        self._lock_path, self._socket_path = f"{path}/{LOCK_FILE}", socket_path
        self._lock, self._socket_identity = self._take_lock(), 0
        remove(self.ready_path)
        self.listener = self._listen()

    def put_right(self, ready: bool) -> None:
        """Whatever has happened to the folder, probes find the holder and `ready` is true."""
        try:
            if not ready:
                remove(self.ready_path)
            if _identity(self._lock_path) != os.fstat(self._lock).st_ino:
                old_lock, self._lock = self._lock, self._take_lock()
                os.close(old_lock)
            if _identity(self._socket_path) != self._socket_identity:
                old_listener, self.listener = self.listener, self._listen()
                old_listener.close()
            if ready and not _identity(self.ready_path):
                os.close(os.open(self.ready_path, os.O_WRONLY | os.O_CREAT, 0o644))
            if ready:
                os.utime(self.ready_path, (time.time() + _VOUCH_FOR,) * 2)
            self.trouble = ""
        except OSError as error:
            self.trouble = f"{error.filename or self._socket_path}: {error.strerror}"

    def _take_lock(self) -> int:
        os.makedirs(os.path.dirname(self._lock_path), exist_ok=True)
        lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            os.lockf(lock, os.F_TLOCK, 1)
        except OSError:
            os.close(lock)
            raise
        return lock

    def _listen(self) -> _socket.socket:
        os.makedirs(os.path.dirname(self._socket_path), exist_ok=True)
        remove(self._socket_path)
        listener = _socket.socket(_socket.AF_UNIX)
        at_socket_path(listener.bind, self._socket_path)
        os.chmod(self._socket_path, 0o666)  # anybody may probe; only our own user may attach
        listener.listen(128)
        listener.setblocking(False)
        self._socket_identity = _identity(self._socket_path)
        return listener
