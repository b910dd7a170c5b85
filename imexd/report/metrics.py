"""The status as Prometheus metrics."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex.links import Link
from imexd.status.model import Phase, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def _metric(name: str, about: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    """With a `label`, `value` has a number for each of that label's values."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(value, Mapping):
        return kind(f"imexd_{name}", about, value)
    family = kind(f"imexd_{name}", about, labels=[label])
    for key, number in value.items():
        family.add_metric([key], number)
    return family


class _Snapshot(Collector):
    def __init__(self, status: Status, api_errors: Mapping[str, int]) -> None:
        self._status, self._api_errors = status, {"0": 0, **api_errors}

    def collect(self) -> Iterator[Metric]:
        status = self._status
        daemon, fabric, supervisor = status["daemon"], status["fabric"], status["supervisor"]
        links = [peer["link"] for peer in status["peers"]]
        phases = {phase.value: phase == status["phase"] for phase in Phase}
        verdicts = {verdict.value: verdict == fabric["verdict"] for verdict in Verdict}
        blockers = [*([] if status["ready"] else [status["reason"]]), *status["blockers"]]
        codes, since = {each["code"]: 1 for each in blockers}, status["restart_waiting_since"]
        waited = max(0, time.time() - since) if since else 0

        info = GaugeMetricFamily(
            "imexd_info", "This node", labels=["node", "clique", "imex_version"]
        )
        info.add_metric([status["node"], status["clique"] or "", daemon["version"] or ""], 1)
        yield info
        yield _metric("phase", "1 for the current phase", phases, "phase")
        yield _metric("ready", "1 while the readiness probe passes", status["ready"])
        yield _metric("usable", "1 while a job can run here", status["usable"])
        yield _metric("blocker", "1 for each fault of this node that blocks jobs", codes, "code")
        yield _metric("fabric_verdict", "1 for the latest verdict", verdicts, "verdict")
        yield _metric("fabric_healthy", "0 if pending, failed or degraded", fabric["healthy"])
        yield _metric("peers_expected", "Other members of the clique", len(links))
        yield _metric("peers_connected", "Those that are linked", links.count(Link.CONNECTED))
        yield _metric("peers_absent", "Nodes with a slot but no pod", len(status["absent"]))
        yield _metric("restarts_total", "Restarts of IMEX", daemon["restarts"], "cause")
        yield _metric("restart_waiting_seconds", "How long a restart has waited for jobs", waited)
        if (seconds := status["time_to_ready"]) is not None:
            yield _metric("time_to_ready_seconds", "From start to first readiness", seconds)
        yield _metric(
            "api_errors_total", "Failed requests; 0 is no answer", self._api_errors, "code"
        )
        yield _metric("supervisor_info", "imexd's version", {supervisor["version"]: 1}, "version")
        yield _metric("supervisor_restarts_total", "Supervisors replaced", supervisor["restarts"])
        yield _metric("incidents_total", "Faults that began", status["incident_counts"], "code")
        yield _metric(
            "import_errors_total", "Failed imports in IMEX's log", daemon["import_errors"]
        )


def render(status: Status, api_errors: Mapping[str, int]) -> bytes:
    return generate_latest(_Snapshot(status, api_errors))
