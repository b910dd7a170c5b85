"""What `imexd domain` prints: the verdict, the problems, then tables, fits or a timeline."""

from collections.abc import Iterator

from imexd.cli import screen
from imexd.common.records import Json
from imexd.common.text import counted, listed

_MOST_TABLES = 2  # more cliques than this get one line each
_MOST_PROBLEMS = 20  # in that view
_MOST_SPACED_SLOTS = 36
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


def _ruler(slots: list[int]) -> tuple[str, dict[int, str]]:
    """The matrix's header, and the padding after each slot's mark."""
    if len(slots) <= _MOST_SPACED_SLOTS:
        return " ".join(map(str, slots)), {slot: " " * len(str(slot)) for slot in slots}
    numbers = [str(slot).zfill(len(str(slots[-1]))) for slot in slots]  # to be read downwards
    return "\n".join(map("".join, zip(*numbers, strict=True))), dict.fromkeys(slots, "")


def clique_table(clique: Json) -> str:
    nodes, absent, mark = clique["nodes"], clique.get("absent", []), marks()
    slots = sorted({node["slot"] for node in nodes + absent if node["slot"] is not None})
    ruler, pads = _ruler(slots)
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
        matrix = "".join(mark[links.get(str(slot), "unknown")] + pads[slot] for slot in slots)
        facts = [node["slot"], node["node"], node["address"], _state(node, clique), node["version"]]
        facts += [node["imexd"]] if mixed else []
        rows.append([*facts, node["restarts"], matrix if node["slot"] is not None else ""])
    headers = ["SLOT", "NODE", "ADDRESS", "STATE", "IMEX", *["IMEXD"] * mixed, "RESTARTS", ruler]
    domain, name = clique.get("domain_name") or clique["domain"], clique["clique"] or "none"
    title = f"Domain {domain}, clique {name}" if domain else f"Clique {name}"
    count = f"{sum(map(_is_well, nodes))}/{len(rows)} ready"
    release = f", imexd {listed(versions)}" if versions else ""
    if resting := clique.get("maintenance"):
        release += f"; in maintenance: {listed(resting)}"
    return f"{screen.paint(title, 'bold')}: {count}{release}\n{screen.table(rows, headers)}"


def _fleet_table(survey: Json) -> str:
    rows = []
    for clique in survey["cliques"]:
        nodes, place = clique["nodes"], (clique["domain"], clique["clique"])
        usable = f"{sum(node['usable'] for node in nodes)}/{len(nodes + clique['absent'])}"
        codes = {p["code"] for p in survey["problems"] if (p["domain"], p["clique"]) == place}
        notes = [f"{len(clique[key])} {key}" for key in ("cordoned", "maintenance") if clique[key]]
        row = [clique["name"], screen.good_or_bad(usable, clique["healthy"])]
        row += [len(clique["largest_job"]) if clique["clique"] else None]
        row += [
            ",".join(sorted({n[key] for n in nodes if n[key]})) or None
            for key in ("version", "imexd")
        ]
        rows.append([*row, clique["clique"], ", ".join([*sorted(codes), *notes])])
    headers = ["RACK", "USABLE", "LARGEST JOB", "IMEX", "IMEXD", "CLIQUE", "NOTES"]
    return screen.table(rows, headers) + "\nFor one rack's nodes and links, add --clique RACK."


def _fits(survey: Json, size: int) -> str:
    job, fits = f"A job of {counted(size, 'node')}", survey["fits"]
    if not fits:
        most = max((len(c["largest_job"]) for c in survey["cliques"] if c["clique"]), default=0)
        return screen.paint(f"{job} fits nowhere; the largest that fits has {most}", "bad")
    rows = [[each["name"], each["clique"], ",".join(each["nodes"])] for each in fits]
    table = screen.table(rows, ["RACK", "CLIQUE", "NODES"], framed=False)
    return screen.paint(f"{job} fits in {counted(len(fits), 'rack')}", "good") + f"\n{table}"


def _is_well(node: Json) -> bool:
    return bool(node.get("usable", node["ready"]) or node["phase"] == "no-fabric")


def _state(node: Json, clique: Json) -> str:
    if _is_well(node) and node["node"] in clique.get("cordoned", ()):
        return screen.paint("cordoned", "warn")
    unfit = node["phase"] == "ready" and not _is_well(node)
    return screen.good_or_bad("unusable" if unfit else node["phase"], _is_well(node))


def _headline(survey: Json) -> str:
    cliques, problems = survey["cliques"], counted(len(survey["problems"]), "problem")
    if job := survey.get("job"):
        line = f"A job {'can' if job['can_run'] else 'cannot'} run on {listed(job['nodes'])} now"
        return screen.good_or_bad(f"{line}, {problems}", job["can_run"])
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
    for key, words in (("cordoned", "cordoned"), ("maintenance", "in maintenance")):
        if number := sum(len(clique[key]) for clique in cliques):
            line += f"; {number} {words}"
    return screen.good_or_bad(line, not survey["problems"])


def _problems(problems: list[Json]) -> Iterator[str]:
    """One that several nodes have in the same words is told once."""
    alike: dict[tuple[str, str, str, bool], list[str]] = {}
    for each in problems:
        key = each["code"], each["cause"], each["fix"], each["blocks"]
        alike.setdefault(key, []).extend(each["nodes"])
    for (code, cause, fix, blocks), nodes in alike.items():
        # The cause of a link's fault names the nodes itself.
        is_link = code.startswith("peer-") and code != "peer-down"
        subject = "" if is_link or not nodes else f"{listed(nodes, 18)}: "
        problem = {"code": code, "cause": cause, "fix": fix}
        yield screen.problem_lines(problem, subject, "bad" if blocks else "warn")


def _timeline(survey: Json) -> str:
    rows = []
    for each in survey["incidents"]:
        when, lasted, code, cause = screen.incident_row(each)
        lasted += "+" * (code == "import-failed")  # their end is published only now and then
        witnesses = len(each["seen_by"])
        seen = f" (seen by {counted(witnesses, 'peer')})" if witnesses else ""
        ends = {True: screen.paint("yes", "bad"), None: "maybe", False: "no"}[each["ends_jobs"]]
        rows.append([when, lasted, ends, listed(each["nodes"], 2), code, cause + seen])
    headers = ["BEGAN", "LASTED", "ENDS JOBS", "NODES", "CODE", "WHAT"]
    lines = [screen.table(rows, headers, framed=False) if rows else "No incident in that time."]
    if cut := survey["incidents_cut_short"]:
        lines.append(
            f"Earlier ones are left out for {listed(cut)}: see `imexd status --json` there."
        )
    nodes = [node for clique in survey["cliques"] for node in clique["nodes"]]
    if mute := [node["node"] for node in nodes if node["imexd"] in (None, "0.1.0")]:
        lines.append(f"There may be more on {listed(mute)}, with no report or too old an imexd.")
    return "\n".join(lines)


def sections(survey: Json, job_size: int | None = None) -> list[str]:
    timeline = [_timeline(survey)] if "incidents" in survey else []
    if job_size:
        offered = {name for each in survey["fits"] for name in each["nodes"]}
        doubts = [each for each in survey["problems"] + survey["unchecked"] if not each["blocks"]]
        notes = _problems([p for p in doubts if offered & {*p["nodes"]} or not p["nodes"]])
        return ["\n".join([_fits(survey, job_size), *notes]), *timeline]
    is_fleet = (
        "job" not in survey and sum(bool(c["clique"]) for c in survey["cliques"]) > _MOST_TABLES
    )
    lines = list(_problems(sorted(survey["problems"], key=lambda each: not each["blocks"])))
    if is_fleet and (more := len(lines[_MOST_PROBLEMS:])):
        lines[_MOST_PROBLEMS:] = [f"... and {more} more, which --clique and --json show."]
    verdict = "\n".join([_headline(survey), *lines, *_problems(survey["unchecked"])])
    if timeline or not survey["cliques"]:
        return [verdict, *timeline]
    if is_fleet:
        return [verdict, _fleet_table(survey)]
    return [verdict, *map(clique_table, survey["cliques"]), legend()]
