"""`imexd domain`: gather what is known of the nodes, and answer the question that was asked."""

import argparse
import contextlib
import os
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial

from imexd.cli import domain_view, screen
from imexd.cli.node_list import names_in
from imexd.cli.options import add_json, duration
from imexd.common import settings as imexd_settings
from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, versioned
from imexd.common.settings import MAX_SLOTS, Settings
from imexd.holder import probe
from imexd.host import defaults
from imexd.kube.api import Api, ApiError
from imexd.peers.model import GIVEN
from imexd.report.domain import cluster, summary, timeline
from imexd.report.domain.cluster import Cluster
from imexd.report.domain.pods import UNSUPERVISED, Place, PlacedNode
from imexd.status import link_check, waiting
from imexd.status.model import FORMAT
from imexd.status.nodes import by_name, members_of, spelling

_TIME_FOR_LOOKUPS = 30


def _from_this_node(settings: Settings, status: Json, absence: tuple[str, str] | None) -> Cluster:
    fresh = False
    with contextlib.suppress(ImexdError):
        ask = partial(waiting.ask_socket, settings.state_dir)
        status, fresh = (status, False) if absence else waiting.fetch(ask, time.monotonic())
    if not fresh:
        status["peers"] = [peer | {"link": "unknown"} for peer in status["peers"]]
    members = waiting.ask_peers(status, members_of(status, {})[1:])
    cliques = Counter(member.clique for member in members if member.clique)
    place = Place(clique=max(cliques, key=cliques.__getitem__, default=""))
    own, *_ = nodes = [PlacedNode(**vars(member), place=place) for member in members]
    if absence:
        own.phase, own.ready, own.imex_up = UNSUPERVISED, False, False
        own.problems = [Problem("supervisor-down", *absence, blocks=True)]
    return Cluster(nodes)


def _gather(options: argparse.Namespace, settings: Settings) -> Cluster:
    """From the cluster, unless it has nothing to show and this node has a given nodes file."""
    wants_cluster = options.context or options.namespace or options.kubeconfig
    seen = {} if wants_cluster else probe.peek(str(settings.state_dir))
    absence = probe.absence(seen) if seen else None
    status = versioned(seen.get("public.status", ""), FORMAT) or {}
    on_its_own = status and (
        status["addressing"] == GIVEN or (not status["addressing"] and settings.peers == "file")
    )
    try:
        if not status.get("observing"):  # an observer's pod has no report
            api = Api(options.context, options.kubeconfig)
            found = cluster.read(api, options.namespace or "", settings.domain_label)
            if found.nodes or not on_its_own:
                return found
    except ApiError as error:
        problem = error.problem
        no_cluster = problem.code == "api-credentials" and not error.status
        if not on_its_own and absence and no_cluster and not os.environ.get("KUBECONFIG"):
            if settings.peers == "file" and (settings.config or os.path.isdir("/etc/nvidia-imex")):
                raise ImexdError("not-running", *absence) from None
            fix = f"{problem.fix}. On bare metal, start `imexd observe` on a node, and ask there"
            raise ImexdError(problem.code, problem.cause, fix) from None
        if not on_its_own:
            raise
    return _from_this_node(settings, status, absence)


def _as_listed(names: list[str], nodes: list[PlacedNode]) -> list[str]:
    """The names under which these nodes are shown. On bare metal that may take a lookup."""
    hosts = [] if nodes[0].pod.name else link_check.hosts_to_resolve(nodes, names)
    addresses = waiting.resolve(hosts, time.monotonic() + _TIME_FOR_LOOKUPS)
    known, found = by_name(nodes, addresses), []
    for name in names:
        if spelling(name) not in known and spelling(name) in {*hosts} - {*addresses}:
            why = link_check.stranger(nodes, name, addresses)
            raise ImexdError(why.code, why.cause, why.fix)
        found += [node.name for node in known.get(spelling(name), [])] or [name]
    return list(dict.fromkeys(found))


def _job_size(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 20 or not 1 <= int(text) <= MAX_SLOTS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MAX_SLOTS}")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    add, ask = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    ask("--nodes", action="append", metavar="A,B", help="judge a job on these; takes gpu[01-04]")
    ask("--fit", type=_job_size, metavar="N", help="list the racks in which N nodes can run a job")
    add("--clique", metavar="ID", help="show one rack, by its clique or its name")
    add("--since", type=duration, metavar="DURATION", help="list the incidents of that time")
    add("--strict", action="store_true", help="exit 1 on any problem")
    add("-n", "--namespace", help="look only here (default: all that you may see)")
    add("--context", help="the kubeconfig context to use")
    add("--kubeconfig", metavar="FILE", help="the kubeconfig to use")
    add_json(parser)


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    with contextlib.suppress(ImexdError):  # only root may be able to read them
        environ = defaults.with_unit_defaults(environ)
    settings, names = imexd_settings.load(environ), names_in(options.nodes or [])
    found = _gather(options, settings)
    survey, nodes = summary.survey(*found), found.nodes
    if options.clique is not None and nodes:
        survey = summary.of_clique(survey, options.clique.strip())
        nodes = [
            n
            for n in nodes
            if any(n.place.clique == (c["clique"] or "") for c in survey["cliques"])
        ]
    passed = survey["ready"]
    if names:
        names = _as_listed(names, found.nodes) if found.nodes else names
        survey = summary.of_job(survey, summary.by_clique(nodes), names)
        passed = survey["job"]["can_run"]
    if options.fit:
        passed = survey["fits"] = summary.fits(survey, options.fit)
    if options.since is not None:
        survey |= timeline.of_nodes(nodes, time.time() - options.since, names)
    if options.json:
        screen.print_json(survey)
    elif found.nodes:
        print(*domain_view.sections(survey, options.fit), sep="\n\n")
    else:
        why = [screen.problem_lines(each.as_json()) for each in found.complaints.values()]
        fix = "Fix: check --namespace, --context and --domain-label."
        print(
            f"No pod has the label {settings.domain_label}.",
            *why or [fix],
            sep="\n" if why else " ",
        )
    return 0 if passed and not (options.strict and survey["problems"]) else 1
