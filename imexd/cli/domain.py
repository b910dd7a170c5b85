"""`imexd domain`: gather what is known of the nodes."""

import argparse
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from imexd.cli import domain_view, screen
from imexd.cli.options import add_json, duration
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, field, versioned
from imexd.common.settings import Settings
from imexd.holder import probe
from imexd.host import defaults
from imexd.kube.api import Api, ApiError, path_of
from imexd.peers.model import GIVEN
from imexd.report import domain
from imexd.report.domain import absences, timeline
from imexd.report.domain.pods import UNSUPERVISED, Place, PlacedNode
from imexd.status import waiting
from imexd.status.model import FORMAT, Incident
from imexd.status.nodes import members_of

_PAGE = 1000
_UID_LENGTH = 36

Gathered = tuple[Json, list[PlacedNode]]


def _items(api: Api, resource: str, namespace: str, **query: str) -> Iterator[Json]:
    query["limit"] = str(_PAGE)
    while True:
        page = api.request("GET", path_of(resource, namespace), query=query)
        yield from field(page, "items", [])
        if not (more := field(page, "metadata.continue", "")):
            return
        query["continue"] = more


def _read_pods(api: Api, namespace: str, label: str) -> list[PlacedNode]:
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
    return domain.survey(nodes, leases, names), nodes


def _from_this_node(settings: Settings, status: Json, absence: tuple[str, str] | None) -> Gathered:
    fresh = False
    with contextlib.suppress(ImexdError):
        ask = partial(waiting.ask_socket, settings.state_dir)
        status, fresh = (status, False) if absence else waiting.fetch(ask, time.monotonic())
    if not fresh:
        status["peers"] = [peer | {"link": "unknown"} for peer in status["peers"]]
    members = waiting.ask_peers(status, members_of(status, {})[1:])
    place = Place(clique=status["clique"] or "")
    own, *_ = nodes = [PlacedNode(**vars(member), place=place) for member in members]
    if absence:
        own.phase, own.ready, own.imex_up = UNSUPERVISED, False, False
        own.problems = [Problem("supervisor-down", *absence, blocks=True)]
    return domain.survey(nodes), nodes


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
        if gathered[1] or not on_its_own:
            return gathered
    except ApiError as error:
        problem, absence = error.problem, seen and probe.absence(seen)
        if not on_its_own and absence and problem.code == "api-credentials" and not error.status:
            fix = f"{problem.fix}. On bare metal, run this on a node; here, {absence[0]}"
            raise ImexdError(problem.code, problem.cause, fix) from None
        if not on_its_own:
            raise
    return _from_this_node(settings, status or {}, probe.absence(seen))


def _timeline(nodes: list[PlacedNode], since: float) -> Json:
    by_clique: dict[Place, list[tuple[str, Incident]]] = defaultdict(list)
    for node in nodes:
        by_clique[node.place] += [(node.name, incident) for incident in node.incidents]
    lines = [
        {**place._asdict(), "clique": place.clique or None, **line}
        for place, incidents in by_clique.items()
        for line in timeline.merge(incidents, since)
    ]
    return {
        "incidents": sorted(lines, key=lambda line: line["at"]),
        "incidents_cut_short": sorted(n.name for n in nodes if n.incidents_since > max(since, 0)),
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
    survey, nodes = _gather(options, settings)
    if options.since is not None:
        survey |= _timeline(nodes, time.time() - options.since)
    if options.json:
        screen.print_json(survey)
    elif survey["cliques"]:
        print(*domain_view.sections(survey), sep="\n\n")
    else:
        fix = "check --namespace, --context and --domain-label"
        print(f"No pod has the label {settings.domain_label}. Fix: {fix}.")
    return 0 if survey["ready"] and not (options.strict and survey["problems"]) else 1
