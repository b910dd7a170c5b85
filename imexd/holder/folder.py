"""The holder's files in the state folder: the lock, the socket and `ready`."""

import _socket
import os
import time

from imexd.holder.wire import BEAT, SOCKET_FILE, at_socket_path

LOCK_FILE = "lock"  # only its first byte is locked, as in imexd 0.1
READY_FILE = "ready"
# `ready` has a time in the future, renewed at each beat. If the holder dies, the file stays but
# its time passes, which a shell can see with `test -nt`.
_DATED_AHEAD = BEAT + 1


class Folder:
    def __init__(self, path: str, socket_path: str) -> None:
        """Raises BlockingIOError if another imexd has the folder."""
        self.ready_path = f"{path}/{READY_FILE}"  # a supervisor may name another
        self.trouble = ""
        self._lock_path, self._socket_path = f"{path}/{LOCK_FILE}", socket_path
        self._lock = self._take_lock()
        self._listeners: dict[str, _socket.socket] = {}
        self._socket_files: dict[str, object] = {}
        _remove(self.ready_path)
        self._listen(socket_path)

    def listeners(self) -> list[_socket.socket]:
        return list(self._listeners.values())

    def put_right(self, ready_for: float) -> None:
        """Put back whatever has been deleted, and make `ready` true for that many seconds."""
        # Probes look in the supervisor's state folder, wherever IMEXD_HOLDER points.
        for_probes = os.path.join(os.path.dirname(self.ready_path), SOCKET_FILE)
        try:
            if not ready_for:
                _remove(self.ready_path)
            if _identity(self._lock_path) != _identity(self._lock):
                old_lock, self._lock = self._lock, self._take_lock()
                os.close(old_lock)
            for path in (self._socket_path, for_probes):
                if _identity(path) not in self._socket_files.values():
                    self._listen(path)
            if ready_for and not _identity(self.ready_path):
                os.close(os.open(self.ready_path, os.O_WRONLY | os.O_CREAT, 0o644))
            if ready_for:
                os.utime(self.ready_path, (time.time() + min(ready_for, _DATED_AHEAD),) * 2)
            self.trouble = ""
        except OSError as error:
            self.trouble = f"{error.filename or for_probes}: {error.strerror}"

    def _take_lock(self) -> int:
        os.makedirs(os.path.dirname(self._lock_path), exist_ok=True)
        lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            os.lockf(lock, os.F_TLOCK, 1)
        except OSError:
            os.close(lock)
            raise
        return lock

    def _listen(self, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        _remove(path)
        listener = _socket.socket(_socket.AF_UNIX)
        at_socket_path(listener.bind, path)
        listener.listen(4096)
        listener.setblocking(False)
        os.chmod(path, 0o666)  # anybody may probe; only our own user may attach
        if path in self._listeners:
            self._listeners[path].close()
        self._listeners[path], self._socket_files[path] = listener, _identity(path) or "deleted"


def _identity(file: str | int) -> tuple[int, int] | None:
    try:
        stat = os.stat(file)
    except OSError:
        return None
    return stat.st_dev, stat.st_ino


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except (FileNotFoundError, NotADirectoryError):
        return
