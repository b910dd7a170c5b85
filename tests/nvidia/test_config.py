from pathlib import Path

import pytest

from imexd.common import settings
from imexd.common.problem import ImexdError, SettingError
from imexd.nvidia.imex import command_socket, config
from imexd.sim.machine import Machine


def load(tmp_path, text, **environ):
    (tmp_path / "config.cfg").write_text(text)
    paths = {"IMEXD_CONFIG": str(tmp_path / "config.cfg"), "IMEXD_STATE_DIR": str(tmp_path)}
    return config.load(settings.load(paths | {"IMEXD_PEERS": "pods"} | environ))


def test_overrides_beat_the_file_and_supervision_beats_both(tmp_path):
    text = (
        "LOG_LEVEL=1\nFUTURE_KEY='a=b' # why\nDAEMONIZE=1\nIMEX_CMD_BIND_INTERFACE_IP=127.0.0.1\n"
    )
    rendered = load(tmp_path, text, IMEXD_SET_LOG_LEVEL="2").render("fd00::1").splitlines()

    wanted = {"LOG_LEVEL=2", "FUTURE_KEY=a=b", "DAEMONIZE=0", "IMEX_CMD_BIND_INTERFACE_IP=fd00::1"}
    assert wanted <= set(rendered)
    assert len({line.partition("=")[0] for line in rendered}) == len(rendered)


def test_the_nodes_file_is_the_setting_else_what_the_config_names(tmp_path):
    text = "IMEX_NODE_CONFIG_FILE=/somewhere/nodes"
    assert load(tmp_path, text).nodes_file == Path("/somewhere/nodes")
    assert load(tmp_path, text, IMEXD_NODES_FILE="/else").nodes_file == Path("/else")


def test_an_absent_default_config_means_built_in_values_and_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "DEFAULT_PATH", tmp_path / "nvidia-imex/config.cfg")
    loaded = config.load(settings.load({"IMEXD_PEERS": "pods"}))

    assert (loaded.server_port, loaded.nodes_file) == (
        50000,
        tmp_path / "nvidia-imex/nodes_config.cfg",
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A=1\n\nnonsense\n", "line 3, 'nonsense'"),
        ("A={{ .NewField }}", "line 1"),
        ("SERVER_PORT=70000", "SERVER_PORT=70000 is not a port"),
        ("SERVER_PORT=50005", "are the same"),
        ("#" * (config.LIMIT + 1), "over the limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_config_is_named_with_its_line(tmp_path, text, words):
    with pytest.raises(ImexdError, match=words):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "override",
    [
        {"DAEMONIZE": "1"},
        {"IMEX_CMD_ENABLED": "0"},
        {"LOG_FILE_NAME": "/tmp/log"},
        {"IMEX_NODE_CONFIG_FILE": "/x"},
        {"IMEX_CMD_BIND_INTERFACE_IP": "127.0.0.1"},
        {"IMEX_CMD_PORT": ""},
    ],
)
def test_an_override_that_would_break_supervision_is_refused(override):
    config.check_overrides({"DAEMONIZE": "0", "ANY_OTHER_KEY": "1"})
    with pytest.raises(SettingError, match=next(iter(override))):
        config.check_overrides(override)


def test_tls_files_can_be_named_through_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY_PATH", "/tls/key")
    text = "IMEX_ENABLE_AUTH_ENCRYPTION=1\nIMEX_SERVER_KEY=KEY_PATH\nIMEX_AUTH_SOURCE="

    assert load(tmp_path, text + "ENV_PATH").tls_files() == ["/tls/key"]
    assert load(tmp_path, text + "ENV_VAL").tls_files() == []


def test_nvidias_own_config_is_read(tmp_path, samples):
    loaded = load(tmp_path, (samples / "imex/config-near-default.cfg").read_text())
    assert (loaded.command_port, loaded.values["IMEX_NODE_DISCONNECTED_GRACE_TIME"]) == (
        50005,
        "-1",
    )


def test_under_the_driver_what_would_break_supervision_is_taken_but_not_applied(tmp_path):
    overrides = {"LOG_FILE_NAME": "/log", "DAEMONIZE": "0", "IMEX_CMD_PORT": "", "LOG_LEVEL": "2"}
    config.check_overrides(overrides, under_driver=True)
    loaded = load(tmp_path, "", **{f"IMEXD_SET_{key}": value for key, value in overrides.items()})

    assert [loaded.values[key] for key in overrides] == ["", "0", "50005", "2"]
    assert ["LOG_FILE_NAME=/log is not applied" in w.cause for w in loaded.warnings] == [True]
    with pytest.raises(SettingError):
        config.check_overrides({"IMEX_NODE_CONFIG_FILE": "/x"}, under_driver=True)


@pytest.mark.parametrize("name", ["/", ".", "//", "/..", "/dev/null/x"])
def test_an_odd_statistics_file_is_no_error(tmp_path, name):
    assert load(tmp_path, f"STATS_FILE_NAME={name}").values["STATS_FILE_NAME"] == ""


@pytest.mark.parametrize(
    ("text", "environ", "address", "bind"),
    [
        ("", {}, "192.0.2.1", "0.0.0.0"),
        ("", {}, "fd00::1", "::"),
        ("", {}, "127.1.1.1", "127.1.1.1"),
        ("", {"POD_NAME": "shell"}, "192.0.2.1", "192.0.2.1"),
        ("IMEX_CMD_BIND_INTERFACE_IP=192.0.2.1", {}, "192.0.2.1", "192.0.2.1"),
    ],
)
def test_commands_are_served_everywhere_only_where_the_stock_config_would(
    tmp_path, monkeypatch, text, environ, address, bind
):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    loaded = load(tmp_path, text, IMEXD_PEERS="file", **environ)

    assert f"IMEX_CMD_BIND_INTERFACE_IP={bind}\n" in loaded.render(address)
    assert loaded.endpoints(address) == [(address, 50000), (bind, 50005)]


def test_the_socket_follows_the_driver_into_the_operators_root(tmp_path):
    def socket_for(path):
        text = f"IMEX_CMD_UNIX_DOMAIN_PATH={path}"
        loaded = load(tmp_path, text, IMEXD_DRIVER_ROOT=str(tmp_path))
        return Path(loaded.values["IMEX_CMD_UNIX_DOMAIN_PATH"])

    assert socket_for(tmp_path / "etc/s") == tmp_path / "etc/s"
    moved = Machine(tmp_path / "run/nvidia/driver").root / "etc/s"
    assert socket_for(tmp_path / "etc/s") == socket_for(moved) == moved
    assert socket_for("/elsewhere/s") == Path("/elsewhere/s")


def test_a_file_in_the_sockets_place_is_kept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("u")
    loaded = load(folder, f"IMEX_CMD_UNIX_DOMAIN_PATH={folder}/config.cfg")
    with pytest.raises(ImexdError, match="cannot have its socket"):
        command_socket.clear(loaded.command_socket)
    assert (folder / "config.cfg").exists()


def test_in_nvidias_pod_imex_reads_nothing_from_the_folder_that_pods_share(tmp_path):
    (template := tmp_path / "imexd.cfg.tmpl").touch()
    paths = {"IMEXD_CONFIG": str(template), "IMEXD_NODES_FILE": str(tmp_path / "nodes.cfg")}
    loaded = load(tmp_path, "", **paths, IMEXD_STATE_DIR="/own")

    assert {loaded.path.parent, loaded.nodes_file.parent} == {Path("/own")}
    assert loaded.shared_copies == (tmp_path / "imexd.cfg", tmp_path / "nodes.cfg")
    assert f"CONFIG_FILE={loaded.nodes_file}\n" in loaded.render("127.1.1.1")
    assert f"CONFIG_FILE={tmp_path}/nodes.cfg\n" in loaded.render_shared("127.1.1.1")
    given = load(tmp_path, "", **paths, IMEXD_PEERS="file")
    assert given.given_nodes_file not in given.shared_copies, "the user's file is never written"


def test_a_stock_config_is_read_as_it_is_from_under_the_driver_root(tmp_path):
    (path := tmp_path / "etc/nvidia-imex/config.cfg").parent.mkdir(parents=True)
    (tmp_path / "var/log").mkdir(parents=True)
    path.write_text("DAEMONIZE=1\r\nLOG_FILE_NAME=/var/log/imex.log\r\nSERVER_PORT=50100\r\n")
    environ = {"IMEXD_DRIVER_ROOT": str(tmp_path), "IMEXD_SET_SERVER_PORT": "1"}
    stock = config.load_stock(settings.load(environ))

    assert stock.values["DAEMONIZE"] == "1"
    nodes_file, log_file = path.with_name("nodes_config.cfg"), tmp_path / "var/log/imex.log"
    assert stock[1:] == (path, nodes_file, log_file, 50100, 50005)
