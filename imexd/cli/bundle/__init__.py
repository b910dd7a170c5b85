"""`imexd bundle`: one archive for a ticket, made in bounded time even on a node that hangs."""

import argparse
import io
import os
import re
import sys
import tarfile
import time
from collections.abc import Mapping
from functools import partial

from imexd.cli.bundle.parts import Node, Part
from imexd.cli.bundle.secrets import REMOVED, Secrets
from imexd.common.problem import ImexdError, SettingError
from imexd.common.runtime import run_blocking
from imexd.common.text import counted, one_line
from imexd.version import VERSION

WITHIN = 22  # of the 30 s that are promised, the rest is for starting and packing


def gather(parts: Mapping[str, Part], within: float) -> dict[str, tuple[str, str]]:
    """The text that each part gave in time, and why that is not all of it, or ""."""
    pieces: dict[str, list[str]] = {name: [] for name in parts}
    ended = run_blocking(
        {name: partial(pieces[name].extend, parts[name]) for name in parts}, within
    )

    def flaw(name: str) -> str:
        if isinstance(error := ended.get(name, "it did not finish in time"), ImexdError):
            return error.problem.cause
        if isinstance(error, OSError):
            return f"{error.filename or name}: {error.strerror}"
        return "" if error is None else str(error) or repr(error)

    return {name: ("".join(pieces[name]), flaw(name)) for name in parts}


def _pack(folder: str, texts: Mapping[str, str]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=6) as tar:
        for name, text in texts.items():
            entry, data = tarfile.TarInfo(f"{folder}/{name}"), text.encode(errors="replace")
            entry.size, entry.mtime = len(data), int(time.time())
            tar.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


def _write(target: str, data: bytes, flags: int) -> None:
    try:
        descriptor = os.dup(1) if target == "-" else os.open(target, flags, 0o600)
        with open(descriptor, "wb") as file:
            file.write(data)
    except BrokenPipeError:
        raise
    except OSError as error:
        fix = "name a file in a writable folder with room, or use `imexd bundle - > FILE`"
        raise ImexdError("unwritable", f"cannot write {target}: {error.strerror}", fix) from None


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE", help="where to write it; - for stdout")


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    if options.target == "-" and sys.stdout.isatty():
        fix = "redirect it to a file, and leave -t out of `kubectl exec`"
        raise SettingError("a terminal would spoil the archive", fix)
    if not os.path.exists(options.target) or os.path.isdir(options.target):
        _write(options.target, b"", os.O_WRONLY | os.O_CREAT)  # fail now, and not after the wait
    secrets, deadline = Secrets(), time.monotonic() + WITHIN
    node = Node(environ, secrets)
    found = gather({"settings.txt": node.variables()}, WITHIN / 5)
    found |= gather({"holder.json": node.holder()}, WITHIN / 5)
    found |= gather(node.other_parts(), deadline - time.monotonic())
    texts = {name: text for name, (text, flaw) in found.items() if text or not flaw}
    flaws = "".join(
        f"{'Incomplete' if text else 'Missing'}: {name}: {one_line(secrets.clean(flaw))}\n"
        for name, (text, flaw) in found.items()
        if flaw
    )
    name, now = node.settings.node_name or os.uname().nodename, time.gmtime()
    about = (
        f"imexd {VERSION} on {name}, {time.strftime('%Y-%m-%d %H:%M:%S UTC', now)}\n"
        f"{REMOVED} stands where a secret may have been.\n{flaws or 'Nothing is missing.'}\n"
    )
    folder = re.sub(r"[^\w.-]", "_", f"imexd-{name}-{time.strftime('%Y%m%dT%H%M%SZ', now)}")
    texts = {"README.txt": about} | {name: secrets.clean(text) for name, text in texts.items()}
    _write(options.target, _pack(folder, texts), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    where = "stdout" if options.target == "-" else options.target
    print(f"{flaws}Wrote {counted(len(texts), 'file')} to {where}.", file=sys.stderr)
    return 0
