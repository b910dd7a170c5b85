import pytest

from imexd.common import settings
from imexd.common.problem import SettingError


@pytest.mark.parametrize(
    ("text", "seconds"), [("5", 5), ("500ms", 0.5), (" 5m ", 300), ("1.5h", 5400)]
)
def test_durations_are_seconds_or_carry_a_unit(text, seconds):
    assert settings.load({"IMEXD_HANG_TIMEOUT": text}).hang_timeout == seconds


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("IMEXD_HANG_TIMEOUT", "-1"),
        ("IMEXD_HANG_TIMEOUT", "nan"),
        ("IMEXD_FABRIC_INTERVAL", "0"),
        ("MAX_NODES_PER_IMEX_DOMAIN", "1025"),
        ("POD_IP", "$(POD_IP)"),
        ("POD_NAME", "../secrets"),
        ("CLIQUE_ID", "a,b=c"),
        ("IMEXD_HTTP", "9410"),
        ("IMEXD_EXPECT_FABRIC", "maybe"),
        ("IMEX_CONFIG_OVERRIDES", "LOG_LEVEL"),
    ],
)
def test_a_bad_value_is_named(variable, text):
    with pytest.raises(SettingError, match=f"{variable} .*Fix: "):
        settings.load({variable: text})


def test_empty_means_unset_except_for_the_clique():
    loaded = settings.load({"IMEXD_STOP_TIMEOUT": "", "CLIQUE_ID": ""})
    assert (loaded.stop_timeout, loaded.clique, settings.load({}).clique) == (5, "", None)


def test_peers_come_from_pods_only_in_a_cluster():
    assert settings.load({}).peers == "file"
    assert settings.load({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}).peers == "pods"


def test_our_overrides_win_over_the_drivers_and_cannot_add_lines():
    environ = {"IMEX_CONFIG_OVERRIDES": "A=1,B=2,", "IMEXD_SET_B": "3"}
    assert settings.load(environ).overrides == {"A": "1", "B": "3"}
    with pytest.raises(SettingError, match="not a single KEY=value line"):
        settings.load({"IMEXD_SET_A": "1\nDAEMONIZE=1"})


def test_a_misspelt_variable_is_noticed_but_a_services_is_not():
    environ = {"IMEXD_HANG_TIMOUT": "1", "IMEXD_SERVICE_HOST": "x", "IMEXD_PORT": "y"}
    assert [problem.fix for problem in settings.misspelt(environ)] == ["use IMEXD_HANG_TIMEOUT"]
