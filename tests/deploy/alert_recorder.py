"""Records alert_series.json: what real supervisors serve on /metrics before and during faults.

Run `pytest tests/deploy/alert_recorder.py` after a change to the metrics.
"""

import json
import signal
import time
from pathlib import Path

import pytest
import urllib3

from tests.support.cluster import free_port
from tests.support.nodes import is_linked
from tests.support.waiting import until

RECORDING = Path(__file__).with_name("alert_series.json")
pytestmark = pytest.mark.timeout(1200)


def scrape(node):
    """Each series with its value. A failed scrape has only `up`, as in Prometheus."""
    try:
        answer = urllib3.request("GET", f"http://{node.variables['IMEXD_HTTP']}/metrics", retries=0)
    except urllib3.exceptions.HTTPError:
        return {"up": 0}
    lines = [line.rpartition(" ") for line in answer.data.decode().splitlines() if line[0] != "#"]
    return (
        {"up": 1} | {name: float(value) for name, _, value in lines}
        if answer.status == 200
        else {"up": 0}
    )


def changes(before, after):
    """None stands for a series, or a whole target, that has gone."""
    return {
        name: after.get(name)
        and {
            k: after[name].get(k) for k in {*old, *after[name]} if old.get(k) != after[name].get(k)
        }
        for name, old in before.items()
        if old != after.get(name)
    }


class Recorder:
    def __init__(self, nodes, **variables):
        self.nodes = nodes
        for node in nodes:
            node.start(
                IMEXD_HTTP=f"127.0.0.1:{free_port()}", IMEXD_FABRIC_INTERVAL="3", **variables
            )

    def scrape(self):
        return {node.name: scrape(node) for node in self.nodes}

    def count(self, series, value):
        return sum(each.get(series) == value for each in self.scrape().values())

    def is_healthy(self):
        members = [node for node in self.nodes if node.status.get("phase") != "no-fabric"]
        sound = self.count("imexd_fabric_healthy", 1) == len(self.nodes)
        return is_linked(members) and sound and self.count("imexd_usable", 1) == len(members)

    def record(self, name, fault, has_shown, lasting=0):
        """`lasting` is how long to watch counters that go on growing."""
        until(self.is_healthy, 180)
        before = self.scrape()
        fault()
        until(has_shown, 180)
        during = self.scrape()
        time.sleep(lasting)  # a measurement, and no wait
        later = self.scrape() if lasting else during
        per_minute = {
            node: {k: round((v - during[node][k]) * 60 / lasting) for k, v in grown.items()}
            for node, changed in changes(during, later).items()
            if (grown := {k: v for k, v in changed.items() if during[node].get(k)})
        }
        recorded = json.loads(RECORDING.read_text()) if RECORDING.exists() else {}
        recorded[name] = {
            "before": before,
            "during": changes(before, during),
            "per_minute": per_minute,
        }
        rows = (
            f"{json.dumps(key)}: {json.dumps(recorded[key], sort_keys=True)}"
            for key in sorted(recorded)
        )
        RECORDING.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def test_a_rack_on_kubernetes(rack, proxy):
    one, two, *rest = members = [rack.add(f"tray-{number}") for number in range(1, 5)]
    plain = rack.add("no-fabric", smi="no-fabric")
    recorder = Recorder([*members, plain])
    count = recorder.count

    def knobs(name, nodes, has_shown, **changed):
        recorder.record(name, lambda: [node.machine.set(**changed) for node in nodes], has_shown)
        for node in nodes:
            node.machine.set(**dict.fromkeys(changed, ""))

    def crash():
        one.signal_daemon(signal.SIGKILL)
        two.machine.set(faults="import-errors")
        until(lambda: one.starts == 2)

    def has_import_errors(node):
        return scrape(node).get("imexd_import_errors_total")

    def leave():
        rack.remove(two)
        recorder.nodes.remove(two)

    def after(lost):
        return lambda: count("imexd_peers_connected", lost) and count("imexd_usable", 1) == lost + 1

    recorder.record("crash", crash, lambda: has_import_errors(two) and recorder.is_healthy())
    two.machine.set(faults="")
    knobs("import errors", [one], lambda: has_import_errors(one), faults="import-errors")
    knobs("unhealthy routes", members, lambda: count("imexd_usable", 1) == 0, smi="degraded")
    knobs("not ready", members, lambda: count("imexd_ready", 0) == 4, state="UNAVAILABLE")
    knobs("cut link", [one], lambda: count("imexd_peers_connected", 2) == 2, blocked=two.address)
    others = " ".join(node.address for node in (two, *rest))
    knobs(
        "cut off",
        [one],
        lambda: count("imexd_usable", 1) == 3 == count("imexd_peers_connected", 2),
        blocked=others,
    )
    recorder.record(
        "API outage",
        lambda: proxy.fail(503),
        lambda: all(scrape(node).get('imexd_api_errors_total{code="503"}') for node in members),
        lasting=30,
    )
    proxy.fail(None)
    recorder.record(
        "tray leaves", leave, lambda: count("imexd_peers_absent", 1) == 3 and recorder.is_healthy()
    )
    recorder.record("node dies", lambda: one.stop(signal.SIGKILL), after(1))
    one.start()
    recorder.record(
        "all down", lambda: [node.stop() for node in recorder.nodes], lambda: not count("up", 1)
    )


def test_a_rack_with_a_nodes_file(fleet):
    nodes = fleet.with_given_file(2, job="visible")
    recorder = Recorder(nodes, IMEXD_RESTART="when-idle")

    def add_a_line():
        newcomer = fleet.new_address()
        for node in nodes:
            node.nodes_file.write_text(f"{node.nodes_file.read_text()}{newcomer}\n")

    def both_wait():
        return all(scrape(node).get("imexd_restart_waiting_seconds") for node in nodes)

    def all_show_it():
        return recorder.count("imexd_fabric_healthy", 0) == len(nodes)

    def set_smi(mode):
        for node in nodes:
            node.machine.set(smi=mode)

    recorder.record("low bandwidth", lambda: set_smi("low-bandwidth"), all_show_it)
    set_smi("")
    recorder.record("restart waits", add_a_line, both_wait, lasting=5)
