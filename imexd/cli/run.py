"""`imexd run`, in the supervisor's process. What can overlap with the slow imports starts here."""

import argparse
import contextlib
import os
import sys
import threading
from collections.abc import Mapping
from functools import partial

from imexd.cli.service import Load, attach_and
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.nvidia import tools
from imexd.nvidia.imex import config as imex_config
from imexd.process.spawn import Child
from imexd.report import logs
from imexd.watch.holder_link import HolderLink

HOLDER_GONE_AFTER = 6  # a holder that lives puts a deleted socket back within 5 s


def add_options(parser: argparse.ArgumentParser) -> None:
    """It has only the settings."""


def main(_: argparse.Namespace, environ: Mapping[str, str]) -> int:
    return supervise(environ, imexd_settings.load)


def supervise(environ: Mapping[str, str], load: Load) -> int:
    def load_checked(environ: Mapping[str, str]) -> Settings:
        settings = load(environ)
        under_driver = load is not imexd_settings.load
        imex_config.check_overrides(settings.overrides, under_driver=under_driver)
        if settings.peers != "file":
            imexd_settings.require_pod_identity(settings)
        return settings

    return attach_and(partial(_supervise, environ=environ), environ, load_checked, _await_holder)


def _await_holder(settings: Settings) -> HolderLink:
    """Without a holder there is no IMEX, but the last supervisor may have left the Node's label."""
    found = threading.Event()

    def remove_label() -> None:
        if not found.wait(HOLDER_GONE_AFTER):
            from imexd.kube.api import Api
            from imexd.report import unlabel

            unlabel.remove_until_done(Api(), settings.node_name, found.wait)

    if settings.label_node and settings.node_name:
        threading.Thread(target=remove_label, daemon=True).start()
    link = HolderLink.wait_for(settings)
    found.set()
    return link


def _supervise(settings: Settings, link: HolderLink, environ: Mapping[str, str]) -> Problem | None:
    try:
        config = imex_config.load(settings)
    except ImexdError:
        if not link.greeting["pid"]:
            raise
        config = None  # the IMEX that runs does not need it, and the status will say so
    calls: dict[str, tuple[str, ...]] = {tools.SMI: tools.SMI_QUERY, tools.IMEX: ("--version",)}
    if settings.clique is not None:
        del calls[tools.SMI]
    early = {}
    for tool, arguments in calls.items():
        with contextlib.suppress(ImexdError, OSError):  # the first reading reports the same
            early[tool] = Child(tools.command(settings, tool, *arguments))
    with logs.configured(settings, imexd_settings.misspelt(environ)):
        from imexd.policy.decide import Action
        from imexd.supervisor import main

        decision = main.run(settings, config, link, early)
    if decision and decision.action is Action.AWAIT_NEW_HOLDER and settings.holder:
        # Start over in place, since the kubelet would wait longer and longer to restart us.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    return decision.reason if decision and decision.action is Action.GIVE_UP else None
