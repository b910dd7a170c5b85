"""Follow IMEX's log file, which may be renamed, replaced or emptied at any time."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from imexd.common.files import MIB

_LAST_LINES = 16384  # bytes
_FIRST_LINE = 128  # it has the time, so it differs once the file has been emptied and refilled


class LogFile:
    def __init__(self, path: Path | None) -> None:
        self._path, self._file = path, _open(path) if path else None
        self._position = os.fstat(self._file.fileno()).st_size if self._file else 0
        self._start = self._bytes(0, _FIRST_LINE)

    def read(self) -> tuple[bytes, int]:
        """What is new, and how many bytes before it were skipped."""
        data, skipped = self._read_on()
        if self._path and not self._is_current() and (successor := _open(self._path)):
            if self._file:
                self._file.close()
            self._file, self._position = successor, 0
            more, more_skipped = self._read_on()
            return data + more, skipped + more_skipped
        return data, skipped

    def end(self) -> bytes:
        return self._bytes(max(0, self._size() - _LAST_LINES), _LAST_LINES)

    def _read_on(self) -> tuple[bytes, int]:
        size, start = self._size(), self._bytes(0, _FIRST_LINE)
        if size < self._position or not start.startswith(self._start):  # it has been emptied
            self._position = 0
        skipped = max(0, size - self._position - MIB)
        data = self._bytes(self._position + skipped, MIB)
        self._position, self._start = self._position + skipped + len(data), start
        return data, skipped

    def _is_current(self) -> bool:
        with contextlib.suppress(OSError):
            if self._file and self._path:
                return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())
        return False

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size if self._file else 0

    def _bytes(self, position: int, most: int) -> bytes:
        return os.pread(self._file.fileno(), most, position) if self._file else b""


def _open(path: Path) -> BinaryIO | None:
    """None if IMEX has not made the file yet, or if we may not read it."""
    with contextlib.suppress(OSError):
        return path.open("rb", buffering=0) if path.is_file() else None
    return None
