"""`make mutants`: take out each guarantee and each hard-won fix in a copy, and see it noticed.

The rack simulation gets the first try. What it misses, the named tests must catch.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.tools import ROOT

RACKS = 60
SIMULATE = f"""
from tests.simulation import episode
print(next((r.seed for r in map(episode.run, range({RACKS})) if r.violation), ""))
"""
POLICY, DRIVER = "supervisor/policy/", "peers/driver/"
# What goes wrong: the file, the code, what it becomes, and the tests to try.
MUTANTS = {
    "a peer's new address restarts IMEX": (
        POLICY + "state.py",
        "one.nodes == other.nodes",
        "one.hosts == other.hosts and one.nodes == other.nodes",
        "peer_that_leaves",
    ),
    "two nodes stay in one slot": (
        "peers/pods/census.py",
        "if seated and holder and self._leases[slot].proven:",
        "if False:",
        "really_run_in_one_slot",
    ),
    "a new pod gets another slot": (
        "peers/pods/slots.py",
        "if lease and lease.holder == me.node:",
        "if False:",
        "deleted_leases_come_back or 18_nodes_agree",
    ),
    "`ready` outlives IMEX or the supervisor": (
        "holder/holder.py",
        "self._is_up(now) and self._is_current() and ",
        "",
        "ready_is_gone",
    ),
    "liveness depends on the supervisor": (
        "probe.py",
        'seen["restarts_supervisor"] or seen["supervisor"] in ("up", "new")',
        'seen["supervisor"] == "up"',
        "sighup_runs",
    ),
    "an outage takes the roster away": (
        "peers/cluster.py",
        "View(held or (self._saved_roster() if trouble else None))",
        "View()",
        "adopted_roster_lasts",
    ),
    "IMEX outlives the holder": ("holder/system.py", "os.O_ASYNC", "0", "ready_is_gone"),
    "a wait is not logged": (
        "supervisor/loop.py",
        "self._narrator.decision(decision)",
        "pass",
        "first_start_waits",
    ),
    "the hosts file is torn": (
        "nvidia/imex/hosts.py",
        "os.O_RDWR | os.O_CREAT",
        "os.O_RDWR | os.O_CREAT | os.O_TRUNC",
        "whole_after_every",
    ),
    "SIGUSR1 is repeated for a known address": (
        POLICY + "apply/running.py",
        "run.told | real_addresses(event.hosts or {})",
        "real_addresses(event.hosts or {})",
        "no_signal_goes_out",
    ),
    "a joiner imposes its slot names": (
        DRIVER + "nodes_file.py",
        "names.choose([recorded, *self._hints], running,",
        "names.choose([*self._hints, recorded], [],",
        "another_leftover_form",
    ),
    "a slow answer counts as a hang": (
        "supervisor/watchers/query.py",
        "max(self._settings.hang_timeout or _WITHOUT_HANG_TIMEOUT, self._patience)",
        "self._patience",
        "slow_answer",
    ),
    "any error code of ctl counts as a hang": ("nvidia/imex/ctl.py", r": 14\b", "", "error-12"),
    "frozen time counts": (
        POLICY + "apply/node.py",
        "if event.late:",
        "if False:",
        "did_not_witness",
    ),
    "a blip moves the clique": (
        POLICY + "apply/node.py",
        "state.fabric.clique, settings.fabric_interval",
        "state.fabric.clique, 1",
        "whole_interval_later",
    ),
    "an edited Lease restarts the members": (
        "peers/pods/slots.py",
        "if held and _still_serves(held, members)",
        "if False",
        "edited_lease_restarts_nobody",
    ),
    "two pods of a node fight": (
        DRIVER + "membership.py",
        " or self._pods.overlap(row_address, joining=joining)",
        "",
        "a_second_pod",
    ),
    "short healthy runs end in giving up": (
        POLICY + "apply/lives.py",
        "    else:  # however short",
        "    elif False:  # however short",
        "short_healthy_runs",
    ),
    "a restore goes unseen": (
        "kube/mirror.py",
        "self._must_list = True\n        self._retry_at",
        "self._retry_at",
        "restored_server",
    ),
    "a full folder holds the verdict back": (
        "supervisor/effects/reports.py",
        "        refused = listed(",
        "        if self.problems:\n            return\n        refused = listed(",
        "whatever_happens_to_the_state_folder",
    ),
    "a Terminating pod says nothing": (
        "peers/pods/slots.py",
        "wait, (wait,), stale=True",
        "wait, stale=True",
        "terminating_pod_says_so",
    ),
    "one 404 ends the reports": (
        "report/annotation.py",
        "if not self._pod.writable:",
        "self._over = getattr(self, '_over', False) or self._pod.gone\n"
        "        if self._over or not self._pod.writable:",
        "no_refusal_is_final",
    ),
    "a changed config goes untold": (
        "supervisor/effects/launches.py",
        "if not keys:",
        "if True:",
        "changed_config",
    ),
    "a row's escapes reach the terminal": (
        DRIVER + "rows.py",
        'one_line(field(row, key, ""))',
        'field(row, key, "")',
        "text_in_a_row",
    ),
    "any number of GPUs is read": (
        "nvidia/fabric/parse.py",
        "MAX_GPUS = 128",
        "MAX_GPUS = 10**9",
        "too_much_is_refused or gpus_past_the_limit",
    ),
}


def _python(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": f"{folder}:{ROOT}"}
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stdout


def who_notices(name):
    file, code, broken, tests = MUTANTS[name]
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "imexd", Path(folder, "imexd")) / file
        assert path.read_text().count(code) == 1, f"{file} no longer has {code!r}"
        path.write_text(path.read_text().replace(code, broken))
        if seed := _python(folder, "-c", SIMULATE).strip():
            return f"the simulation, at seed {seed}"
        options = "-q", "-x", "-p", "no:cacheprovider", "-o", f"pythonpath={folder} .", "-k", tests
        output = _python(folder, "-m", "pytest", *options, f"--basetemp={folder}/tmp")
    return next((line.split()[1] for line in output.splitlines() if line.startswith("FAILED")), "")


def main(words):
    """With arguments, only the mutants whose names have one of them."""
    if _python(ROOT, "-c", SIMULATE) != "\n":
        return "The simulation fails on the code as it is, so it would seem to notice anything."
    names = [name for name in MUTANTS if not words or any(word in name for word in words)]
    missed = 0
    with ThreadPoolExecutor(2) as pool:
        for name, witness in zip(names, pool.map(who_notices, names), strict=True):
            print(f"{name}: {witness or 'NOT NOTICED'}", flush=True)
            missed += not witness
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
