"""The simulated binaries have the habits that imexd must cope with."""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess

import anyio
import pytest

from imexd.common import settings
from imexd.common.problem import ImexdError
from imexd.nvidia.fabric.verdict import judge
from imexd.nvidia.imex import command_socket, config, failures, lines, links
from imexd.nvidia.imex.links import Link
from imexd.peers.model import Member
from tests.support.tools import tool
from tests.support.waiting import until

SIOCSIFADDR = 0x8916


def start(node, **overrides):
    """IMEX by itself, with the files that imexd would give it."""
    variables = {f"IMEXD_SET_{key}": str(value) for key, value in overrides.items()}
    loaded = config.load(settings.load(node.environment | variables))
    command_socket.clear(loaded.command_socket)
    effective = node.folder / "effective"
    effective.write_text(loaded.render(node.address, IMEX_NODE_CONFIG_FILE=str(node.nodes_file)))
    node.start([node.machine.bin / "nvidia-imex", "-c", effective])
    until(lambda: ask(node, "-q") == "READY\n")
    return loaded


def run(node, name, *arguments):
    command = [node.machine.bin / name, *arguments]
    return subprocess.run(command, env=node.environment, capture_output=True, text=True).stdout


def ask(node, *arguments):
    return run(node, "nvidia-imex-ctl", "-c", node.folder / "effective", *arguments)


def link_to_second(node, version="580.95.05"):
    seen = links.parse(ask(node, "-N", "-j").encode(), 0)[1]
    return links.classify(Member(1, "b", ""), seen, version, "")


def logged(node):
    return node.log_file.read_text().splitlines()


def test_signals_bounce_a_healthy_link_dump_the_log_and_tell_the_peers(fleet):
    one, other, _ = fleet.with_given_file(3, retry=0.1, chatter=0.1)
    start(one)
    start(other)
    until(lambda: link_to_second(one) is Link.CONNECTED)

    one.send(signal.SIGUSR1)
    until(lambda: len(one.machine.journal("connected")) == 2)
    one.send(signal.SIGHUP)
    until(lambda: one.machine.journal("verbose-log"))
    assert "Identified this node as ID 0" in (one.machine.root / "verbose.log").read_text()
    assert other.stop() == 0
    until(lambda: "disconnect event" in one.log_file.read_text())
    until(lambda: sum("target node 2" in line for line in logged(one)) > 1)
    assert sum(map(lines.changes_links, logged(one))) == 5, "itself, the peer twice, its leaving"


def test_a_short_version_is_no_mismatch(fleet):
    one, other = fleet.with_given_file(2, version="570.172.08")
    other.machine.set(blocked=one.address)
    start(one)
    start(other)

    until(lambda: "Version: 570.172\n" in ask(one, "-N"))
    until(lambda: link_to_second(one, "570.172.08") is Link.UNREACHABLE)


def test_an_ordinary_certificate_needs_the_target_override(fleet, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = ["req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", "/CN=imex.example"]
    subprocess.run([tool("openssl"), *request, "-keyout", key, "-out", certificate], check=True)
    tls = {"IMEX_ENABLE_AUTH_ENCRYPTION": 1, "IMEX_AUTH_SOURCE": "FILE"}
    for side in ("IMEX_SERVER", "IMEX_CLIENT"):
        tls |= {f"{side}_KEY": key, f"{side}_CERT": certificate, f"{side}_CERT_AUTH": certificate}
    one, other = fleet.with_given_file(2, retry=0.1)
    start(one, **tls)
    start(other, **tls, IMEX_SECURITY_TARGET_OVERRIDE="auto")

    until(lambda: ask(one, "-N").split()[-9:-3] == ["0", "C", "!A!", "1", "C", "C"])
    until(lambda: link_to_second(one) is Link.AUTHENTICATION)
    other.send(signal.SIGUSR1)
    until(lambda: one.machine.journal("tls-reload"))


def test_the_command_socket_comes_back_after_a_crash_and_is_never_stolen(node, tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "new/s"
    loaded = start(node, IMEX_CMD_UNIX_DOMAIN_PATH=path)
    with pytest.raises(ImexdError, match="another IMEX listens"):
        command_socket.clear(loaded.command_socket)
    node.stop(signal.SIGKILL)
    assert "error code: 14" in run(node, "nvidia-imex-ctl", "-q", f"--u={path}")

    start(node, IMEX_CMD_UNIX_DOMAIN_PATH=path)
    assert run(node, "nvidia-imex-ctl", "-q", f"--u={path}") == "READY\n"


@pytest.mark.isolated
def test_on_bare_metal_a_bare_ctl_with_the_stock_config_says_ready(fleet, tmp_path, monkeypatch):
    with socket.socket() as control:
        request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("192.0.2.1"))
        fcntl.ioctl(control, SIOCSIFADDR, request)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    node = fleet.with_given_file(address="192.0.2.1")[0]
    (stock := node.machine.root / "etc/nvidia-imex/config.cfg").parent.mkdir(parents=True)
    stock.write_text(f"IMEX_NODE_CONFIG_FILE={node.nodes_file}\nIMEX_CMD_BIND_INTERFACE_IP=\n")
    start(node)

    assert run(node, "nvidia-imex-ctl", "-q") == "READY\n"
    assert "Domain State: UP" in run(node, "nvidia-imex-ctl", "-N")


def test_imports_fail_while_it_is_ready_and_its_death_asks_for_a_recovery(node):
    node.machine.set(importers=0, faults="import-errors")
    start(node)
    until(lambda: any(map(lines.is_import_error, logged(node))))
    report = run(node, "nvidia-smi", "-q", "-x")
    assert (110_000 < len(report) < 130_000, judge(report.encode()).warning) == (True, None)

    node.stop(signal.SIGKILL)
    assert judge(run(node, "nvidia-smi", "-q").encode()).warning.code == "gpu-recovery"


def test_a_node_that_is_not_listed_is_told_so(node):
    node.config.write_text(f"DAEMONIZE=0\nIMEX_NODE_CONFIG_FILE={node.nodes_file}\n")
    node.start([node.machine.bin / "nvidia-imex", "-c", node.config], POD_IP="127.0.0.9")
    status = node.process.wait()

    errors = [line for line in logged(node) if "ERROR" in line or "WARNING" in line]
    problem = failures.explain(status, errors, served=False, imex="", driver="")
    assert (len(errors), problem.code) == (3, "imex-not-listed")


def test_a_job_shows_as_memory_in_use_even_where_its_process_does_not(node):
    def shown(job):
        node.machine.set(job=job)
        report = run(node, "nvidia-smi", "-q", "-x")
        return "<used>22081 MiB</used>" in report, "<process_info>" in report

    assert list(map(shown, ["", "hidden", "visible"])) == [(0, 0), (1, 0), (1, 1)]


def test_with_a_stock_config_it_forks_away_and_rotates_its_log_file(node):
    log = node.folder / "imex.log"
    config = node.folder / "effective"
    config.write_text(
        f"DAEMONIZE=1\nIMEX_NODE_CONFIG_FILE={node.nodes_file}\nLOG_FILE_NAME={log}\n"
        f"LOG_FILE_MAX_SIZE=0.001\nIMEX_CMD_BIND_INTERFACE_IP={node.address}\n"
    )
    assert run(node, "nvidia-imex", "-c", config) == ""
    pid = int(until(lambda: node.machine.journal("start"))[0].detail)
    try:
        until(lambda: ask(node, "-q") == "READY\n")
    finally:
        os.kill(pid, signal.SIGKILL)
    assert "IMEX version 580.95.05" in log.with_suffix(".log.1").read_text()


def test_the_command_socket_is_relayed_when_its_root_is_replaced(node, tmp_path_factory):
    root = tmp_path_factory.mktemp("u") / "root"
    start(node, IMEX_CMD_UNIX_DOMAIN_PATH=(path := root / "etc/s"))
    text, reports = (node.folder / "effective").read_text(), []

    def plugin_is_answered():
        return run(node, "nvidia-imex-ctl", "-q", f"--u={path}") == "READY\n"

    def replace_the_root():
        until(lambda: reports)
        root.rename(root.with_name("old"))
        root.touch()
        until(lambda: reports[-1] and reports[-1][0].code == "socket-lost")
        root.unlink()
        until(plugin_is_answered)
        shutil.rmtree(root)
        until(plugin_is_answered)

    async def while_kept(action, *arguments):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(command_socket.keep_reachable, text, reports.append)
            await anyio.to_thread.run_sync(action, *arguments)
            tasks.cancel_scope.cancel()

    anyio.run(while_kept, replace_the_root)
    anyio.run(while_kept, until, plugin_is_answered)  # the next supervisor finds a stale socket
    command_socket.clear(str(path))
    assert (reports[-1], node.starts, path.exists()) == ((), 1, False)
