"""`imexd observe`."""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from imexd.cli.options import add_json
from imexd.cli.service import attach_and
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem, SettingError
from imexd.common.settings import Settings
from imexd.host import defaults
from imexd.nvidia.imex import config
from imexd.report import logs
from imexd.watch.holder_link import HolderLink


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="print one status, and leave nothing")
    add_json(parser)


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    if options.once:
        return _once(environ, as_json=options.json)
    return attach_and(partial(_serve, environ=environ, as_json=options.json), environ, _load)


def _load(environ: Mapping[str, str]) -> Settings:
    return imexd_settings.load({**environ, "IMEXD_PEERS": "file"})


def _serve(
    settings: Settings, link: HolderLink, environ: Mapping[str, str], as_json: bool
) -> Problem | None:
    if as_json:
        raise SettingError("--json needs --once", "add it, or ask `imexd status --json`")
    stock = config.load_stock(settings)
    with logs.configured(settings, imexd_settings.misspelt(environ)):
        import anyio

        from imexd.observer import loop

        observer = anyio.run(loop.observe, settings, stock, link)
        observer.finish()
    return observer.state.fatal


def _once(environ: Mapping[str, str], *, as_json: bool) -> int:
    import anyio

    from imexd.cli import status
    from imexd.observer import loop

    with contextlib.suppress(ImexdError):  # only root may be able to read them
        environ = defaults.with_unit_defaults(environ)
    settings = _load(environ)
    stock = config.load_stock(settings)
    logs.silence()
    with tempfile.TemporaryDirectory(prefix="imexd-", ignore_cleanup_errors=True) as folder:
        settings = dataclasses.replace(settings, state_dir=Path(folder), history_file=None)
        observer = anyio.run(loop.observe_once, settings, stock)
        observer.finish()
    assert observer.reports.latest
    return status.show(observer.reports.latest.status, as_json=as_json, with_history=False)
