"""The node's disk, ports and devices, as the supervisor uses them. The simulation has its own."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from imexd.common import files
from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import Settings
from imexd.holder import probe
from imexd.nvidia import devices, tools
from imexd.nvidia.imex import config, hosts, ports
from imexd.peers import saved
from imexd.process.spawn import Command


class Machine:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def signature(self, path: str) -> str:
        return probe.signature(path)

    def read(self, path: Path) -> bytes:
        with contextlib.suppress(ImexdError):
            return files.read_limited(path, files.MIB, "", "")
        return b""

    def replace(self, path: str, text: str, setting: str) -> bool:
        return files.replace(Path(path), text, setting)

    def remove(self, path: Path) -> None:
        files.remove(path)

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
        return saved.load(saved.path_for(self._settings))

    def store_saved(self, what: saved.Saved) -> None:
        saved.store(saved.path_for(self._settings), what)

    def make_room(self, config: config.Config, address: str) -> None:
        """Raises if another IMEX is in the way."""
        for host, port in config.endpoints(address):
            ports.require_free(host, port)
        config.clear_command_socket()

    def ensure_devices(self) -> list[Problem]:
        return devices.ensure(self._settings)

    def command(self, name: str, *arguments: str) -> Command:
        return tools.command(self._settings.driver_root, name, *arguments)
