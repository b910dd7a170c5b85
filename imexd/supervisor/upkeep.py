"""Keep the files around a daemon right: before its start, and while it runs."""

from collections.abc import Callable

from imexd.base.problem import ImexdError, Problem
from imexd.base.settings import Settings
from imexd.imex import config as imex_config
from imexd.imex import launch, ports, version
from imexd.imex.config import Config
from imexd.imex.ctl import Heard
from imexd.peers import saved
from imexd.peers.model import Roster
from imexd.probe import signature
from imexd.supervisor.narrator import Narrator
from imexd.supervisor.state import Node, Run


class Upkeep:
    def __init__(
        self, settings: Settings, config: Config, remembered: saved.Saved, narrator: Narrator
    ) -> None:
        self.config = config
        self._settings, self._narrator = settings, narrator
        self._saved = remembered
        self._troubles: dict[str, Problem] = {}
        self._tls: list[str] = []

    @property
    def warnings(self) -> list[Problem]:
        return list(self._troubles.values())

    def before_start(self, roster: Roster, *, skip_recovery: bool) -> None:
        self._attempt("config", self._reload_config)
        for address, port in self.config.endpoints(roster.me.address):
            ports.require_free(address, port)
        launch.write_hosts(self._settings, roster)
        launch.write_files(self.config, roster, skip_recovery=skip_recovery)
        self._narrator.nodes_file(str(self.config.nodes_file), roster)
        self._narrator.addresses(roster.hosts)
        self._tls = self._tls_signatures()
        for chore in ("hosts", "tls", "files"):
            self._troubles.pop(chore, None)

    def follow_peers(self, node: Node, *, even_if_same: bool = False) -> None:
        run, roster = node.run, node.roster
        if not run or not roster or roster.nodes != run.roster.nodes:
            return
        due = even_if_same or "hosts" in self._troubles or roster.hosts != run.hosts
        if due and self._attempt("hosts", lambda: launch.write_hosts(self._settings, roster)):
            run.hosts_written(roster.hosts)
            self._narrator.addresses(roster.hosts)

    def remember(self, node: Node) -> None:
        if clique := node.fabric.clique:
            earlier = self._saved.roster if self._saved.clique == clique else None
            roster = node.roster if node.run else earlier
            now = saved.Saved(saved.pod_identity(self._settings), clique, roster)
            if roster is earlier and self._saved.pod_uid not in ("", now.pod_uid):
                return  # an earlier pod's map must not pass for ours
            path = saved.path_for(self._settings)
            if now != self._saved and self._attempt("saved", lambda: saved.store(path, now)):
                self._saved = now

    def tick(self, run: Run, imex_version: str) -> bool:
        """The periodic chores. Returns whether there is something to decide on."""
        if run.answer and run.answer.heard is Heard.NOTHING:  # ctl fails if its files are gone
            self._attempt(
                "files",
                lambda: launch.write_files(
                    self.config, run.roster, skip_recovery=run.skips_recovery
                ),
            )
        if (tls := self._tls_signatures()) == self._tls or "absent" in tls:
            return bool(self._troubles)
        self._tls = tls
        run.signal_wanted = True
        if not version.takes_signal(imex_version):
            self._troubles["tls"] = Problem(
                "tls-stale",
                "the TLS files have changed, and IMEX before 580 cannot reload them",
                "restart this pod between jobs, before the old certificate expires",
            )
        return True

    def _tls_signatures(self) -> list[str]:
        return [signature(path) for path in self.config.tls_files()]

    def _reload_config(self) -> None:
        """A corrected config heals a crash loop. A spoilt one must not keep IMEX down."""
        self.config = imex_config.load(self._settings)

    def _attempt(self, chore: str, work: Callable[[], None]) -> bool:
        try:
            work()
        except ImexdError as error:
            self._troubles[chore] = error.problem
            return False
        self._troubles.pop(chore, None)
        return True
