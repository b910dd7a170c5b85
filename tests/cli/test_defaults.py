"""/etc/default/imexd, as people type it."""

import pytest

from imexd.cli import slurm
from imexd.common.problem import ImexdError
from imexd.host import defaults


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        return {"IMEXD_DEFAULTS_FILE": str(tmp_path / "file")}

    return save


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("# A=1\n; A=2\n\n  A = b c  \r\n", "b c"),
        ("A=1\nA=2", "2"),
        ("A=b#c", "b#c"),
        ("A='b # c'", "b # c"),
        ("A='b \\n\nA=c' \"d\"", "b \\n\nA=cd"),
        ('A="b \\" \\n \\$ \\\nc"', 'b " \\n $ c'),
        ('A=b\\\n"c"\\\\', 'b"c"\\'),
    ],
)
def test_quotes_and_escapes_are_systemds(saved, text, value):
    environ = saved(text)

    assert defaults.with_unit_defaults(environ).get("A") == value
    assert defaults.with_unit_defaults(environ | {"A": "own"})["A"] == "own"
    assert "A" not in defaults.with_unit_defaults(environ | {"KUBERNETES_SERVICE_HOST": "x"})


@pytest.mark.parametrize(
    "data",
    [
        "export IMEX_PROLOG_SCOPE=rack\n",
        "\ufeffIMEX_PROLOG_SCOPE=rack\r\n",
        "\ufeffexport\tIMEX_PROLOG_SCOPE='rack'\r",
        "IMEX_PROLOG_SCOPE=rack\r\n".encode("utf-16"),
        "\xa0IMEX_PROLOG_SCOPE\xa0=\xa0rack\u200b\n\x1a",
        'IMEX_PROLOG_SCOPE="rack"  # not IMEX_PROLOG_SCOPE=job',
        "Our settings\n;IMEX_PROLOG_SCOPE=job\nIMEX_PROLOG_SCOPE=rack # fixed",
        "IMEX_PROLOG_SCOPE=rack\nexport IMEX_PROLOG_SCOPE\n",
    ],
)
def test_the_scope_is_honoured_however_it_was_saved(saved, data):
    assert slurm.hook_environment(saved(data))["IMEX_PROLOG_SCOPE"] == "rack"


@pytest.mark.parametrize(
    "data",
    [
        "IMEX_PROLOG_SCOPE rack",
        "IMEX_PROLOG_SCOPE: rack",
        "set IMEX_PROLOG_SCOPE=rack",
        "Environment=IMEX_PROLOG_SCOPE=rack",
        "imex_prolog_scope=rack",
        "IMEXD_PROLOG_SCOPE=rack",
        "IMEX_PROLOG_SCOP=rack",
        "export A=1 IMEX_PROLOG_SCOPE=rack",
        "IMEX_PROLOG_SCOPE=job\nIMEX_PROLOG_SCOPE rack",
        'A="unclosed\nIMEX_PROLOG_SCOPE=rack\nB="b"',
        "A=b\\\nIMEX_PROLOG_SCOPE=rack",
        "IMEX_PROLOG_SCOPE=rack".encode("utf-16-le"),
    ],
)
def test_a_scope_that_cannot_be_read_is_refused(saved, data):
    with pytest.raises(ImexdError, match=r"(?i)file.* line \d"):
        slurm.hook_environment(saved(data))


@pytest.mark.parametrize(
    ("text", "running", "word"),
    [
        ("# ours\r\n\r\n IMEXD_CHANNELS = '0' \r\nIMEXD_HTTP=\r\n", "0", None),
        ("IMEXD_CHANNELS=0\nPATH=/opt/slurm/bin\nexport IMEX_PROLOG_SCOPE=job\n", "0", None),
        ("IMEXD_CHANNELS=0,1\n", "0", "another IMEXD_CHANNELS"),
        ("IMEXD_CHANNELS=\n", "0", "another IMEXD_CHANNELS"),
        ("IMEX_CONFIG_OVERRIDES=LOG_LEVEL=2\n", "0", "another IMEX_CONFIG_OVERRIDES"),
        ("export IMEXD_CHANNELS=0\n", "", "systemd misreads IMEXD_CHANNELS"),
        ("\ufeffIMEXD_CHANNELS=0\n", "", "systemd misreads IMEXD_CHANNELS"),
        ("IMEXD_SET_A=b # c\n", "", "systemd misreads IMEXD_SET_A"),
        ("\nIMEXD_CHANNELS 0\n", "", "line 2"),
    ],
)
def test_the_supervisor_warns_of_each_setting_that_it_did_not_get(saved, text, running, word):
    problems = defaults.unapplied(saved(text) | {"IMEXD_CHANNELS": running})

    assert [word in problem.cause for problem in problems] == [True] * bool(word)
