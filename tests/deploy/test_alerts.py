"""The chart's rules under promtool, on recorded scrapes. Each is repeated for as long as needed."""

import json
import re
import subprocess

import pytest
import yaml

from tests.deploy.alert_recorder import RECORDING, scrape
from tests.support.chart import CHART, by_kind
from tests.support.cluster import free_port
from tests.support.nodes import start_ready
from tests.support.tools import ROOT, tool

SCENARIOS = json.loads(RECORDING.read_text())
RULES = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
FAULT_AT = 3  # minutes
# The fault, how many minutes it lasts, and every alert that fires at its end.
CASES = [
    ("crash", 2, "ImexdDaemonFailed"),
    ("crash", 17, ""),
    ("import errors", 2, "ImexdImportErrors"),
    ("low bandwidth", 20, "ImexdFabricUnhealthy"),
    ("unhealthy routes", 20, "ImexdNodeUnusable"),
    ("not ready", 4, ""),
    ("not ready", 20, "ImexdNotReady"),
    ("cut link", 20, "ImexdPeersDisconnected"),
    ("cut off", 20, "ImexdNodeUnusable"),
    ("API outage", 20, "ImexdApiErrors"),
    ("tray leaves", 4, ""),
    ("tray leaves", 20, "ImexdRackShrunk"),
    ("rack leaves", 20, "ImexdRackShrunk"),
    ("node dies", 20, "ImexdSupervisorDown"),
    ("all down", 1, ""),
    ("all down", 20, "ImexdMostSupervisorsDown"),
    ("all leave", 20, "ImexdMostSupervisorsDown"),
    ("never scraped", 20, "ImexdMostSupervisorsDown"),
    ("restart waits", 20, ""),
    ("restart waits", 62, "ImexdRestartWaiting"),
]


def during(scenario, minute=0):
    """The targets' series, so many minutes into the fault."""
    found = {}
    for node, before in scenario["before"].items():
        if (changed := scenario["during"].get(node, {})) is not None:
            found[node] = {k: v for k, v in (before | changed).items() if v is not None}
            for series, growth in scenario["per_minute"].get(node, {}).items():
                found[node][series] += growth * minute
    return found


def copy_of(targets, rack):
    """The same nodes as another rack."""
    text = re.sub(r'clique=\\"[^\\]+', rf'clique=\\"{rack}', json.dumps(targets))
    return json.loads(re.sub(r"(tray-\d|node-\d\d)", rf"{rack}-\1", text))


def scrapes_of(name, minutes):
    """For each minute, each target's series. Unless all fail, a healthy rack stands beside them."""
    scenario = SCENARIOS.get(name, SCENARIOS["crash"])
    neighbour = {} if name.startswith("all") else copy_of(scenario["before"], "other")
    neighbour.pop("no-fabric", None)
    faulty = [during(scenario, n) if name in SCENARIOS else {} for n in range(minutes + 1)]
    every = [neighbour | each for each in [scenario["before"]] * FAULT_AT + faulty]
    return [] if name == "never scraped" else every


def input_series(scrapes):
    used = set(re.findall(r"\w+", str(RULES)))
    keys = {(node, series) for each in scrapes for node in each for series in each[node]}
    for node, series in sorted(keys):
        name, _, labels = series.removesuffix("}").partition("{")
        target = f'job="imexd/imexd",container="imexd",instance="{node}:9410"'
        values = [str(each.get(node, {}).get(series, "stale")) for each in scrapes]
        if name in used:
            yield {"series": f"{name}{{{target},{labels}}}", "values": " ".join(values)}


def promtool(folder, test):
    cases = {"rule_files": [str(CHART / "alerts.yaml")], "tests": [{"interval": "1m", **test}]}
    (folder / "cases.yaml").write_text(json.dumps(cases))
    command = [tool("promtool"), "test", "rules", folder / "cases.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("name", "minutes", "alert"), CASES)
def test_one_cause_fires_one_alert(tmp_path, name, minutes, alert):
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{FAULT_AT + minutes}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    series = list(input_series(scrapes_of(name, minutes)))
    promtool(tmp_path, {"input_series": series, "promql_expr_test": [check]})


@pytest.mark.parametrize(
    ("name", "alert", "summary", "nodes"),
    [
        (
            "node dies",
            "ImexdSupervisorDown",
            "imexd does not answer on 1 of the nodes in rack {}.",
            "tray-1",
        ),
        (
            "not ready",
            "ImexdNotReady",
            "IMEX is not ready on 4 of the nodes in rack {}.",
            "tray-1 tray-2 tray-3 tray-4",
        ),
    ],
)
def test_an_alert_names_its_rack_and_nodes(tmp_path, name, alert, summary, nodes):
    clique = re.search(r'clique="([^"]+)', str(SCENARIOS[name]["before"]))[1]
    expected = {
        "exp_labels": {"job": "imexd/imexd", "clique": clique, "severity": "critical"},
        "exp_annotations": {
            "summary": summary.format(clique),
            "description": f"Nodes: {nodes}",
            "runbook_url": f"docs/monitoring.md#{alert}",
        },
    }
    check = {"eval_time": "20m", "alertname": alert, "exp_alerts": [expected]}
    series = list(input_series(scrapes_of(name, 20)))
    promtool(tmp_path, {"input_series": series, "alert_rule_test": [check]})


def test_each_alert_is_tested_and_links_to_its_row():
    assert {alert for _, _, alert in CASES} - {""} == set(ALERTS)
    rows = re.findall(r'(?m)^\| <a name="(\w+)">', (ROOT / "docs/monitoring.md").read_text())
    assert rows == list(ALERTS)

    url = "--set=prometheusRule.enabled=true,prometheusRule.runbookUrl=https://wiki.example/imexd"
    text = subprocess.check_output([tool("helm"), "template", CHART, url], text=True)
    rendered = by_kind(text)["PrometheusRule"]["spec"]["groups"][0]["rules"]
    links = [rule["annotations"]["runbook_url"] for rule in rendered if "alert" in rule]
    assert links == [f"https://wiki.example/imexd#{name}" for name in ALERTS]


def test_the_recording_has_the_metrics_that_a_supervisor_serves_today(node):
    def names(series):
        return {name.partition("{")[0] for name in series} - {"imexd_incidents_total"}

    start_ready(node, IMEXD_HTTP=f"127.0.0.1:{free_port()}")
    assert names(scrape(node)) == names(SCENARIOS["crash"]["before"]["tray-1"])
