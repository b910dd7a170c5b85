"""`imexd bundle`."""

import argparse
import contextlib
import io
import os
import re
import signal
import sys
import tarfile
import time
from collections.abc import Mapping

from imexd.cli.bundle.gather import Gathering
from imexd.cli.bundle.parts import WITHIN, Node, gather_from
from imexd.cli.bundle.secrets import REMOVED, Secrets
from imexd.common.problem import ImexdError, SettingError
from imexd.common.text import counted, one_line
from imexd.version import VERSION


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
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends its children
    secrets = Secrets()
    node = Node(environ, secrets)
    with contextlib.closing(Gathering(WITHIN)) as gathering:
        gather_from(node, gathering)
        found = {name: (part.flaw, part.text) for name, part in gathering.parts.items()}
    texts = {name: text for name, (flaw, text) in found.items() if text or not flaw}
    flaws = "".join(
        f"{'Incomplete' if text else 'Missing'}: {name}: {one_line(secrets.clean(flaw))}\n"
        for name, (flaw, text) in found.items()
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
