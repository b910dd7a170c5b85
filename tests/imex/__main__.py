"""`make test-imex IMEX=FOLDER`: check imexd's assumptions on the binaries in that folder."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

from imexd.version import VERSION
from tests.imex import hosts
from tests.support.tools import ROOT, UnavailableError

VERDICTS = {"passed": "held", "failed": "DID NOT HOLD", "skipped": "not needed"}


class Report:
    """A pytest plugin that prints a line for each assumption."""

    def __init__(self, file):
        self._file, self.verdicts = file, []

    def say(self, line):
        for stream in (sys.stdout, self._file):
            print(line, file=stream, flush=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.when == "call" or not report.passed:
            verdict = VERDICTS[report.outcome] if report.when == "call" else "COULD NOT RUN"
            self.verdicts.append(verdict)
            self.say(f"{verdict:13} {item.function.__doc__} [{item.name}]")
            if call.excinfo:
                self.say(f"{'':13} {call.excinfo.exconly().splitlines()[0][:300]}")
        return report

    def pytest_collectreport(self, report):
        if report.failed:
            self.say(report.longreprtext)


def version_line(binaries, folder):
    try:
        with (
            open(folder / "version.txt", "w") as transcript,
            tempfile.TemporaryDirectory() as scratch,
            hosts.pair(binaries, Path(scratch), transcript) as (host, _),
        ):
            status, output = host.run("nvidia-imex", "--version")
    except UnavailableError as error:
        sys.exit(f"{error}. Fix: run it as root, or where users may make namespaces")
    if status in (126, 127):
        fix = "use binaries for this CPU, and put their libraries on LD_LIBRARY_PATH"
        sys.exit(
            f"nvidia-imex does not start: {output.decode(errors='replace').strip()}. Fix: {fix}"
        )
    return output.decode(errors="replace").strip()


def main():
    parser = argparse.ArgumentParser(prog="make test-imex", description=__doc__)
    parser.add_argument("folder", help="holds nvidia-imex and nvidia-imex-ctl, such as /usr/bin")
    parser.add_argument("--report", type=Path, help="a folder; by default a new one in dist/")
    parser.add_argument("-k", default="", help="only the assumptions that match, as in pytest")
    options = parser.parse_args()
    binaries = Path(options.folder).expanduser().absolute()
    for name in ("nvidia-imex", "nvidia-imex-ctl"):
        if not options.folder or not os.access(binaries / name, os.X_OK):
            parser.error(f"IMEX={options.folder} has no {name}. Fix: make test-imex IMEX=/usr/bin")
    folder = options.report or ROOT / time.strftime("dist/imex-report-%Y%m%d-%H%M%S")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ |= {"TEST_IMEX_FOLDER": str(binaries), "TEST_IMEX_REPORT": str(folder.absolute())}
    with (folder / "report.txt").open("w") as file:
        report = Report(file)
        report.say(f"imexd {VERSION} on {binaries}: {version_line(binaries, folder)}")
        # tests/conftest.py would look for an IMEX on this machine's ports.
        quiet = "--noconftest", "--capture=no", "-pno:cacheprovider", "-pno:terminal", "-oaddopts="
        tests = str(Path(__file__).with_name("test_assumptions.py"))
        status = pytest.main([*quiet, f"-k={options.k}", tests], plugins=[report])
        held = report.verdicts.count("held")
        report.say(f"{held} of {len(report.verdicts)} held. The raw output is in {folder}")
    return int(status != 0)


sys.exit(main())
