"""`imexd wait`."""

import argparse
import contextlib
import json
import re
import sys
import time
from collections import deque
from collections.abc import Mapping
from functools import partial

from imexd.cli.node_list import names_in
from imexd.cli.options import add_json, duration
from imexd.common import settings
from imexd.common.problem import ImexdError, SettingError
from imexd.common.text import counted, listed, one_line
from imexd.host.defaults import with_unit_defaults
from imexd.status import waiting

_URL = re.compile(
    r"(?:(?P<scheme>https?)://)?"
    # An IPv6 address may lack its brackets, as in http://$(HOST_IP):9410.
    r"(?:\[(?P<bracketed>[\w:.%]+)\]|(?P<host>[\w.-]+|\w*:\w*:[\w:.]+?))"
    r"(?::(?P<port>\d{1,5}))?(?P<path>/[\w/.:~%-]*)?",
    re.ASCII | re.IGNORECASE,
)


def endpoint_of(url: str) -> tuple[str, int, str, bool]:
    """Host, port, path and whether it takes TLS."""
    match = _URL.fullmatch(url.strip())
    if not match or int(match["port"] or 1) not in range(1, 65536):
        raise SettingError(f"--url is {one_line(url, 80)!r}", "write it as http://HOST:PORT")
    tls = (match["scheme"] or "").lower() == "https"
    path = re.sub(r"(/(links|status|readyz))?/*$", "", match["path"] or "")
    return match["bracketed"] or match["host"], int(match["port"] or (80, 443)[tls]), path, tls


def _whom_to_ask(url: str | None, environ: Mapping[str, str]) -> waiting.Ask:
    if url is not None:
        host, port, path, tls = endpoint_of(url)
        return waiting.remote(host, port, path, tls=tls)
    with contextlib.suppress(ImexdError):  # a job's user may not be allowed to read them
        environ = with_unit_defaults(environ)
    folder = {"IMEXD_STATE_DIR": environ.get("IMEXD_STATE_DIR", "")}
    return waiting.local(settings.load(folder).state_dir)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", action="append", metavar="A,B", help="names or addresses (default: all)")
    add("--timeout", type=duration, default=120, metavar="DURATION", help="default: 120")
    add("--url", help="ask a node's HTTP port, such as http://10.0.0.1:9410")
    add_json(parser)


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    began = waiting.start_of_process()
    names, ask = names_in(options.nodes or []), _whom_to_ask(options.url, environ)
    deadline = began + options.timeout
    look = partial(waiting.look, ask, names, deadline=deadline)
    (verdict,) = deque(waiting.verdicts(look, began, deadline), maxlen=1)
    waited = round(time.monotonic() - began, 2)
    if options.json:
        document = {
            "passed": verdict.passed,
            "waited": waited,
            "problem": verdict.problem and verdict.problem.as_json(),
            "linked": verdict.linked,
            "missing": [{"node": name, **why.as_json()} for name, why in verdict.missing.items()],
            "warnings": [{"nodes": each.nodes, **each.as_json()} for each in verdict.warnings],
        }
        print(json.dumps(document, indent=2))
    elif verdict.passed:
        linked = one_line(listed(list(verdict.linked)), 900)
        print(f"ready, and linked to {linked}" if linked else "ready, with no link to wait for")
        for note in verdict.notes():
            print(f"warning: {note}")
    else:
        where = "here" if verdict.problem else f"with {counted(len(verdict.missing), 'node')}"
        headline = f"imexd: after {waited:.0f} s, a job cannot run {where}"
        print(headline, *verdict.faults(), sep="\n", file=sys.stderr)
    return 0 if verdict.passed else 1
