"""The docs say what the code does."""

import json
import re
import textwrap
import typing

import pytest

from imexd.cli.main import COMMANDS, build_parser
from imexd.common import settings
from imexd.nvidia.imex.links import Link
from imexd.report import http, metrics
from imexd.sim.scenarios import SCENARIOS
from imexd.status import model
from imexd.status.model import Cause, Phase
from tests.support.codes import raised_in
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
            "terms",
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

    domain, keys_of = ["domain", "-n", rack.namespace], dict(table_after("JSON"))
    for command, *options in (
        ["fabric"],
        ["status"],
        ["wait", "--timeout", "1"],
        ["verify", "--timeout", "1"],
        ["doctor"],
        ["dry-run", "--nodes", "1"],
        [*domain, "--fit", "1", "--since", "1h"],
        [*domain, "--nodes", node.status["node"]],
    ):
        document = json.loads(node.command(command, "--json", *options).stdout)
        assert keys_in(document) <= quoted(keys_of[command]), command


def test_the_keys_of_the_status():
    shapes = [shape for shape in vars(model).values() if typing.is_typeddict(shape)]
    keys = {key for shape in shapes for key in shape.__annotations__}

    assert quoted(dict(table_after("JSON"))["status"]) == keys - {"fix"}


def test_every_word_of_the_vocabulary_is_listed():
    assert {*http.ROUTES, *SCENARIOS, *Link, *Cause.of_restarts()} <= quoted(REFERENCE)
    diagram = (ROOT / "docs/behaviour.md").read_text().split("```mermaid")[1].split("```")[0]
    assert set(Phase) <= set(re.findall("[a-z-]+", diagram))


def test_troubleshooting_has_exactly_the_codes_that_the_source_can_raise():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    tables = re.findall(r"(?m)^\| Code \|.*\n((?:\|.*\n)+)", page)
    listed = re.findall("`([^`]+)`", "".join(re.findall(r"(?m)^\|[^|]*", "".join(tables))))

    assert sorted(listed) == sorted(raised_in(p.read_text() for p in ROOT.glob("imexd/**/*.py")))


def test_a_code_is_found_however_it_is_passed_and_other_strings_are_not():
    source = """
        SHARED, UNUSED = "constant", "only-a-string"
        TABLE = {"key": ("in-a-table", "cause", "fix")}
        def helper(cause, code): return Problem(code, cause)
        def unpacks(key):
            code, cause, fix = TABLE[key]
            return Problem(code, cause, fix)
        helper("cause", "argument")
        Problem("one" if other.code == "compared" else "other", "cause")
        Problem(other.code, "a copy")
        ApiError(404, code="keyword")
    """
    found = raised_in([textwrap.dedent(source), "ImexdError(module.SHARED, 'cause', 'fix')"])

    assert found == {"constant", "in-a-table", "argument", "one", "other", "keyword"}
    with pytest.raises(AssertionError, match="cannot tell"):
        raised_in(["Problem(f'made-{up}', 'cause')"])


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall("(?m)^#+ (.*)", path.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
