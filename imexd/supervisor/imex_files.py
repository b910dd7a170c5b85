"""Keep the files and device nodes that IMEX needs, and no others: these come before any start."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from imexd.common.problem import ImexdError, Problem, unexpected
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.nvidia.imex import config as imex_config
from imexd.nvidia.imex.config import Config
from imexd.nvidia.tools import CTL, IMEX
from imexd.peers.model import Roster
from imexd.policy.events.base import Event
from imexd.policy.events.node import ConfigRead, Troubled
from imexd.policy.events.running import FilesChecked
from imexd.policy.events.runs import Prepared
from imexd.policy.state import Call, Launch, Preparation
from imexd.supervisor.machine import Machine
from imexd.watch import launches
from imexd.watch.keeper import Keeper

CHECK_EVERY = 2
_DEVICES_EVERY = 10


class Running(NamedTuple):
    launch: Launch
    roster: Roster
    skips_recovery: bool


class ImexFiles(Keeper):
    def __init__(
        self,
        settings: Settings,
        config: Config | None,
        tick_origin: float,
        machine: Machine,
        runtime: Runtime,
        post: Callable[[Event], None],
    ) -> None:
        super().__init__("keeping IMEX's files", CHECK_EVERY, tick_origin, machine, runtime, post)
        self._settings, self._config, self._machine = settings, config, machine
        self.query = ""  # the ctl command that asks the running IMEX, for the probes
        self._running: Running | None = None
        self._config_signature: str | None = None
        self._compared: object = None
        self._devices_at = 0.0
        self._worker.start()

    def keep_for(self, running: Running | None) -> None:
        if running != self._running:
            self._running = running
            self._worker.wake()

    def prepare(self, call: Call, roster: Roster, *, skip_recovery: bool) -> None:
        self._running = None
        self.run_errand(lambda: Prepared(call, self._prepare(roster, skip_recovery)))

    def _prepare(self, roster: Roster, skip_recovery: bool) -> Preparation | Problem:
        try:
            self._reload_config(force=True)
            if not (config := self._config):
                return self._problems["config"][0]
            self._keep_devices()
            self._machine.make_room(config, roster.me.address)
            launch = launches.plan(config, roster, self._settings, skip_recovery=skip_recovery)
            self._keep_hosts(roster.hosts)
            self._keep_files(launch)
            arguments, environment = self._machine.command(IMEX, "-c", launch.config_path)
        except Exception as error:
            return unexpected("preparing IMEX's start", error)
        self._posted.pop("files", None)  # the new IMEX needs its own first report of them
        return Preparation(roster, launch, self._tls(launch), arguments, dict(environment))

    def _check(self) -> None:
        self._problems |= {"hosts": [], "files": []}
        if running := self._running:
            launch, hosts = running.launch, None
            with self._chore("hosts"):
                self._keep_hosts(running.roster.hosts)
                hosts = running.roster.hosts
            if not self.query or self._devices_at <= self._runtime.now():  # the driver may move
                with contextlib.suppress(ImexdError):  # the watchers report a missing ctl
                    query = self._machine.command(CTL, "-c", launch.config_path, "-q")
                    self.query = "\0".join(query.arguments)
            self._post_change("files", FilesChecked(hosts, self._tls(launch)))
            with self._chore("files"):
                self._keep_files(launch)
        if self._devices_at <= self._runtime.now():
            self._keep_devices()
            with self._chore("settings"):
                self._problems["settings"] = self._machine.unapplied_settings()
        self._reload_config(force=False)
        if (running, self._config) != self._compared:
            self._compared, self._problems["drift"] = (running, self._config), self._drift(running)

    def _drift(self, running: Running | None) -> list[Problem]:
        """How today's config differs from what runs. It names no values, since HTTP shows it."""
        if not running or not self._config:
            return []
        launch, roster, skipped = running
        today = launches.plan(self._config, roster, self._settings, skip_recovery=skipped)
        old, new = (set(each.files[each.config_path].split("\n")) for each in (launch, today))
        keys = {line.partition("=")[0] for line in old ^ new if not line.startswith("#")}
        if launch.given_nodes_file != today.given_nodes_file:
            keys.add("IMEX_NODE_CONFIG_FILE")
        cause = f"IMEX runs with another {listed(sorted(keys))} than is configured now"
        fix = "it applies at IMEX's next start; undo it, or restart imexd once no job uses the node"
        return [Problem("config-differs", cause, fix)] if keys else []

    def _reload_config(self, *, force: bool) -> None:
        """A corrected config ends a crash loop. With a faulty one, the last good one stays."""
        signature = self._machine.signature(str(self._settings.config or imex_config.DEFAULT_PATH))
        if force or signature != self._config_signature:
            self._config_signature = None
            with self._chore("config"):
                self._config = self._machine.load_config()
                self._problems["config"] = list(self._config.warnings)
                self._config_signature = signature
                self._post_change("config", ConfigRead(str(self._config.given_nodes_file or "")))

    def _keep_devices(self) -> None:
        self._devices_at = self._tick_within(_DEVICES_EVERY)
        self._post_change("devices", Troubled("devices", tuple(self._machine.ensure_devices())))

    def _keep_files(self, launch: Launch) -> None:
        for path, text in launch.files.items():
            in_state_folder = path.startswith(f"{self._settings.state_dir}/")
            setting = "IMEXD_STATE_DIR" if in_state_folder else "IMEXD_NODES_FILE"
            self._keep(path, text, partial(self._machine.replace, path, text, setting))

    def _keep_hosts(self, hosts: dict[str, str]) -> None:
        if hosts:
            write = partial(self._machine.write_hosts, hosts)
            self._keep(str(self._settings.hosts_file), hosts, write)

    def _tls(self, launch: Launch) -> tuple[str, ...]:
        return tuple(map(self._machine.signature, launch.tls_files))
