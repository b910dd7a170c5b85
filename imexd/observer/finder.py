"""Look for the host's IMEX, at the command port that its own config names."""

import contextlib
import dataclasses
import os
from collections.abc import Callable

from imexd.common.problem import Problem
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.nvidia import devices
from imexd.nvidia.imex import config, ports
from imexd.nvidia.imex.config import Config, StockConfig
from imexd.nvidia.imex.log import DaemonLog, last_errors
from imexd.observer.log_file import LogFile
from imexd.peers.file.source import read_roster
from imexd.peers.model import Roster
from imexd.policy.events.base import Event
from imexd.policy.events.node import Troubled
from imexd.policy.events.observed import ImexFound, ImexNotFound
from imexd.policy.events.running import ImexLogged
from imexd.policy.state import Launch, State
from imexd.watch import launches
from imexd.watch.keeper import Disk, Keeper

_LOOK_EVERY, _CHANNELS_EVERY = 2, 10
_EVERY_ADDRESS = "", "0.0.0.0", "::"


class Finder(Keeper):
    """Its only files are the copies that ctl reads, in the state folder."""

    def __init__(
        self,
        settings: Settings,
        stock: StockConfig,
        state: State,
        runtime: Runtime,
        post: Callable[[Event], None],
    ) -> None:
        super().__init__("looking for IMEX", _LOOK_EVERY, state.began_at, Disk(), runtime, post)
        self._settings, self._stock, adopted = settings, stock, state.run
        self._roster: Roster | None = None
        self._found = adopted and ImexFound(adopted.number, None, adopted.launch, adopted.roster)
        self._log_file, self._log = LogFile(stock.log_file), DaemonLog()
        self._channels_at = 0.0

    def look_as(self, roster: Roster | None) -> None:
        """The roster has this node's address, at which IMEX listens."""
        if roster and roster != self._roster:
            self._roster = roster
            self._worker.start()

    def _check(self) -> None:
        if self._channels_at <= self._runtime.now():
            self._channels_at = self._tick_within(_CHANNELS_EVERY)
            problems = devices.channel_problems(self._settings)
            self._post_change("devices", Troubled("devices", tuple(problems)))
        with self._chore("IMEX"):
            if self._roster and not self._is_still_there():
                self._look(self._roster)
            for path, text in self._found.launch.files.items() if self._found else ():
                self.want_text(path, text, "IMEXD_STATE_DIR")
            self._keep_wanted()
            if self._found:
                self._post_change("IMEX", self._found)
        with self._chore("log"):
            if any(news := self._log.feed(*self._log_file.read())):
                self._post(ImexLogged(*news))

    def _is_still_there(self) -> bool:
        """Far cheaper than reading the kernel's table of sockets."""
        with contextlib.suppress(OSError):
            return bool(
                self._found and self._found.pid and os.listdir(f"/proc/{self._found.pid}/fd")
            )
        return False

    def _look(self, roster: Roster) -> None:
        if not self._found:  # the next IMEX will start with today's config
            self._stock = config.load_stock(self._settings)
        bound = self._stock.values.get("IMEX_CMD_BIND_INTERFACE_IP", "")
        address = roster.me.address if bound in _EVERY_ADDRESS else bound
        if not (listener := ports.imex_at(address, self._stock.command_port)):
            self._found = None
            self._post_change("IMEX", ImexNotFound(self._why_not_found()))
        elif not self._found or self._found.number != listener[0]:
            # Read anew: a script that writes the file restarts IMEX before the peer source looks.
            roster = read_roster(self._stock.nodes_file, self._settings, roster.clique)
            self._found = ImexFound(*listener, self._launch(roster, address), roster)
        else:
            self._found = dataclasses.replace(self._found, pid=listener[1])

    def _launch(self, roster: Roster, address: str) -> Launch:
        """ctl gets a copy of the nodes file, since IMEX ignores later edits of the real one."""
        folder, stock = self._settings.state_dir, self._stock
        nodes = folder / "nodes_in_use.cfg"
        values = {**stock.values, "IMEX_NODE_CONFIG_FILE": str(nodes), config.SOCKET: ""}
        for_ctl = Config(values, folder / "imex.cfg", nodes, stock.nodes_file)
        listening = dataclasses.replace(roster, me=roster.me._replace(address=address))
        return launches.plan(for_ctl, listening, self._settings, skip_recovery=False)

    def _why_not_found(self) -> Problem:
        cause = f"no IMEX listens on its command port, {self._stock.command_port}"
        if self._stock.values.get("IMEX_CMD_ENABLED") == "0":
            fix = f"set IMEX_CMD_ENABLED=1 in {self._stock.path}; it applies at IMEX's next start"
            return Problem("imex-absent", f"{cause}, which the config turns off", fix)
        said = "".join(f"; its last error: {e}" for e in last_errors(self._log_file.end())[-1:])
        return Problem("imex-absent", cause + said, "see `systemctl status nvidia-imex`")
