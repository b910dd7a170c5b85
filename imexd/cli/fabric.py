"""`imexd fabric`."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import anyio

from imexd import files
from imexd import settings as imexd_settings
from imexd.cli import screen
from imexd.nvidia import calls
from imexd.nvidia.fabric import verdict
from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.fabric.verdict import Reading, Verdict
from imexd.problem import ImexdError
from imexd.process.children import open_children
from imexd.settings import Settings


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


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    settings = imexd_settings.load(environ)
    if options.source is None:
        reading = anyio.run(_read_gpus, settings)
    else:
        try:
            reading = verdict.judge(read_capture(options.source))
        except ImexdError as error:
            reading = verdict.failed(error.problem)
    history = FabricHistory(settings.expect_fabric).after(reading)
    reading = history.reading
    valid = reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)
    if options.json:
        screen.print_json(reading.as_json())
        return 0 if valid else 1
    print(f"{screen.good_or_bad(reading.verdict.value, valid)}: {reading.finding}")
    if history.warning:
        print(screen.problem_lines(history.warning.as_json(), tone="warn"))
    if reading.gpus:
        rows = [[gpu[key] for key in ("id", "state", "status", "clique")] for gpu in reading.gpus]
        print(screen.table(rows, ["GPU", "STATE", "STATUS", "CLIQUE"]))
    return 0 if valid else 1
