"""Keep the files around a daemon right: before its start, and while it runs."""

from collections.abc import Callable

from imexd import files
from imexd.nvidia.imex import config as imex_config
from imexd.nvidia.imex import hosts, ports, version
from imexd.nvidia.imex.config import Config
from imexd.nvidia.imex.ctl import Outcome
from imexd.peers import saved
from imexd.peers.model import Roster
from imexd.probe import signature
from imexd.problem import ImexdError, Problem
from imexd.settings import Settings
from imexd.supervisor.narrator import Narrator
from imexd.supervisor.policy.state import Node, Run


class Upkeep:
    def __init__(
        self, settings: Settings, config: Config, remembered: saved.Saved, narrator: Narrator
    ) -> None:
        self.config = config
        self._settings, self._narrator = settings, narrator
        self._saved = remembered
        self._troubles: dict[str, Problem] = {}
        self._tls: list[str] = []
        self._hosts_signature = ""

    @property
    def warnings(self) -> list[Problem]:
        return list(self._troubles.values())

    def before_start(self, roster: Roster, *, skip_recovery: bool) -> None:
        self._attempt("config", self._reload_config)
        for address, port in self.config.endpoints(roster.me.address):
            ports.require_free(address, port)
        self._write_hosts(roster)
        self._write_files(roster, skip_recovery)
        self._narrator.nodes_file(str(self.config.nodes_file), roster)
        self._narrator.addresses(roster.hosts)
        self._tls = self._tls_signatures()
        for chore in ("hosts", "tls", "files"):
            self._troubles.pop(chore, None)

    def follow_peers(self, node: Node) -> None:
        run, roster = node.run, node.roster
        if not run or not roster or roster.nodes != run.roster.nodes:
            return
        due = self._hosts_were_edited(run) or "hosts" in self._troubles or roster.hosts != run.hosts
        if due and self._attempt("hosts", lambda: self._write_hosts(roster)):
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
        if (
            run.answer and run.answer.outcome is Outcome.CTL_FAILED
        ):  # ctl fails if its files are gone
            self._attempt("files", lambda: self._write_files(run.roster, run.skips_recovery))
        else:
            self._troubles.pop("files", None)
        if (tls := self._tls_signatures()) == self._tls or "absent" in tls:
            return bool(self._troubles) or self._hosts_were_edited(run)
        self._tls = tls
        run.signal_wanted = True
        if not version.takes_signal(imex_version):
            self._troubles["tls"] = Problem(
                "tls-stale",
                "the TLS files have changed, and IMEX before 580 cannot reload them",
                "restart this pod between jobs, before the old certificate expires",
            )
        return True

    def _write_files(self, roster: Roster, skip_recovery: bool) -> None:
        """ctl reads both too, so they change only with the daemon that they describe."""
        config, lines = self.config, "".join(f"{node}\n" for node in roster.nodes)
        setting = "IMEXD_STATE_DIR" if config.given_nodes_file else "IMEXD_NODES_FILE"
        files.replace(config.nodes_file, lines, setting)
        changes = {"IMEX_WAIT_FOR_QUORUM": "NONE"} if skip_recovery else {}
        files.replace(config.path, config.render(roster.me.address, **changes), "IMEXD_STATE_DIR")

    def _write_hosts(self, roster: Roster) -> None:
        if roster.hosts:
            hosts.write(self._settings.hosts_file, roster.hosts)
            self._hosts_signature = signature(str(self._settings.hosts_file))

    def _hosts_were_edited(self, run: Run) -> bool:
        # The kubelet writes the file anew whenever any container of the pod starts.
        path = str(self._settings.hosts_file)
        return bool(run.hosts) and signature(path) != self._hosts_signature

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
