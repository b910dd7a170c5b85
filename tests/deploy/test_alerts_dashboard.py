"""Each query of the dashboard, on a real Prometheus that scrapes a recorded fault."""

import contextlib
import http.server
import json
import re
import subprocess
import sys
import threading

import pytest
import urllib3

from tests.deploy.test_alerts import SCENARIOS, during
from tests.support.chart import CHART
from tests.support.cluster import free_port
from tests.support.tools import MANIFESTS, tool
from tests.support.waiting import until

SHIPPED = (MANIFESTS / "grafana/imexd.json").read_text()
TARGETS = during(SCENARIOS["not ready"])


class Replay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        series = TARGETS[self.path.strip("/")]
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write("".join(f"{k} {v}\n" for k, v in series.items() if k != "up").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def prometheus(tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Replay))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        address = [f"127.0.0.1:{server.server_port}"]
        targets = [
            {"targets": address, "labels": {"instance": name, "__metrics_path__": f"/{name}"}}
            for name in TARGETS
        ]
        # The alerts fire at once, so that the panel that lists them has something to show.
        rules = re.sub(r"for: \d+m", "for: 0m", (CHART / "alerts.yaml").read_text())
        (tmp_path / "rules.yaml").write_text(rules)
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "imexd", "static_configs": targets}],
        }
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        listen = f"127.0.0.1:{free_port()}"
        flags = (
            "--config.file=config.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={listen}",
        )
        process = subprocess.Popen([tool("prometheus"), *flags], cwd=tmp_path)
        stack.callback(lambda: (process.kill(), process.wait()))

        def ask(route, **fields):
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                answer = urllib3.request("GET", f"http://{listen}/api/v1/{route}", fields=fields)
                assert answer.status in (200, 503), f"{fields}: {answer.data}"
                return answer.json()["data"] if answer.status == 200 else None

        yield ask


def test_the_shipped_file_is_what_the_script_builds():
    script = MANIFESTS / "grafana/dashboard.py"
    assert subprocess.check_output([sys.executable, script], text=True) == SHIPPED


def test_every_variable_and_query_gives_data(prometheus):
    board, chosen, results = json.loads(SHIPPED), {}, {}

    def filled(text):
        return re.sub(r"\$(\w+)", lambda name: chosen[name[1]], text)

    def first_choice(series, label):
        return until(lambda: prometheus(f"label/{label}/values", **{"match[]": filled(series)}))[0]

    def values(expression):
        found = until(lambda: prometheus("query", query=filled(expression))["result"])
        return sorted(float(each["value"][1]) for each in found)

    def racks():
        found = prometheus("query", query='imexd:node_state{state="not-ready"}')
        return found and len(found["result"]) == 4

    until(racks)
    for variable in board["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        chosen[variable["name"]] = first_choice(series, label)
    for panel in board["panels"]:
        results[panel.get("title")] = [values(each["expr"]) for each in panel.get("targets", [])]

    assert chosen["node"] == "tray-1"
    assert (results["Nodes with a fault"], results["Supervisors down"]) == ([[4]], [[0]])
    assert results["Racks, worst first"] == [[0], [4], [0]]
    assert results["What blocks jobs"] == [[1, 1, 1, 1]]
    assert results["Health"] == [[0], [0], [1]]
