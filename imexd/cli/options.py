"""Options that several commands share."""

import argparse

from imexd.common import settings


def duration(text: str) -> float:
    try:
        return settings.duration(text.strip())
    except ValueError as wanted:
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
