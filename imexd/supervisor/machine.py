"""The node's files, ports and devices, as the supervisor uses them. The simulation has its own."""

import os
from collections.abc import Mapping
from functools import partial

from imexd.common.problem import Problem
from imexd.common.runtime import run_blocking
from imexd.common.settings import Settings
from imexd.nvidia import mknod, tools
from imexd.nvidia.imex import command_socket, config, hosts, ports
from imexd.peers import saved
from imexd.process.spawn import Command
from imexd.watch.keeper import Disk

_TIME_TO_READ_SAVED = 2


class Machine(Disk):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def write_hosts(self, names: Mapping[str, str]) -> bool:
        return hosts.write(self._settings.hosts_file, names)

    def load_config(self) -> config.Config:
        return config.load(self._settings)

    def unapplied_settings(self) -> list[Problem]:
        if "INVOCATION_ID" not in os.environ:  # only systemd gives us that file's variables
            return []
        from imexd.host import defaults

        return defaults.unapplied(os.environ)

    def load_saved(self) -> saved.Saved:
        """The file only spares a wait for the API server, so it is not worth a long one itself."""
        path = saved.path_for(self._settings)
        found = run_blocking({path: partial(saved.load, path)}, _TIME_TO_READ_SAVED).get(path)
        return found if isinstance(found, saved.Saved) else saved.Saved()

    def store_saved(self, what: saved.Saved) -> None:
        saved.store(saved.path_for(self._settings), what)

    def make_room(self, config: config.Config, address: str) -> None:
        """Raises if another program has IMEX's ports or its socket."""
        for host, port in config.endpoints(address):
            ports.require_free(host, port, (config.server_port, config.command_port))
        command_socket.clear(config.command_socket)

    def ensure_devices(self) -> list[Problem]:
        return mknod.ensure(self._settings)

    def command(self, name: str, *arguments: str) -> Command:
        return tools.command(self._settings, name, *arguments)
