"""`imexd doctor`."""

import argparse
from collections import Counter
from collections.abc import Mapping

import anyio

from imexd import settings as imexd_settings
from imexd.cli import driver, screen
from imexd.cli.checks import cluster, node
from imexd.cli.checks.result import FAIL, PASS, WARN, of_problem

_TONES = {PASS: "good", WARN: "warn", FAIL: "bad"}


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    settings = (driver.load if driver.is_driver_pod(environ) else imexd_settings.load)(environ)
    checks = [of_problem("settings", WARN, each) for each in imexd_settings.misspelt(environ)]
    checks += anyio.run(node.examine, settings)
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
