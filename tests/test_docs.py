"""The docs say what the code does."""

import ast
import json
import re

import pytest

from imexd.cli.main import COMMANDS, build_parser
from imexd.common import settings
from imexd.nvidia.imex.links import Link
from imexd.report import http, metrics
from imexd.sim.catalogue import SCENARIOS
from imexd.status.model import Cause, Phase
from tests.support.tools import ROOT
from tests.support.waiting import until

REFERENCE = (ROOT / "docs/reference.md").read_text()


def quoted(text):
    return set(re.findall("`([^`]+)`", text))


def table_after(heading):
    rows = re.search(rf"## {heading}\n.*?\|---[^\n]*\n(.*?)\n\n", REFERENCE, re.DOTALL)[1]
    return [re.split(r" ?(?<!\\)\| ?", row)[1:-1] for row in rows.split("\n")]


def keys_in(value):
    if isinstance(value, dict):
        open_ended = (
            "restarts",
            "links",
            "probes",
            "status",
            "reason",
            "warnings",
            "incident_counts",
        )
        return set(value).union(*(keys_in(v) for key, v in value.items() if key not in open_ended))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def test_the_commands_and_their_options():
    rows = {
        row[0].split()[1].strip("`"): row[0]
        for row in table_after("Commands")
        if row[0].startswith("`imexd")
    }
    assert list(rows) == list(COMMANDS)
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        options = {a.option_strings[-1] for a in parser._optionals._group_actions} - {"--help"}
        assert set(re.findall("--[a-z-]+", rows[command])) == options


def test_the_settings_and_their_defaults():
    defaults = {name: row[1] for row in table_after("Settings") for name in quoted(row[0])}
    assert set(defaults) == {
        *settings.VARIABLES,
        "IMEXD_SET_<KEY>",
        "IMEX_CONFIG_OVERRIDES",
        "KUBECONFIG",
        "FEATURE_GATES",
        "IMEXD_DEFAULTS_FILE",
    }
    for name, default in defaults.items():
        if default.startswith("`"):
            spec = settings.VARIABLES[name]
            assert spec.metadata["parse"](default.strip("`")) == spec.default, name


def test_the_metrics_and_the_json_keys(rack):
    node, _ = rack.form(2)
    until(lambda: node.status["peers"])
    exposed = re.findall(r"# TYPE (\w+)", metrics.render(node.status, {}).decode())
    assert exposed == [row[0].strip("`") for row in table_after("HTTP and metrics")]

    options = {"domain": ["-n", rack.namespace], "dry-run": ["--nodes", "1"]}
    options["domain"] += ["--since", "1h"]
    for command, keys in table_after("JSON"):
        document = json.loads(node.command(command, "--json", *options.get(command, [])).stdout)
        assert keys_in(document) <= quoted(keys), command


def test_every_word_of_the_vocabulary_is_listed():
    assert {*http.ROUTES, *SCENARIOS, *Link, *Cause.of_restarts()} <= quoted(REFERENCE)
    diagram = (ROOT / "docs/behaviour.md").read_text().split("```")[1]
    assert set(Phase) <= set(re.findall("[a-z-]+", diagram))


def test_troubleshooting_has_exactly_the_codes_that_the_source_has():
    page = (ROOT / "docs/troubleshooting.md").read_text().partition("\n## ")[2]
    first_cells = re.findall(r"(?m)^\|[^|]*", page)
    listed = quoted("".join(first_cells) + page.rpartition("\n\n")[2])
    trees = [ast.parse(path.read_text()) for path in (ROOT / "imexd").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    calls = [
        n
        for n in nodes
        if isinstance(n, ast.Call) and getattr(n.func, "id", "") in ("Problem", "ImexdError")
    ]
    raised = {
        call.args[0].value for call in calls if call.args and isinstance(call.args[0], ast.Constant)
    }

    assert raised <= listed <= {node.value for node in nodes if isinstance(node, ast.Constant)}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall("(?m)^#+ (.*)", path.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
