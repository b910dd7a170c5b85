"""`imexd status`."""

import argparse
import datetime
import time
from collections.abc import Mapping
from pathlib import Path

from imexd import probe, settings
from imexd.cli import screen
from imexd.problem import Problem
from imexd.records import Json
from imexd.status.folder import read_status


def _current(state_dir: Path) -> Json:
    absence = probe.why_absent(str(state_dir))
    if not absence and (status := read_status(state_dir)):
        return status
    cause, _, fix = (absence or "the supervisor has not reported yet").partition(". Fix: ")
    reason = Problem("not-running", cause, fix).as_json()
    return {"v": 1, "phase": "not-running", "ready": False, "reason": reason, "warnings": []}


def _daemon_line(daemon: Json) -> str:
    if not daemon["pid"]:
        return "not running"
    uptime = datetime.timedelta(seconds=max(0, int(time.time() - daemon["started_at"])))
    state = daemon["state"] or "no answer"
    return f"{state}, version {daemon['version'] or 'unknown'}, pid {daemon['pid']}, up {uptime}"


def _facts(status: Json) -> list[list[object]]:
    daemon = status["daemon"]
    restarts = ", ".join(f"{n} {cause}" for cause, n in daemon["restarts"].items() if n)
    slot = f"{status['slot']} at {status['address']} ({status['addressing']})"
    return [
        ["Node", status["node"]],
        ["Fabric", f"{status['fabric']['verdict']}: {status['fabric']['reason']}"],
        ["Clique", status["clique"]],
        ["Slot", slot if status["address"] else None],
        ["Daemon", _daemon_line(daemon)],
        ["Restarts", restarts or "none"],
        *([["Last failure", daemon["last_failure"]["cause"]]] if daemon["last_failure"] else []),
    ]


def _peer_row(peer: Json) -> list[object]:
    tone = {"connected": "good", "unknown": "dim"}.get(peer["link"], "bad")
    word = f" ({peer['link_word']})" if tone == "bad" and peer["link_word"] else ""
    link = screen.paint(peer["link"], tone) + word
    return [peer["slot"], peer["node"], peer["address"], link, peer["version"]]


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    status = _current(settings.load(environ).state_dir)
    if options.json:
        screen.print_json(status)
        return 0 if status["ready"] else 1
    print(f"{screen.good_or_bad(status['phase'], status['ready'])}: {Problem(**status['reason'])}")
    for warning in status["warnings"]:
        print(screen.problem_lines(warning, tone="warn"))
    if "daemon" in status:
        print("\n" + screen.table(_facts(status)))
    if peers := status.get("peers"):
        headers = ["SLOT", "NODE", "ADDRESS", "LINK", "VERSION"]
        print("\n" + screen.table(list(map(_peer_row, peers)), headers))
    return 0 if status["ready"] else 1
