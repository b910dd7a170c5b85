"""`imexd domain`."""

import argparse
from collections.abc import Iterator, Mapping

from imexd import settings
from imexd.cli import screen
from imexd.kube.api import Api, ApiError, path_of
from imexd.records import Json, field
from imexd.report import domain
from imexd.text import counted, listed

_PAGE = 1000
# Link -> its mark on a terminal, its mark in a pipe, and its colour.
_MARKS = {
    "connected": ("●", "+", "good"),
    "unreachable": ("x", "x", "bad"),
    "down": ("D", "D", "bad"),
    "version-mismatch": ("V", "V", "warn"),
    "nodes-file-mismatch": ("M", "M", "warn"),
    "authentication-failed": ("A", "A", "warn"),
    "unknown": ("?", "?", "dim"),
    "self": ("·", ".", "dim"),
}


def _pods(api: Api, namespace: str, label: str) -> Iterator[Json]:
    query = {"labelSelector": label, "limit": str(_PAGE)}
    while True:
        page = api.request("GET", path_of("pods", namespace), query=query)
        yield from field(page, "items", [])
        if not (more := field(page, "metadata.continue", "")):
            return
        query["continue"] = more


def _survey(api: Api, namespace: str, label: str) -> Json:
    try:
        return domain.survey([domain.read_pod(pod, label) for pod in _pods(api, namespace, label)])
    except ApiError as error:
        if namespace or error.status != 403:
            raise
    return _survey(api, api.default_namespace(), label)


def marks() -> dict[str, str]:
    fancy = screen.is_fancy()
    return {link: screen.paint(m[0] if fancy else m[1], m[2]) for link, m in _MARKS.items()}


def legend() -> str:
    shown = [f"{mark} {link}" for link, mark in marks().items() if link != "self"]
    return "Links, from each row to each slot: " + "  ".join(shown)


def clique_table(clique: Json) -> str:
    nodes, mark = clique["nodes"], marks()
    slots = sorted({node["slot"] for node in nodes if node["slot"] is not None})
    gap = " " if len(slots) <= 36 else ""
    rows = []
    for node in nodes:
        links = {**node["links"], str(node["slot"]): "self"}
        matrix = gap.join(mark[links.get(str(slot), "unknown")] for slot in slots)
        state = screen.good_or_bad(node["phase"], node["ready"])
        facts = [node["slot"], node["node"], node["address"], state, node["version"]]
        rows.append([*facts, node["restarts"], matrix if node["slot"] is not None else ""])
    ruler = gap.join(str(slot % 10) for slot in slots)
    ready = sum(node["ready"] for node in nodes)
    title = f"Domain {clique['domain']}, clique {clique['clique'] or 'none'}"
    headers = ["SLOT", "NODE", "ADDRESS", "STATE", "IMEX", "RESTARTS", ruler]
    return (
        f"{screen.paint(title, 'bold')}: {ready}/{len(nodes)} ready\n{screen.table(rows, headers)}"
    )


def problem_list(survey: Json) -> list[str]:
    return [
        screen.problem_lines(
            each, "" if each["code"].startswith("peer-") else f"{listed(each['nodes'])}: "
        )
        for each in survey["problems"]
    ]


def main(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    label = settings.load(environ).domain_label
    survey = _survey(Api(options.context), options.namespace or "", label)
    nodes = [node for clique in survey["cliques"] for node in clique["nodes"]]
    if options.json:
        screen.print_json(survey)
    elif not nodes:
        print(
            f"No pod has the label {label}. Fix: check --namespace, --context and --domain-label."
        )
    else:
        ready = f"{sum(node['ready'] for node in nodes)} of {counted(len(nodes), 'node')} ready"
        problems = counted(len(survey["problems"]), "problem")
        print(screen.good_or_bad(f"{ready}, {problems}", not survey["problems"]))
        print(*problem_list(survey), sep="\n", end="\n\n" if survey["problems"] else "\n")
        print(*map(clique_table, survey["cliques"]), legend(), sep="\n\n")
    return 0 if survey["ready"] else 1
