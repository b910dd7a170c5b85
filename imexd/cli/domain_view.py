"""What `imexd domain` prints: the verdict, the problems, then the tables or the timeline."""

from collections.abc import Iterator

from imexd.cli import screen
from imexd.common.records import Json
from imexd.common.text import counted, listed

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


def marks() -> dict[str, str]:
    fancy = screen.is_fancy()
    return {link: screen.paint(m[0] if fancy else m[1], m[2]) for link, m in _MARKS.items()}


def legend() -> str:
    shown = [f"{mark} {link}" for link, mark in marks().items() if link != "self"]
    return "Links, from each row to each slot: " + "  ".join(shown)


def clique_table(clique: Json) -> str:
    nodes, absent, mark = clique["nodes"], clique.get("absent", []), marks()
    slots = sorted({node["slot"] for node in nodes + absent if node["slot"] is not None})
    gap = " " if len(slots) <= 36 else ""
    # The column is worth its width only while it tells nodes apart.
    versions = sorted({node["imexd"] for node in nodes if node.get("imexd")})
    mixed = len(versions) > 1
    rows: list[list[object]] = []
    for node in sorted(nodes + absent, key=lambda node: (node["slot"] is None, node["slot"])):
        if "phase" not in node:
            state = screen.paint("absent", "bad")
            rows.append([node["slot"], node["node"], None, state, *[None] * (2 + mixed), ""])
            continue
        links = {**node["links"], str(node["slot"]): "self"}
        matrix = gap.join(mark[links.get(str(slot), "unknown")] for slot in slots)
        facts = [node["slot"], node["node"], node["address"], _state(node), node["version"]]
        facts += [node["imexd"]] if mixed else []
        rows.append([*facts, node["restarts"], matrix if node["slot"] is not None else ""])
    ruler = gap.join(str(slot % 10) for slot in slots)
    headers = ["SLOT", "NODE", "ADDRESS", "STATE", "IMEX", *["IMEXD"] * mixed, "RESTARTS", ruler]
    domain, name = clique.get("domain_name") or clique["domain"], clique["clique"] or "none"
    title = f"Domain {domain}, clique {name}" if domain else f"Clique {name}"
    count = f"{sum(map(_is_well, nodes))}/{len(rows)} ready"
    release = f", imexd {listed(versions)}" if versions else ""
    return f"{screen.paint(title, 'bold')}: {count}{release}\n{screen.table(rows, headers)}"


def _is_well(node: Json) -> bool:
    return bool(node.get("usable", node["ready"]) or node["phase"] == "no-fabric")


def _state(node: Json) -> str:
    unfit = node["phase"] == "ready" and not _is_well(node)
    return screen.good_or_bad("unusable" if unfit else node["phase"], _is_well(node))


def _headline(survey: Json) -> str:
    cliques, problems = survey["cliques"], counted(len(survey["problems"]), "problem")
    nodes = [node for clique in cliques for node in clique["nodes"]]
    absent = {node["node"] for clique in cliques for node in clique["absent"]}
    total = counted(len(nodes) + len(absent - {node["node"] for node in nodes}), "node")
    usable = sum(len(clique["largest_job"]) for clique in cliques)
    if survey["problems"]:
        line = f"{usable} of {total} can run a job, {problems}"
    else:
        ready = sum(node["ready"] for node in nodes)
        line = f"{ready} of {total} ready, {problems}; {usable} can run a job"
    for phase, words in (("no-fabric", "without a fabric"), ("no-report", "without a report")):
        if number := sum(node["phase"] == phase for node in nodes):
            line += f"; {number} {words}"
    return screen.good_or_bad(line, not survey["problems"])


def _problems(survey: Json) -> Iterator[str]:
    """One that several nodes have in the same words is told once."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in survey["problems"] + survey["unchecked"]:
        alike.setdefault((each["code"], each["cause"], each["fix"]), []).extend(each["nodes"])
    for (code, cause, fix), nodes in alike.items():
        # The cause of a link's fault names the nodes itself.
        is_link = code.startswith("peer-") and code != "peer-down"
        subject = "" if is_link else f"{listed(nodes, 18)}: "
        yield screen.problem_lines({"code": code, "cause": cause, "fix": fix}, subject)


def _timeline(survey: Json) -> str:
    rows = []
    for each in survey["incidents"]:
        when, lasted, code, cause = screen.incident_row(each)
        lasted += "+" * (code == "import-failed")  # their end is published only now and then
        witnesses = len(each["seen_by"])
        seen = f" (seen by {counted(witnesses, 'peer')})" if witnesses else ""
        rows.append([when, lasted, listed(each["nodes"], 2), code, cause + seen])
    headers = ["BEGAN", "LASTED", "NODES", "CODE", "WHAT"]
    lines = [screen.table(rows, headers, framed=False) if rows else "No incident in that time."]
    if cut := survey["incidents_cut_short"]:
        lines.append(
            f"Earlier ones are left out for {listed(cut)}: see `imexd status --json` there."
        )
    nodes = [node for clique in survey["cliques"] for node in clique["nodes"] if node["pod"]]
    if mute := [node["node"] for node in nodes if node["imexd"] in (None, "0.1.0")]:
        lines.append(f"There may be more on {listed(mute)}, with no report or too old an imexd.")
    return "\n".join(lines)


def sections(survey: Json) -> list[str]:
    verdict = "\n".join([_headline(survey), *_problems(survey)])
    if "incidents" in survey:
        return [verdict, _timeline(survey)]
    return [verdict, *map(clique_table, survey["cliques"]), legend()]
