"""`imexd domain`: gather what is known of the nodes."""

import argparse
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, cast

import anyio

from imexd.cli import domain_view, screen
from imexd.cli.options import add_json, duration
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, field, versioned
from imexd.common.settings import Settings
from imexd.holder import probe
from imexd.host import defaults
from imexd.kube.api import Api, ApiError, path_of
from imexd.nvidia import tools
from imexd.nvidia.imex import links
from imexd.peers.model import GIVEN
from imexd.process.children import open_children
from imexd.report import domain
from imexd.report.domain import absences, matrix, timeline
from imexd.report.domain.nodes import NodeState, Place
from imexd.status import digest
from imexd.status.model import FORMAT, Incident, Status

_PAGE = 1000
_UID_LENGTH = 36


class Gathered(NamedTuple):
    survey: Json
    incidents: list[tuple[NodeState, Incident]]
    whole_since: dict[str, int]  # the nodes that have published only their later incidents
    note: str = ""


def _items(api: Api, resource: str, namespace: str, **query: str) -> Iterator[Json]:
    query["limit"] = str(_PAGE)
    while True:
        page = api.request("GET", path_of(resource, namespace), query=query)
        yield from field(page, "items", [])
        if not (more := field(page, "metadata.continue", "")):
            return
        query["continue"] = more


def _read_pods(api: Api, namespace: str, label: str) -> list[NodeState]:
    try:
        return [
            domain.read_pod(pod, label)
            for pod in _items(api, "pods", namespace, labelSelector=label)
        ]
    except ApiError as error:
        if namespace or error.status != 403:
            raise
    return _read_pods(api, api.default_namespace(), label)


def _from_cluster(api: Api, namespace: str, label: str) -> Gathered:
    nodes = _read_pods(api, namespace, label)
    leases, names = None, {}
    # Both only sharpen the verdict, so who may list nothing but pods goes without.
    with contextlib.suppress(ApiError):
        leases = [
            absences.read_lease(lease, label)
            for each in {node.place.namespace for node in nodes}
            for lease in _items(api, "leases", each, labelSelector=label)
        ]
    with contextlib.suppress(ApiError):
        if any(len(node.place.domain) == _UID_LENGTH for node in nodes):
            found = _items(api, "computedomains", "")
            names = {field(d, "metadata.uid", ""): field(d, "metadata.name", "") for d in found}
    return Gathered(
        domain.survey(nodes, leases, names),
        [(node, each) for node in nodes for each in digest.unpack(node.history)],
        {node.name: field(node.history, "whole_since", 0) for node in nodes},
    )


async def _ask_ctl(settings: Settings) -> Json:
    config = str(settings.state_dir / "imex.cfg")
    command = tools.command(settings.driver_root, tools.CTL, "-c", config, "-N", "-j")
    async with open_children() as children:
        ended, output = await children.run(command, within=links.TIMEOUT, limit=links.OUTPUT_LIMIT)
    if ended is None:
        raise links.unreadable(f"did not finish in {links.TIMEOUT} s")
    return matrix.parse(output)


def _from_this_node(settings: Settings, status: Status, absence: str) -> Gathered:
    rows, troubles = {}, []
    try:
        rows = anyio.run(_ask_ctl, settings) if status["peers"] else {}
    except ImexdError as error:
        troubles = [error.problem]
    own, *_ = nodes = matrix.read_rack(status, rows)
    if absence:
        cause, _, fix = absence.partition(". Fix: ")
        own.phase, own.ready, own.usable = "unsupervised", False, False
        own.problems = [Problem("supervisor-down", cause, fix)]
    own.problems += [each for each in troubles if each.code not in {p.code for p in own.problems}]
    note = f"As {own.name} sees it. The other nodes' GPUs and incidents show only on those nodes."
    return Gathered(domain.survey(nodes), [(own, each) for each in status["incidents"]], {}, note)


def _gather(options: argparse.Namespace, settings: Settings) -> Gathered:
    """From the cluster, unless it has nothing to show and this node has a given nodes file."""
    seen = {} if options.context or options.namespace else probe.peek(str(settings.state_dir))
    status = versioned(seen.get("public.status", ""), FORMAT)
    on_its_own = status and (
        status["addressing"] == GIVEN or (not status["addressing"] and settings.peers == "file")
    )
    try:
        gathered = _from_cluster(
            Api(options.context), options.namespace or "", settings.domain_label
        )
        if gathered.survey["cliques"] or not on_its_own:
            return gathered
    except ApiError as error:
        problem, absence = error.problem, seen and probe.why_absent(seen)
        if not on_its_own and absence and problem.code == "api-credentials" and not error.status:
            fix = f"{problem.fix}. On bare metal, run this on a node; here, {absence}"
            raise ImexdError(problem.code, problem.cause, fix) from None
        if not on_its_own:
            raise
    return _from_this_node(settings, cast(Status, status), probe.why_absent(seen))


def _timeline(gathered: Gathered, since: float) -> Json:
    by_clique: dict[Place, list[tuple[str, Incident]]] = defaultdict(list)
    for node, incident in gathered.incidents:
        by_clique[node.place].append((node.name, incident))
    lines = [
        {**place._asdict(), "clique": place.clique or None, **line}
        for place, incidents in by_clique.items()
        for line in timeline.merge(incidents, since)
    ]
    return {
        "incidents": sorted(lines, key=lambda line: line["at"]),
        "incidents_cut_short": sorted(
            n for n, at in gathered.whole_since.items() if at > max(since, 0)
        ),
    }


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--namespace", help="look only here (default: all that you may see)")
    add("--context", help="the kubeconfig context to use")
    add("--strict", action="store_true", help="exit 1 on any problem")
    add("--since", type=duration, metavar="DURATION", help="list the incidents of that time")
    add_json(parser)


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    with contextlib.suppress(ImexdError):  # only root may be able to read them
        environ = defaults.with_unit_defaults(environ)
    settings = imexd_settings.load(environ)
    gathered = _gather(options, settings)
    survey = gathered.survey
    if options.since is not None:
        survey |= _timeline(gathered, time.time() - options.since)
    if options.json:
        screen.print_json(survey)
    elif survey["cliques"]:
        print(*filter(None, [*domain_view.sections(survey), gathered.note]), sep="\n\n")
    else:
        fix = "check --namespace, --context and --domain-label"
        print(f"No pod has the label {settings.domain_label}. Fix: {fix}.")
    return 0 if survey["ready"] and not (options.strict and survey["problems"]) else 1
