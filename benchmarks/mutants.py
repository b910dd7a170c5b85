"""`make mutants`: break each invariant of docs/behaviour.md in a copy, and see a test fail."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.tools import ROOT

# Invariant, file, the code, what it becomes, and the tests to try.
MUTANTS = [
    (
        1,
        "supervisor/decide.py",
        "if not roster or _place",
        "if not roster or roster.hosts != run.roster.hosts or _place",
        "peer_that_leaves",
    ),
    (
        2,
        "peers/slots.py",
        "(each[0].since, each[1].node)",
        "(-each[0].since, each[1].node)",
        "older_claim_wins",
    ),
    (3, "peers/slots.py", "if lease and lease.holder == me.node:", "if False:", "TestRack"),
    (4, "probe.py", "    if absence:", "    if False:", "after_sigkill"),
    (
        5,
        "report/reporter.py",
        '-= {"readiness", "check"}',
        '-= {"readiness", "check", "liveness"}',
        "new_pod_in_an_outage",
    ),
    (
        6,
        "peers/cluster.py",
        "View(held or (self._saved_roster() if trouble else None))",
        "View()",
        "outage_leaves_imex_alone and 500",
    ),
    (
        7,
        "base/spawn.py",
        "fcntl.F_SETFL, os.O_ASYNC",
        "fcntl.F_SETFL, 0",
        "ignores_sigterm_is_killed or after_sigkill",
    ),
    (8, "supervisor/loop.py", "self._narrator.decision(decision)", "pass", "first_start_waits"),
    (
        9,
        "imex/hosts.py",
        "os.O_RDWR | os.O_CREAT",
        "os.O_RDWR | os.O_CREAT | os.O_TRUNC",
        "whole_after_every",
    ),
]


def is_caught(mutant):
    invariant, file, code, broken, tests = mutant
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "imexd", Path(folder, "imexd")) / file
        assert path.read_text().count(code) == 1, f"{file} no longer has {code!r}"
        path.write_text(path.read_text().replace(code, broken))
        options = "-q", "-x", "-p", "no:cacheprovider", "-o", f"pythonpath={folder} .", "-k", tests
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pytest", *options, f"--basetemp={folder}/tmp"],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": folder},
            capture_output=True,
            text=True,
        )
    failed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("FAILED")]
    print(
        f"invariant {invariant}: {f'caught by {failed[0]}' if failed else 'NOT CAUGHT'}", flush=True
    )
    return bool(failed)


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        sys.exit(0 if all(list(pool.map(is_caught, MUTANTS))) else 1)
