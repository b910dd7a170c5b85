"""`imexd doctor`."""

import argparse
from collections import Counter
from collections.abc import Mapping

import anyio

from imexd.cli import driver, screen
from imexd.cli.checks import cluster, node
from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.cli.options import add_json
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError
from imexd.host.defaults import Defaults

_TONES = {PASS: "good", WARN: "warn", FAIL: "bad"}


def _with_unit_settings(environ: Mapping[str, str]) -> tuple[Mapping[str, str], list[Check]]:
    try:
        file = Defaults(environ)
    except ImexdError as error:
        return environ, [of_problem("unit settings", WARN, error.problem)]
    checks = [of_problem("unit settings", FAIL, problem) for problem in file.misread()]
    if file.values and not checks:
        checks.append(Check("unit settings", PASS, f"read from {file.path}"))
    return file.under(environ), checks


def add_options(parser: argparse.ArgumentParser) -> None:
    add_json(parser)


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    environ, checks = _with_unit_settings(environ)
    settings = (driver.load if driver.is_driver_pod(environ) else imexd_settings.load)(environ)
    checks += [of_problem("settings", WARN, each) for each in imexd_settings.misspelt(environ)]
    checks += anyio.run(node.examine, settings, environ)
    if settings.peers != "file":
        checks += cluster.examine(settings)
    counts = Counter(check.result for check in checks)
    if options.json:
        screen.print_json({"ok": not counts[FAIL], "checks": [check._asdict() for check in checks]})
    else:
        rows = []
        for check in checks:
            rows.append(
                [screen.paint(check.result, _TONES[check.result]), check.name, check.detail]
            )
            rows += [["", "", f"Fix: {check.fix}"]] if check.fix else []
        print(screen.table(rows))
        print(f"\n{counts[PASS]} passed, {counts[WARN]} warned, {counts[FAIL]} failed")
    return 1 if counts[FAIL] else 0
