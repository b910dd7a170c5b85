"""HTTP, metrics, Events, TLS rotation and the terminal."""

import contextlib
import os
import pty
import signal
import socket
import subprocess

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from imexd.sim.node import IMEXD
from tests.support.cluster import free_port
from tests.support.nodes import is_linked, start_ready
from tests.support.waiting import beats, log_of, says, until


def serve(node, **variables):
    port = free_port()
    node.start(IMEXD_HTTP=f"127.0.0.1:{port}", **variables)
    until(lambda: node.status)
    return port


def get(port, path, method="GET"):
    return urllib3.request(method, f"http://127.0.0.1:{port}{path}", retries=False, timeout=30)


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics").data.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_http_gives_the_probes_own_answers_and_nothing_secret(node):
    node.machine.set(smi="in-progress")
    port = serve(node, IMEXD_SET_IMEX_SERVER_KEY="hunter2")
    says(node, "fabric-pending")
    for codes in ([503, 200, 503], [200, 200, 200]):
        routes = {"/readyz": "readiness", "/healthz": "liveness", "/startupz": "startup"}
        assert [get(port, path).status for path in routes] == codes
        for path, kind in routes.items():
            assert get(port, path).data.decode() == node.command("probe", kind).stdout
        node.machine.set(smi="fabric")
        until(lambda: node.ready)

    assert get(port, "/status?pretty").json() == node.status
    assert b"hunter2" not in get(port, "/status").data + get(port, "/metrics").data
    assert "hunter2" not in node.log_file.read_text()
    assert (get(port, "/status", "POST").status, get(port, "/../lock").status) == (405, 404)


def test_metrics_follow_links_restarts_and_api_errors(rack, proxy):
    node, peer = rack.add(), rack.add()
    port = serve(node)
    start_ready(peer)
    until(lambda: is_linked([node, peer]))
    node.signal_daemon(signal.SIGKILL)
    until(lambda: node.starts == 2 and is_linked([node, peer]))
    proxy.fail(500)
    until(lambda: metrics(port).get(("imexd_api_errors_total", "500")))

    found = metrics(port)
    ones = [("imexd_ready",), ("imexd_phase", "ready"), ("imexd_fabric_verdict", "fabric")]
    ones += [
        ("imexd_peers_expected",),
        ("imexd_peers_connected",),
        ("imexd_restarts_total", "crash"),
    ]
    assert [found[key] for key in ones] == [1] * len(ones)
    assert (found["imexd_phase", "backoff"], found["imexd_restarts_total", "hang"]) == (0, 0)
    assert found[("imexd_time_to_ready_seconds",)] > 0


def test_idle_slow_and_senseless_clients_stall_nothing(node):
    port = serve(node)
    until(lambda: node.ready)
    with contextlib.ExitStack() as clients:
        for number in range(300):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(
                [b"", b"GET /stat", b"\x00\xff\r\n\r\n", b"GET /\xff HTTP/1.1\r\n\r\n"][number % 4]
            )
        assert get(port, "/healthz").status == 200
        node.signal_daemon(signal.SIGKILL)
        until(lambda: node.starts == 2 and node.ready)
        assert node.stop() == 0


def test_events_tell_of_a_crash_and_the_recovery_and_are_limited(rack):
    node = start_ready(rack.add())
    assert rack.items("events") == []
    node.signal_daemon(signal.SIGKILL)

    until(lambda: len(rack.items("events")) == 2)
    events = {event["reason"]: event for event in rack.items("events")}
    assert {reason: event["type"] for reason, event in events.items()} == {
        "ImexExited": "Warning",
        "Ready": "Normal",
    }
    assert events["ImexExited"]["involvedObject"]["uid"] == node.variables["POD_UID"]
    for starts in range(3, 6):
        node.signal_daemon(signal.SIGKILL)
        until(lambda n=starts: node.starts == n and node.ready)
    until(lambda: len(rack.items("events")) >= 5)
    beats(node, 1)
    assert len(rack.items("events")) == 5


def test_without_leave_to_post_events_it_asks_once_and_says_nothing(rack):
    rack.revoke("create", "events")
    node = start_ready(rack.add())
    node.signal_daemon(signal.SIGKILL)
    until(lambda: node.starts == 2 and node.ready and rack.forbidden())
    beats(node, 1)

    assert len(rack.forbidden()) == 1
    assert not any(entry.get("code") == "api-forbidden" for entry in log_of(node))


@pytest.mark.parametrize("version", ["580.95.05", "570.158.01"])
def test_rotated_tls_files_are_reloaded_without_a_restart(node, version):
    node.machine.set(version=version)
    for generation in ("one", "two"):  # as the kubelet swaps a Secret
        (node.folder / generation).write_text(generation)
    (certificate := node.folder / "tls.crt").symlink_to("one")
    overrides = (
        f"IMEX_ENABLE_AUTH_ENCRYPTION=1,IMEX_AUTH_SOURCE=FILE,IMEX_SERVER_CERT={certificate},"
    )
    start_ready(node, IMEX_CONFIG_OVERRIDES=overrides)
    (node.folder / "next").symlink_to("two")
    (node.folder / "next").replace(certificate)

    if version.startswith("580"):
        until(lambda: node.machine.journal("signal"))
    else:
        says(node, "tls-stale")
    assert (node.starts, node.ready) == (1, True)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_tables_and_colour_unless_no_color_is_set(fleet, no_color):
    node = start_ready(fleet.with_given_file(2)[0])
    screen, terminal = pty.openpty()
    environment = node.environment | {"NO_COLOR": no_color, "LC_ALL": "C.UTF-8"}
    subprocess.run([*IMEXD, "status"], env=environment, stdout=terminal, check=True)
    shown = os.read(screen, 65536).decode()
    os.close(screen)
    os.close(terminal)

    assert ("╭" in shown, "\x1b[32m" in shown) == (True, not no_color)
    assert "READY, version 580.95.05" in shown
    assert node.command("status").stdout.isascii()
