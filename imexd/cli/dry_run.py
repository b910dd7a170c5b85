"""`imexd dry-run`: run real supervisors on a simulated rack, and show what they do."""

import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from imexd.cli import domain_view, screen
from imexd.cli.fabric import read_capture
from imexd.cli.options import add_json
from imexd.common import settings
from imexd.common.problem import ImexdError, SettingError
from imexd.common.records import Json, field
from imexd.common.text import counted, listed
from imexd.holder import probe
from imexd.sim.knobs import read
from imexd.sim.node import SimulatedNode
from imexd.sim.rack import MOST_NODES, Rack
from imexd.sim.scenarios import SCENARIOS, plain

_PASSED_ON = ("IMEXD_ADDRESSING", "IMEXD_READY_WHEN", "IMEXD_EXPECT_FABRIC")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--nodes", type=int, default=4, metavar="N", help="nodes in the rack (default: 4)")
    add("--smi-output", metavar="FILE", help="replay this nvidia-smi capture on every node")
    add("--scenario", choices=SCENARIOS, metavar="NAME", help="play one of the faults below")
    add_json(parser)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "scenarios:\n" + "\n".join(f"  {n:14}{t}" for n, (_, t) in SCENARIOS.items())


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    _check(options)
    variables = {name: environ[name] for name in _PASSED_ON if name in environ}
    settings.load(variables)  # one error here, rather than one from each node
    capture = read_capture(options.smi_output) if options.smi_output else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too
    with tempfile.TemporaryDirectory(prefix="imexd-dry-run-") as folder:
        rack = Rack(Path(folder), options.nodes, variables)
        try:
            for node in rack.nodes if capture is not None else ():
                node.machine.replay(capture or b"")
            result = _play(rack, options.scenario, quiet=options.json)
        finally:
            rack.close()
    if options.json:
        screen.print_json(result)
    else:
        _print_result(result)
    return 0 if result["ready"] else 1


def _check(options: argparse.Namespace) -> None:
    if sys.platform != "linux":
        raise ImexdError("not-linux", "imexd runs only on Linux", "use a container, a VM or WSL 2")
    fewest = 2 if options.scenario in ("partition", "two-racks") else 1
    if not fewest <= options.nodes <= MOST_NODES:
        raise SettingError(f"--nodes is {options.nodes}", f"give {fewest} to {MOST_NODES}")
    if options.scenario and options.smi_output:
        raise SettingError("a scenario makes its own nvidia-smi output", "leave --smi-output out")


def _play(rack: Rack, scenario: str | None, *, quiet: bool) -> Json:
    live = _LiveTable(rack)
    if not quiet:
        nodes = counted(len(rack.nodes), "node")
        print(f"Dry-run: {nodes}, real supervisors, simulated NVIDIA binaries.\n", flush=True)
        rack.on_tick = live.draw if screen.is_terminal() else rack.on_tick
    stuck = None
    try:
        (SCENARIOS[scenario][0] if scenario else plain)(rack)
    except ImexdError as error:
        stuck = error.problem
    live.erase()
    nodes_json = list(map(_node_json, rack.nodes))
    return {
        "ready": not stuck and all(node["ready"] for node in nodes_json),
        "scenario": scenario,
        "problem": stuck.as_json() if stuck else None,
        "nodes": nodes_json,
        "timeline": [{**moment._asdict(), "at": round(moment.at, 2)} for moment in rack.timeline],
    }


def _node_json(node: SimulatedNode) -> Json:
    status = node.status
    probes = {kind: node.command("probe", kind) for kind in probe.KINDS}
    last_line = read(str(node.log_file)).strip().rpartition("\n")[2]
    return {
        "node": node.name,
        "address": node.address,
        "ready": probes["readiness"].returncode == 0,
        "verdict": field(status, "fabric.verdict", "error"),
        "clique": status.get("clique"),
        "reason": field(status, "fabric.reason", last_line),
        "slot": status.get("slot"),
        "nodes_file": [{"line": line, "address": address} for line, address in node.lines],
        "daemon_starts": node.starts,
        "probes": {
            kind: {"passed": done.returncode == 0, "answer": done.stdout.strip()}
            for kind, done in probes.items()
        },
        "status": status or None,
    }


def _tables(statuses: Mapping[str, Json]) -> str:
    cliques: dict[str | None, list[Json]] = {}
    for name, status in statuses.items():
        cliques.setdefault(status.get("clique"), []).append(
            {
                "node": name,
                "address": status.get("address"),
                "slot": status.get("slot"),
                "phase": status.get("phase", "not-running"),
                "ready": status.get("ready", False),
                "version": field(status, "daemon.version", "") or None,
                "restarts": sum(field(status, "daemon.restarts", {}).values()),
                "links": {str(peer["slot"]): peer["link"] for peer in status.get("peers", [])},
            }
        )
    return "\n".join(
        domain_view.clique_table({"domain": "dry-run", "clique": clique, "nodes": nodes})
        for clique, nodes in cliques.items()
    )


class _LiveTable:
    def __init__(self, rack: Rack) -> None:
        self._rack = rack
        self._shown: list[str] = []

    def draw(self) -> None:
        latest = [f"{at:5.1f} s  {node:8} {what}" for at, node, what in self._rack.timeline[-5:]]
        tables = _tables({node.name: node.status for node in self._rack.nodes})
        lines = [*tables.split("\n"), *latest][: shutil.get_terminal_size().lines - 1]
        if lines != self._shown:
            # Line wrap is off meanwhile, so that each line takes one row, which makes it erasable.
            print(self._cursor_up() + "\x1b[?7l" + "\n".join(lines) + "\x1b[?7h", flush=True)
            self._shown = lines

    def erase(self) -> None:
        print(self._cursor_up(), end="")

    def _cursor_up(self) -> str:
        return f"\x1b[{len(self._shown)}F\x1b[J" if self._shown else ""


def _grouped(nodes: list[Json], said: list[str]) -> list[tuple[str, str]]:
    """Each different text once, with the nodes that share it."""
    names: dict[str, list[str]] = {}
    for node, text in zip(nodes, said, strict=True):
        names.setdefault(text, []).append(node["node"])
    return [(listed(who), text) for text, who in names.items() if text]


def _print_result(result: Json) -> None:
    nodes = result["nodes"]

    def section(title: str, body: str) -> None:
        print(f"{screen.paint(title, 'bold')}\n{body}\n")

    verdicts = [[node["node"], node["verdict"], node["reason"]] for node in nodes]
    section("Verdicts", screen.table(verdicts))
    contents = [
        screen.table([list(line.values()) for line in node["nodes_file"]]) for node in nodes
    ]
    for names, content in _grouped(nodes, contents):
        section(f"Nodes file of {names}, with the address behind each line", content)
    if any(node["clique"] for node in nodes):
        tables = _tables({node["node"]: node["status"] or {} for node in nodes})
        print(f"{tables}\n{domain_view.legend()}\n")
    answers = [
        [
            node["node"],
            *(
                screen.good_or_bad(f"{kind} {'ok' if said['passed'] else 'fails'}", said["passed"])
                for kind, said in node["probes"].items()
            ),
        ]
        for node in nodes
    ]
    shown = next((node for node in nodes if not node["ready"]), nodes[0])
    example = f"`imexd probe` on {shown['node']}: {shown['probes']['readiness']['answer']}"
    section("Probes", f"{screen.table(answers)}\n{example}")
    moments = [
        [
            f"{each['at']:.1f} s",
            each["node"] or ">>",
            each["what"] if each["node"] else screen.paint(each["what"], "warn"),
        ]
        for each in result["timeline"]
    ]
    section("Timeline", screen.table(moments))
    if result["problem"]:
        print(screen.problem_lines(result["problem"]))
    ready = f"{sum(node['ready'] for node in nodes)} of {counted(len(nodes), 'node')} ended ready."
    print(screen.good_or_bad(ready, result["ready"]), "The temporary folder has been removed.")
