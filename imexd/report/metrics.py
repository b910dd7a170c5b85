"""The status as Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from imexd.nvidia.fabric.verdict import Verdict
from imexd.nvidia.imex.links import Link
from imexd.status.model import Phase, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def _by(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


class _Snapshot(Collector):
    def __init__(self, status: Status, api_errors: Mapping[str, int]) -> None:
        self._status, self._api_errors = status, api_errors

    def collect(self) -> Iterator[Metric]:
        status, gauge, counter = self._status, GaugeMetricFamily, CounterMetricFamily
        links = [peer["link"] for peer in status["peers"]]
        info = gauge("imexd_info", "This node's place", labels=["node", "clique", "imex_version"])
        info.add_metric(
            [status["node"], status["clique"] or "", status["daemon"]["version"] or ""], 1
        )
        yield info
        yield _by(
            gauge("imexd_phase", "1 for the current phase", labels=["phase"]),
            {phase: phase == status["phase"] for phase in Phase},
        )
        yield gauge("imexd_ready", "1 while the readiness probe passes", status["ready"])
        yield _by(
            gauge("imexd_fabric_verdict", "1 for the latest verdict", labels=["verdict"]),
            {verdict: verdict == status["fabric"]["verdict"] for verdict in Verdict},
        )
        healthy = status["fabric"]["healthy"]
        yield gauge(
            "imexd_fabric_healthy", "0 if the fabric is pending, failed or degraded", healthy
        )
        yield gauge("imexd_peers_expected", "Other members of the clique", len(links))
        yield gauge("imexd_peers_connected", "Those that are linked", links.count(Link.CONNECTED))
        yield _by(
            counter("imexd_restarts", "Restarts of IMEX", labels=["cause"]),
            status["daemon"]["restarts"],
        )
        if (seconds := status["time_to_ready"]) is not None:
            yield gauge("imexd_time_to_ready_seconds", "From start to first readiness", seconds)
        yield _by(
            counter("imexd_api_errors", "Failed API requests; 0 is no answer", labels=["code"]),
            {"0": 0, **self._api_errors},
        )
        yield _by(
            gauge("imexd_supervisor_info", "imexd's own version", labels=["version"]),
            {status["supervisor"]["version"]: 1},
        )
        replaced = status["supervisor"]["restarts"]
        yield counter(
            "imexd_supervisor_restarts", "Supervisors replaced under one holder", replaced
        )
        yield _by(
            counter("imexd_incidents", "Faults that began", labels=["code"]),
            status["incident_counts"],
        )
        failed = status["daemon"]["import_errors"]
        yield counter("imexd_import_errors", "Failed imports that IMEX logged", failed)


def render(status: Status, api_errors: Mapping[str, int]) -> bytes:
    return generate_latest(_Snapshot(status, api_errors))
