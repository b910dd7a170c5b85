"""Wait on conditions."""

import inspect
import json
from pathlib import Path

from imexd.holder import probe
from imexd.holder.wire import BEAT
from imexd.sim.knobs import read
from imexd.sim.node import wait_for

# Generous, since several tests share two cores. Speed is the benchmarks' business.
PATIENCE = 60
_THREAD_COUNT = 17  # among stat_fields


def until(condition, within=PATIENCE):
    value = wait_for(condition, within)
    assert value, f"waited {within} s in vain for: {inspect.getsource(condition).strip()}"
    return value


def beats(node, count):
    """Wait until the supervisor has been round its loop, to see that it then did nothing."""

    def heard_at():
        return float(probe.peek(str(node.state_dir)).get("heard_at", 0))

    first = until(heard_at)
    until(lambda: heard_at() >= first + BEAT * (count - 0.5))


def reason(node):
    return node.status.get("reason", {"code": "", "cause": "", "fix": ""})


def says(node, code):
    """Wait until this is the node's reason or one of its warnings, and return it as a sentence."""

    def found():
        status = node.status
        problems = [status["reason"], *status["warnings"]] if status else []
        return next((each for each in problems if each["code"] == code), None)

    problem = wait_for(found, PATIENCE)
    assert problem, f"{node.name} never said {code}; its status is {node.status}"
    return f"{problem['cause']}. Fix: {problem['fix']}"


def log_of(node):
    return [json.loads(line) for line in read(str(node.log_file)).splitlines() if line[:1] == "{"]


def stat_fields(pid):
    """The fields of /proc/PID/stat from the state letter on, or none if the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return []


def is_alive(pid):
    """A main thread is a zombie before the last one has ended, and closed the process's files."""
    fields = stat_fields(pid)
    return bool(fields) and (fields[0] != "Z" or int(fields[_THREAD_COUNT]) > 1)
