"""Own the state folder. Needs no event loop, so stale files go before the slow imports."""

import contextlib
import os
import time
from pathlib import Path

from imexd import files, probe
from imexd.problem import ImexdError
from imexd.records import Json, versioned
from imexd.status.model import FORMAT

STATUS_FILE = "status.json"
BEAT = 2


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.opened_at = time.monotonic()
        try:
            path.mkdir(parents=True, exist_ok=True)
            # Closing any descriptor of this file would release the locks: never open it again.
            self._lock = os.open(path / probe.LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o644)
            self._take_lock(0)
            for name in (probe.READY_FILE, probe.HEALTH_FILE, STATUS_FILE):
                (path / name).unlink(missing_ok=True)
            self._write_deadline()
            # Probes look at this second lock, so they never pair it with the last run's files.
            self._take_lock(probe.ALIVE_BYTE)
        except OSError as error:
            raise ImexdError(
                "unwritable",
                f"cannot use the state folder {path}: {error.strerror}",
                "mount a writable volume there, or point IMEXD_STATE_DIR elsewhere",
            ) from None

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            self._write_deadline()

    def write(self, name: str, text: str) -> None:
        files.replace(self.path / name, text, "IMEXD_STATE_DIR")

    def remove(self, name: str) -> None:
        files.remove(self.path / name)

    def _write_deadline(self) -> None:
        # In place and of one size, so that a full disk cannot make us look frozen.
        frozen_at = time.monotonic() + BEAT + probe.FROZEN_AFTER
        os.pwrite(self._lock, b"%20d\n" % (frozen_at * 1000), 0)

    def _take_lock(self, byte: int) -> None:
        os.lseek(self._lock, byte, os.SEEK_SET)
        try:
            os.lockf(self._lock, os.F_TLOCK, 1)
        except (BlockingIOError, PermissionError):
            raise ImexdError(
                "already-running",
                f"another imexd is running in {self.path}",
                "stop that one first; a node has one IMEX",
            ) from None


def read_status(state_dir: Path) -> Json | None:
    """The last status that was written, by a supervisor that may be gone."""
    try:
        return versioned((state_dir / STATUS_FILE).read_bytes(), FORMAT)
    except OSError:
        return None
