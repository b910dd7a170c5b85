"""Checks of this node: binaries, fabric, config, ports, paths and jobs."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from imexd.cli.checks import devices, rivals, slurm
from imexd.cli.checks.result import FAIL, PASS, WARN, Check, of_problem
from imexd.common import files
from imexd.common.problem import ImexdError
from imexd.common.records import field
from imexd.common.settings import Settings
from imexd.common.text import counted, listed
from imexd.holder import probe
from imexd.holder.folder import READY_FILE
from imexd.host.defaults import in_pod
from imexd.nvidia import calls, tools
from imexd.nvidia.devices import machine_root
from imexd.nvidia.fabric.verdict import Reading, Verdict, as_expected
from imexd.nvidia.imex import config as imex_config
from imexd.nvidia.imex import ports, version
from imexd.nvidia.imex.config import Config
from imexd.peers.file.nodes_file import WITHDRAWN
from imexd.peers.file.source import read_roster
from imexd.peers.model import names_unsupported
from imexd.process.children import open_children
from imexd.slurm.nodes_file import NodesFile
from imexd.status.current import read_status


async def examine(settings: Settings, environ: Mapping[str, str]) -> list[Check]:
    imex = ""
    async with open_children() as children:
        reading = as_expected(await calls.read_fabric(children, settings), settings.expect_fabric)
        with contextlib.suppress(ImexdError):  # the check of the binary reports it
            imex = await calls.read_version(children, settings)
    checks = [*_binaries(settings), _fabric(reading), *_versions(settings, imex, reading)]
    status = read_status(settings.state_dir)
    # From the holder, because IMEX outlives its supervisor.
    own_pid = int(probe.peek(str(settings.state_dir)).get("pid") or 0) or None
    machine, on_host = machine_root(settings.driver_root), not in_pod(environ)
    around = [other_imex := rivals.processes(machine, own_pid)]
    if host := machine if on_host else settings.driver_root:
        around += rivals.service(host)
    around += devices.examine(
        settings, running=bool(status) and not field(status, "observing", False)
    )
    try:
        imex_config.check_overrides(settings.overrides, under_driver=settings.peers == "clique")
        config = imex_config.load(settings)
    except ImexdError as error:
        jobs = _jobs(reading, must_stop_something=other_imex.result == FAIL)
        return [*checks, of_problem("config", FAIL, error.problem), *around, jobs]
    nodes, address = _nodes(settings, config, on_host=on_host)
    # IMEX's PID may be of another container. The holder sees it, and the status has what it saw.
    ours = bool(own_pid) and field(status, "reason.code", "") != "imex-in-use"
    of_ports = list(_ports(config, address, ours=ours))
    checks += [_config(config), *nodes, *of_ports, *_reservation(machine, config), *around]
    checks += slurm.examine(machine, environ, config.given_nodes_file) if on_host else []
    names = settings.peers != "file" and settings.addressing != "ips"
    checks += _paths(settings, config, hosts=names and version.takes_names(imex) is not False)
    in_the_way = any(check.result == FAIL for check in (other_imex, *of_ports))
    checks.append(_jobs(reading, must_stop_something=in_the_way))
    if reading.verdict is Verdict.NO_FABRIC:
        # IMEX will not run here, so only what `run` itself touches can stop it.
        checks = [_excused(check) for check in checks]
    return checks


def _jobs(reading: Reading, *, must_stop_something: bool) -> Check:
    if reading.in_use is False:
        return Check("jobs", PASS, "none on this node's GPUs now")
    detail = "the GPUs are in use" if reading.in_use else "cannot tell whether the GPUs are in use"
    detail += "; stopping or restarting IMEX ends every job that shares their memory"
    if must_stop_something:
        return Check("jobs", WARN, detail, "take over later; `imexd observe` is safe under jobs")
    return Check("jobs", PASS, detail)


def _excused(check: Check) -> Check:
    if check.result != FAIL or check.name == "state folder":
        return check
    return check._replace(result=WARN, detail=f"{check.detail} (not needed without a fabric)")


def _binaries(settings: Settings) -> Iterator[Check]:
    for name in (tools.IMEX, tools.CTL) + ((tools.SMI,) if settings.clique is None else ()):
        try:
            path = tools.find(name, settings.driver_root)
        except ImexdError as error:
            yield of_problem(name, FAIL, error.problem)
            continue
        if os.access(path, os.X_OK):
            yield Check(name, PASS, path)
        else:
            yield Check(name, FAIL, f"{path} is not executable", "correct its mode or its mount")


def _fabric(reading: Reading) -> Check:
    if reading.warning:
        return of_problem("fabric", WARN, reading.warning)
    return of_problem(
        "fabric",
        PASS if reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC) else FAIL,
        reading.finding,
    )


def _versions(settings: Settings, imex: str, reading: Reading) -> Iterator[Check]:
    driver = reading.driver
    if not driver:
        with contextlib.suppress(OSError):
            driver = Path("/sys/module/nvidia/version").read_text().strip()
    if not imex or not driver:
        detail = (
            f"cannot compare IMEX ({imex or 'unknown'}) with the driver ({driver or 'unknown'})"
        )
        yield Check("version", WARN, detail, "check `nvidia-imex --version` and `nvidia-smi`")
    elif version.is_package_number(imex):
        yield Check("version", PASS, f"IMEX {imex} has a number of its own; the driver is {driver}")
    elif version.same(imex, driver):
        yield Check("version", PASS, f"IMEX and the driver are both {imex}")
    else:
        fix = f"drain the node, and install the nvidia-imex package of version {driver}"
        yield Check("version", FAIL, f"IMEX is {imex}, but the driver is {driver}", fix)
    needs_names = (settings.peers, settings.addressing) in (
        ("clique", "auto"),
        ("clique", "names"),
        ("pods", "names"),
    )
    if needs_names and version.takes_names(imex) is False:
        yield of_problem("addressing", FAIL, names_unsupported("names are asked for"))


def _config(config: Config) -> Check:
    if unreadable := [path for path in config.tls_files() if not os.access(path, os.R_OK)]:
        return Check(
            "config", FAIL, f"cannot read {listed(unreadable)}", "mount the TLS secret there"
        )
    if config.warnings:
        return of_problem("config", WARN, config.warnings[0])
    return Check("config", PASS, f"{len(config.values)} keys, to be written to {config.path}")


def _nodes(settings: Settings, config: Config, *, on_host: bool) -> tuple[list[Check], str]:
    """The checks of a given nodes file, and this node's address."""
    if not (path := config.given_nodes_file):
        return [], settings.pod_ip
    try:
        roster = read_roster(path, settings, "")
    except ImexdError as error:
        if not on_host or error.problem.code != WITHDRAWN:
            return [of_problem("nodes file", FAIL, error.problem)], settings.pod_ip
        if NodesFile(path).admitted() is None:
            return [of_problem("nodes file", WARN, error.problem)], settings.pod_ip
        return [Check("nodes file", PASS, "empty until Slurm's next job")], settings.pod_ip
    detail = f"{counted(len(roster.nodes), 'node')}; this one is {roster.me.node}"
    return [Check("nodes file", PASS, detail), _restart(settings)], roster.me.address


def _restart(settings: Settings) -> Check:
    if settings.restart == "when-idle":
        return Check("restart", PASS, "an edit of the nodes file waits until the GPUs are idle")
    detail = "an edit of the nodes file restarts IMEX at once, which ends every job that uses it"
    return Check("restart", WARN, detail, "set IMEXD_RESTART=when-idle")


def _ports(config: Config, address: str, *, ours: bool) -> Iterator[Check]:
    for host, port in config.endpoints(address or "0.0.0.0"):
        try:
            ports.require_free(host, port, (config.server_port, config.command_port))
        except ImexdError as error:
            if error.problem.code == "imex-in-use" and ours:
                yield Check(f"port {port}", PASS, "held by this node's own IMEX")
            else:
                yield of_problem(f"port {port}", FAIL, error.problem)
        else:
            yield Check(f"port {port}", PASS, f"free on {host}")


def _reservation(machine: Path, config: Config) -> Iterator[Check]:
    """Linux gives outgoing connections any port of its local range that is not reserved."""

    def spans(name: str) -> list[range]:
        text = "".join(rivals.lines_of(machine / "proc/sys/net/ipv4" / name))
        pairs = re.findall(r"(\d+)(?:[-\s]+(\d+))?", text)
        return [range(int(low), int(high or low) + 1) for low, high in pairs]

    reserved, both = spans("ip_local_reserved_ports"), (config.server_port, config.command_port)
    for local in spans("ip_local_port_range"):
        if exposed := [n for n in both if n in local and not any(n in span for span in reserved)]:
            detail = "an outgoing connection can take one by chance, and keep IMEX from starting"
            yield Check("reserved ports", WARN, detail, ports.how_to_reserve(exposed))
        else:
            yield Check("reserved ports", PASS, "no outgoing connection can take IMEX's")


def _paths(settings: Settings, config: Config, *, hosts: bool) -> Iterator[Check]:
    for name, path, variable in (
        ("state folder", settings.state_dir / READY_FILE, "IMEXD_STATE_DIR"),
        ("effective config", config.path, "IMEXD_STATE_DIR"),
        ("nodes file folder", config.nodes_file, "IMEXD_NODES_FILE"),
    ):
        if files.writable(path):
            yield Check(name, PASS, f"{path.parent} is writable")
        else:
            fix = f"mount a writable volume there, or point {variable} elsewhere"
            yield Check(name, FAIL, f"{path.parent} is not writable", fix)
    if hosts:
        path = settings.hosts_file
        if os.access(path, os.W_OK) if os.path.exists(path) else files.writable(path):
            yield Check("hosts file", PASS, f"{path} is writable")
        else:
            fix = "run as root with that file writable, or set IMEXD_ADDRESSING=ips on the clique"
            yield Check("hosts file", FAIL, f"{path} is not writable", fix)
