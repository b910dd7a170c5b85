"""`imexd verify`: share GPU memory between a job's nodes, from inside the job."""

import argparse
import contextlib
import os
import signal
import socket
from collections.abc import Mapping
from dataclasses import replace

import anyio

from imexd.cli import screen
from imexd.cli.options import add_json, duration
from imexd.common import settings
from imexd.common.problem import ImexdError
from imexd.common.records import Json
from imexd.common.text import counted, listed
from imexd.slurm.controller import Controller
from imexd.verify import job, meeting


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rank", metavar="N", help="from 0; default: RANK, or Slurm's")
    parser.add_argument("--size", metavar="N", help="of the job; default: WORLD_SIZE, or Slurm's")
    parser.add_argument(
        "--leader",
        metavar="HOST:PORT",
        help="where rank 0 listens; default: MASTER_ADDR and MASTER_PORT, or Slurm's first node",
    )
    parser.add_argument(
        "--timeout", type=duration, default=60, help="how long to wait and retry (default: 60)"
    )
    add_json(parser)


def _as_text(result: Json) -> str:
    if problems := result["problems"]:
        lines = [screen.problem_lines(each, f"{listed(each['nodes'], 18)}: ") for each in problems]
        return "\n".join([f"{screen.paint('failed', 'bad')}: GPU memory was not shared", *lines])
    ranks, nodes = result["nodes"], {each["node"] for each in result["nodes"]}
    clique = next((f" in clique {each['clique']}" for each in ranks if each["clique"]), "")
    what = (
        f"{len(ranks)} ranks on {counted(len(nodes), 'node')}{clique} read each other's GPU memory"
    )
    if len(ranks) == 1:
        what = f"{nodes.pop()}{clique} shared GPU memory with itself. No other node was tried"
    return f"{screen.paint('passed', 'good')}: {what}"


def _with_slurms_address(own: job.Job, environ: Mapping[str, str]) -> job.Job:
    """Slurm's name for a node need not resolve. Its NodeAddr does."""
    if own.rank and "SLURM_JOB_ID" in environ:
        with contextlib.suppress(OSError, UnicodeError):
            socket.getaddrinfo(own.host, None)
            return own
        with contextlib.suppress(ImexdError, KeyError):
            return replace(own, host=Controller(environ, deadline=0).hosts(own.host)[own.host])
    return own


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    own_job = _with_slurms_address(job.find(vars(options), environ), environ)
    # As a container's PID 1, it would ignore the signal otherwise.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    result = anyio.run(meeting.take_part, own_job, settings.load(environ), options.timeout)
    if options.json:
        screen.print_json(result)
    else:
        print(_as_text(result))
    return 0 if result["passed"] else 1
