"""`imexd fabric`: judge this node's GPUs, or saved output of nvidia-smi."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import anyio

from imexd.cli import screen
from imexd.cli.options import add_json
from imexd.common import files
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.nvidia import calls
from imexd.nvidia.fabric import pasted, verdict
from imexd.nvidia.fabric.verdict import Reading, Verdict
from imexd.process.children import open_children


def read_capture(source: str) -> bytes:
    fix = "give a file that holds the output of `nvidia-smi -q`"
    if source != "-":
        return files.read_limited(Path(source), verdict.OUTPUT_LIMIT, "nvidia-smi output", fix)
    if len(data := sys.stdin.buffer.read(verdict.OUTPUT_LIMIT + 1)) > verdict.OUTPUT_LIMIT:
        limit = verdict.OUTPUT_LIMIT // files.MIB
        raise ImexdError("too-large", f"the input is over the limit of {limit} MiB", fix)
    return data


async def _read_gpus(settings: Settings) -> Reading:
    async with open_children() as children:
        return await calls.read_fabric(children, settings)


def _read(source: str | None, settings: Settings) -> dict[str, Reading]:
    if source is None:
        return {"": anyio.run(_read_gpus, settings)}
    try:
        return pasted.judge_hosts(read_capture(source))
    except ImexdError as error:
        return {"": verdict.failed(error.problem)}


def _is_valid(reading: Reading) -> bool:
    return reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)


def _painted(reading: Reading) -> str:
    return screen.good_or_bad(reading.verdict.value, _is_valid(reading))


def _as_json(reading: Reading) -> Json:
    return reading.as_json() | {"warnings": [reading.warning.as_json()] if reading.warning else []}


def _lines(problem: Problem, subject: str = "") -> str:
    return screen.problem_lines(problem.as_json(), subject, "bad" if problem.blocks else "warn")


def _show_hosts(hosts: dict[str, Reading]) -> None:
    hosts_with = defaultdict(list)
    for host, reading in hosts.items():
        if problem := reading.warning if _is_valid(reading) else reading.finding:
            hosts_with[problem].append(host)
    for problem, names in hosts_with.items():
        print(_lines(problem, f"{listed(names)}: "))
    rows = [[host, _painted(each), len(each.gpus), each.clique] for host, each in hosts.items()]
    print(screen.table(rows, ["HOST", "VERDICT", "GPUS", "CLIQUE"]))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from", dest="source", metavar="FILE", help="saved text, XML or CSV; - for stdin"
    )
    add_json(parser)


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    settings = imexd_settings.load(environ)
    hosts = {
        host: verdict.as_expected(reading, settings.expect_fabric)
        for host, reading in _read(options.source, settings).items()
    }
    reading = pasted.overall(hosts)
    status = 0 if _is_valid(reading) else 1
    if options.json:
        named = [{"host": host, **_as_json(each)} for host, each in hosts.items() if host]
        screen.print_json(_as_json(reading) | {"hosts": named})
        return status
    print(f"{_painted(reading)}: {reading.finding.cause if len(hosts) > 1 else reading.finding}")
    if reading.warning:
        print(_lines(reading.warning))
    if len(hosts) > 1:
        _show_hosts(hosts)
    elif reading.gpus:
        rows = [[gpu[key] for key in ("id", "state", "status", "clique")] for gpu in reading.gpus]
        print(screen.table(rows, ["GPU", "STATE", "STATUS", "CLIQUE"]))
    return status
