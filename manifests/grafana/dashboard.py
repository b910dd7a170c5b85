"""Prints the Grafana dashboard. Save its output as imexd.json.

The queries use the series that manifests/chart/alerts.yaml records, so they agree with the alerts.
"""

import itertools

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
RACK, NODE = 'clique="$clique"', 'node="$node"'


def of(series: str, selector: str) -> str:
    """imexd's own series have no node or clique. This adds both, and selects by them."""
    return f"({series}) * on (job, instance) group_left (node, clique) imexd:node{{{selector}}}"


def query(expression: str, number: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id("ABCDEF"[number])


def number(title: str, expression: str, *, bad_from: int | None = None) -> stat.Panel:
    steps = [model.Threshold(color="green")]
    steps += [] if bad_from is None else [model.Threshold(bad_from, "red")]
    colours = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    panel = stat.Panel().title(title).datasource(SOURCE).span(6).height(4).thresholds(colours)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(query(expression).instant())


def graph(title: str, lines: dict[str, str], unit: str = "none") -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    panel = timeseries.Panel().title(title).datasource(SOURCE).span(12).height(8).unit(unit).min(0)
    for index, (legend, expression) in enumerate(lines.items()):
        panel.with_target(query(expression, index).range().legend_format(legend))
    return panel


def listing(title: str, columns: dict[str, str], sort_by: str = "") -> table.Panel:
    """A row for each label set, which the queries must share, and a column for each query."""
    panel = table.Panel().title(title).datasource(SOURCE).span(12).height(8)
    for index, expression in enumerate(columns.values()):
        panel.with_target(query(expression, index).instant().format(PromQueryFormat.TABLE))
    values = [f"Value #{letter}" for letter in "ABCDEF"] if len(columns) > 1 else ["Value"]
    steps = {
        "merge": {},
        "organize": {
            "excludeByName": {"Time": True},
            "renameByName": dict(zip(values, columns, strict=False)),
        },
        **({"sortBy": {"sort": [{"field": sort_by, "desc": True}]}} if sort_by else {}),
    }
    for name, options in steps.items():
        panel.with_transformation(model.DataTransformerConfig(id_val=name, options=options))
    return panel


def choice(name: str, label: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).label(label).datasource(SOURCE)
    variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return variable.query(f"label_values({series}, {name})").sort(
        model.VariableSort.ALPHABETICAL_ASC
    )


def count(series: str) -> str:
    return f"count({series}) or vector(0)"


def in_rack(series: str) -> str:
    return f"sum by (node) ({of(series, RACK)})"


def on_node(series: str, label: str = "") -> str:
    return f"sum by ({label}) ({of(series, NODE)})"


FIRING = 'ALERTS{alertname=~"Imexd.*", alertstate="firing"}'
LACKING = "max_over_time(imexd:rack_usable[1d]) - imexd:rack_usable"
FLEET = [
    number("Usable nodes", "sum(imexd:rack_usable) or vector(0)"),
    number("Nodes with a fault", count('imexd:node_state{state!~"usable|no-fabric"}'), bad_from=1),
    number("Supervisors down", count('imexd:node_state{state="down"}'), bad_from=1),
    number("Racks below their day's best", count(f"{LACKING} > 0"), bad_from=1),
    listing(
        "Racks, worst first",
        {
            "Usable": "sum by (clique) (imexd:rack_usable)",
            "Not usable": "sum by (clique) (imexd:rack_nodes - imexd:rack_usable)",
            "Below the day's best": f"sum by (clique) ({LACKING})",
        },
        sort_by="Below the day's best",
    ),
    graph("Nodes by state", {"{{state}}": "count by (state) (imexd:node_state)"}),
    listing("Firing alerts", {"Alerts": f"count by (alertname, clique) ({FIRING})"}),
    graph(
        "Versions",
        {
            "imexd {{version}}": "count by (version) (imexd_supervisor_info)",
            "IMEX {{imex_version}}": 'count by (imex_version) (imexd_info{imex_version!=""})',
        },
    ),
]
ONE_RACK = [
    listing("Nodes", {"Pods": f"count by (node, state) (imexd:node_state{{{RACK}}})"}),
    graph(
        "Usable nodes",
        {
            "usable": f"sum(imexd:rack_usable{{{RACK}}})",
            "scraped": f"sum(imexd:rack_nodes{{{RACK}}})",
            "absent, with a slot kept": f"max({of('imexd_peers_absent', RACK)})",
        },
    ),
    listing("What blocks jobs", {"Faults": f"sum by (node, code) ({of('imexd_blocker', RACK)})"}),
    graph("Missing links", {"{{node}}": in_rack("imexd_peers_expected - imexd_peers_connected")}),
    graph(
        "IMEX restarts in 15 minutes", {"{{node}}": in_rack("increase(imexd_restarts_total[15m])")}
    ),
    graph("A restart has waited for", {"{{node}}": in_rack("imexd_restart_waiting_seconds")}, "s"),
]
ONE_NODE = [
    graph(
        "Health", {name: on_node(f"imexd_{name}") for name in ("usable", "ready", "fabric_healthy")}
    ),
    graph("Phase", {"{{phase}}": on_node("imexd_phase == 1", "phase")}),
    graph("Peers", {name: on_node(f"imexd_peers_{name}") for name in ("expected", "connected")}),
    graph(
        "Events in 15 minutes",
        {
            "restart: {{cause}}": on_node("increase(imexd_restarts_total[15m])", "cause"),
            "failed imports": on_node("increase(imexd_import_errors_total[15m])"),
            "API errors": on_node("increase(imexd_api_errors_total[15m])"),
            "new supervisors": on_node("increase(imexd_supervisor_restarts_total[15m])"),
        },
    ),
]


def build() -> str:
    board = dashboard.Dashboard("imexd").uid("imexd").refresh("1m").time("now-6h", "now")
    board.with_variable(
        dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus")
    )
    board.with_variable(choice("clique", "Rack", "imexd:rack_usable"))
    board.with_variable(choice("node", "Node", f"imexd:node{{{RACK}}}"))
    ids = itertools.count(1)
    for title, panels in {"Fleet": FLEET, "Rack $clique": ONE_RACK, "Node $node": ONE_NODE}.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build())


if __name__ == "__main__":
    print(build())
