"""Keep the slot names in the hosts file. It is a bind mount, so it is written in place."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path

from imexd.common.problem import ImexdError

_OUR_LINE = re.compile(rb"\s*\S+\s+(imexd-[0-9a-f]{12}|compute-domain-daemon(-\w+)?)-\d{1,4}\s*")


def merge(content: bytes, hosts: Mapping[str, str]) -> bytes:
    kept = [line for line in content.splitlines(keepends=True) if not _OUR_LINE.fullmatch(line)]
    theirs = b"".join(kept).rstrip(b"\n")
    ours = "".join(f"{address}\t{name}\n" for name, address in hosts.items())
    return (theirs + b"\n" if theirs else b"") + ours.encode()


def write(path: Path, hosts: Mapping[str, str]) -> bool:
    """Returns whether the file had to be changed."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0) as file:
            old = file.readall()
            if (new := merge(old, hosts)) != old:
                _overwrite(file.fileno(), len(old), new)
            return new != old
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> ImexdError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    way = "free space on its disk" if full else "run as root with that file writable"
    return ImexdError(
        "hosts-unwritable",
        f"cannot write {path}: {error.strerror}",
        f"{way}, or set IMEXD_ADDRESSING=ips on the whole clique, which needs no hosts file",
    )


def _overwrite(descriptor: int, old_size: int, new: bytes) -> None:
    # Grow the file with blank lines first, so that a full disk cannot leave it half written.
    room = b"\n" * (len(new) - old_size)
    try:
        if room and os.pwrite(descriptor, room, old_size) < len(room):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError:
        os.ftruncate(descriptor, old_size)
        raise
    os.pwrite(descriptor, new.ljust(old_size, b"\n"), 0)
    os.ftruncate(descriptor, len(new))
