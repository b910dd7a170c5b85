"""`imexd status`."""

import argparse
import contextlib
import datetime
import time
from collections.abc import Mapping

from imexd.cli import screen
from imexd.cli.options import add_json
from imexd.common import settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json
from imexd.common.text import counted
from imexd.host import defaults
from imexd.status import current, nodes
from imexd.status.model import DaemonStatus, PeerStatus, Status

_INCIDENTS_SHOWN = 5


def _not_running(reason: Problem) -> Json:
    return {
        "v": 1,
        "phase": "not-running",
        "ready": False,
        "reason": reason.as_json(),
        "warnings": [],
    }


def _daemon_line(daemon: DaemonStatus, *, observing: bool) -> str:
    if not daemon["pid"] or not daemon["started_at"]:
        return "not running"
    uptime = datetime.timedelta(seconds=max(0, int(time.time() - daemon["started_at"])))
    state = daemon["state"] or "no answer"
    # An observer knows only when it found IMEX. "Up" would read as a recent restart.
    age = f"{'seen for' if observing else 'up'} {uptime}"
    return f"{state}, version {daemon['version'] or 'unknown'}, pid {daemon['pid']}, {age}"


def _facts(status: Status) -> list[list[object]]:
    slot = f"{status['slot']} at {status['address']} ({status['addressing']})"
    return [
        ["Node", status["node"]],
        ["Fabric", f"{status['fabric']['verdict']}: {status['fabric']['reason']}"],
        ["Clique", status["clique"]],
        ["Slot", slot if status["address"] else None],
        ["Daemon", _daemon_line(status["daemon"], observing=bool(status.get("observing")))],
        ["Usable", {True: "yes", False: "no", None: None}[status.get("usable")]],
    ]


def _history(status: Status) -> list[list[object]]:
    daemon, own = status["daemon"], status["supervisor"]
    restarts = ", ".join(f"{n} {cause}" for cause, n in daemon["restarts"].items() if n)
    facts: list[list[object]] = [["Restarts", restarts or "none"]]
    if failure := daemon["last_failure"]:
        facts.append(["Last failure", failure["cause"]])
    replaced = counted(own["restarts"], "time")
    facts.append(["Supervisor", f"version {own['version']}, pid {own['pid']}, replaced {replaced}"])
    if status.get("observing"):
        restarts = counted(status["incident_counts"].get("would-restart", 0), "time")
        mode = f"only observing: something else runs IMEX; imexd would have restarted it {restarts}"
        facts.append(["Mode", mode])
    return facts


def _peer_row(peer: PeerStatus) -> list[object]:
    tone = {"connected": "good", "unknown": "dim"}.get(peer["link"], "bad")
    word = f" ({peer['link_word']})" if tone == "bad" and peer["link_word"] else ""
    link = screen.paint(peer["link"], tone) + word
    return [peer["slot"], peer["node"], peer["address"], link, peer["version"]]


def _verdict_lines(status: Status) -> list[str]:
    """The phase, then what blocks a job, then the other warnings."""
    state = screen.good_or_bad(status["phase"], status["ready"])
    state += " (only observing)" if status.get("observing") else ""
    lines = [f"{state}: {Problem(**status['reason'])}"]
    blocking = {problem.code for problem in nodes.from_status(status).problems if problem.blocks}
    for each in sorted(status["warnings"], key=lambda each: each["code"] not in blocking):
        subject, tone = ("Blocks jobs: ", "bad") if each["code"] in blocking else ("", "warn")
        lines.append(screen.problem_lines(each, subject, tone))
    return lines


def show(status: Status, *, as_json: bool, with_history: bool = True) -> int:
    """Print a status of this or an earlier release. Returns the exit status."""
    if as_json:
        screen.print_json(status)
        return 0 if status["ready"] else 1
    facts = _facts(status) + (_history(status) if with_history else [])
    print(*_verdict_lines(status), "", screen.table(facts), sep="\n")
    if peers := status["peers"]:
        headers = ["SLOT", "NODE", "ADDRESS", "LINK", "VERSION"]
        print("\n" + screen.table(list(map(_peer_row, peers)), headers))
    if with_history and (incidents := status["incidents"][-_INCIDENTS_SHOWN:]):
        headers = ["LATEST INCIDENTS", "LASTED", "CODE", "CAUSE"]
        print("\n" + screen.table(list(map(screen.incident_row, incidents)), headers, framed=False))
    return 0 if status["ready"] else 1


def add_options(parser: argparse.ArgumentParser) -> None:
    add_json(parser)


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    with contextlib.suppress(ImexdError):  # only root may be able to read them
        environ = defaults.with_unit_defaults(environ)
    status = current.ask(settings.load(environ).state_dir)
    if isinstance(status, Problem):
        if options.json:
            screen.print_json(_not_running(status))
        else:
            print(f"{screen.paint('not-running', 'bad')}: {status}")
        return 1
    return show(status, as_json=options.json)
