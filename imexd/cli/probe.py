"""`imexd probe` with flags. Without any, entry.py answers it and never gets here."""

import argparse
from collections.abc import Mapping

from imexd.holder import probe


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=probe.KINDS, default="readiness")


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> None:
    probe.answer(options.kind, environ.get("IMEXD_STATE_DIR", ""))
