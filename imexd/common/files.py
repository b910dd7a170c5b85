"""Bounded reads and atomic writes."""

import contextlib
import os
from pathlib import Path

from imexd.common.problem import ImexdError

MIB = 1024 * 1024


def read_limited(path: Path, limit: int, what: str, fix: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ImexdError(
            "unreadable", f"cannot read {what} {path}: {error.strerror}", fix
        ) from None
    if len(data) > limit:
        raise ImexdError("too-large", f"{what} {path} is over the limit of {limit // MIB} MiB", fix)
    return data


def replace(path: Path, text: str, setting: str) -> bool:
    """Make `path` hold `text`, and say whether it did not. Readers never see a part of either."""
    data = text.encode(errors="surrogateescape")
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(data) + 1) == data:
            return False
    draft = path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)  # whatever a crash or a person has left there
        draft.write_bytes(data)
        os.replace(draft, path)
    except OSError as error:
        remove(draft)
        raise ImexdError(
            "unwritable",
            f"cannot write {path}: {error.strerror}",
            f"make its folder writable and give it free space, or point {setting} elsewhere",
        ) from None
    return True


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def writable(path: Path) -> bool:
    """Whether a file could be made in `path`'s folder, which may have to be made first."""
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
