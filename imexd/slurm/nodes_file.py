"""The nodes file, as the hooks write it for each job. Use it only under the node's lock."""

import filecmp
import os
import shutil
from pathlib import Path

from imexd.common import files
from imexd.common.problem import ImexdError
from imexd.common.records import Json, compact, field, versioned
from imexd.common.text import decode
from imexd.policy.slurm import NoImex, NoOtherJob

_FORMAT = 1
_MOST_JOBS = 1024


class NodesFile:
    """A record beside it has the text that we last wrote, and the jobs admitted since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.copy, self._record = Path(f"{path}.before-imexd"), Path(f"{path}.imexd.json")

    def text(self) -> str:
        return _read(self.path)

    def admitted(self) -> list[str] | None:
        """The jobs that the prolog has let start with this file. None if we did not write it."""
        record = versioned(_read(self._record), _FORMAT)
        if not record or record.get("nodes") != self.text():
            return None
        return field(record, "admitted", [])

    def is_foreign(self) -> bool:
        return bool(self.text().strip()) and self.admitted() is None

    def admit(self, job: str) -> None:
        if (jobs := self.admitted()) is not None:
            self._store({"nodes": self.text(), "admitted": [*jobs, job][-_MOST_JOBS:]})

    def replace(self, text: str, _proof: NoImex | NoOtherJob) -> None:
        """The supervisor restarts IMEX for new nodes, and starts none for an empty file."""
        if self.is_foreign():
            self._keep_copy()
        files.replace(self.path, text, "IMEXD_NODES_FILE")
        self._store({"nodes": text, "admitted": []})

    def _store(self, record: Json) -> None:
        files.replace(self._record, compact({"v": _FORMAT, **record}), "IMEXD_NODES_FILE")

    def _keep_copy(self) -> None:
        """The copy is of the site's latest file. The very first is kept too, if it differs."""
        first = Path(f"{self.copy}.first")
        try:
            if self.copy.exists() and not first.exists() and not filecmp.cmp(self.copy, self.path):
                self.copy.rename(first)
            files.remove(self.copy)
            shutil.copy2(self.path, self.copy, follow_symlinks=False)
        except OSError as error:
            cause = f"cannot keep a copy of {self.path}: {error.strerror}"
            raise ImexdError("unwritable", cause, "make its folder writable") from None


def _read(path: Path) -> str:
    if not os.path.exists(path):
        return ""
    return decode(files.read_limited(path, files.MIB, "the nodes file", "correct or remove it"))
