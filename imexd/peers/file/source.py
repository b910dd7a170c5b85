"""The peer source for a given nodes file. It needs no cluster."""

from collections.abc import Callable
from pathlib import Path

from imexd.common.problem import ImexdError, Problem
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.holder.probe import signature
from imexd.peers.file import nodes_file
from imexd.peers.model import GIVEN, Candidate, Member, Roster, View

# Polled, because inotify misses changes on the shared file systems that such files live on.
_POLL = 0.5
_RETRY_BAD_FILE = 5  # a name may come to resolve, or an interface to be up


def read_roster(path: Path, settings: Settings, clique: str) -> Roster:
    nodes = nodes_file.parse(nodes_file.read(path), path)
    own, address = nodes_file.find_self(nodes, path, settings.pod_ip, settings.hosts_file)
    me = Member(list(nodes).index(own), own, address)
    peers = tuple(Member(slot, node, node) for slot, node in enumerate(nodes) if node != own)
    return Roster(clique, GIVEN, tuple(nodes), me, peers)


class FilePeers:
    def __init__(
        self,
        settings: Settings,
        path: Path,
        runtime: Runtime,
        running: Roster | None,
        changed: Callable[[View], None],
    ) -> None:
        self.view, self._runtime = View(running), runtime
        self._settings, self._path, self._changed = settings, path, changed
        self._worker = runtime.worker("reading the nodes file", self._poll, self._refuse)
        self._running = running
        self._clique = ""
        self._last_seen = ""  # the file's signature at the last poll
        self._retry_at: float | None = None

    def join(self, candidate: Candidate) -> None:
        self._clique = candidate.clique
        self._worker.start()

    def prepare(self, *, has_fabric: bool) -> None:
        """Without a fabric the file is never read."""

    def keep(self, running: Roster | None) -> None:
        self._running = running

    def set_serving(self, serving: bool) -> None:
        """There is nobody to tell."""

    def close(self, within: float) -> None:
        self._worker.stop(0)

    def _poll(self) -> float:
        before, self._last_seen = self._last_seen, signature(str(self._path))
        roster = self.view.roster
        if before != self._last_seen and (before or roster):
            return _POLL  # it may be half written: read it once it holds still
        retry = self._retry_at is not None and self._runtime.now() >= self._retry_at
        moved = roster and roster.clique != self._clique
        if retry or moved or self._last_seen != self.view.given_signature:
            self._read()
        return _POLL

    def _read(self) -> None:
        try:
            roster = read_roster(self._path, self._settings, self._clique)
        except ImexdError as error:
            self._refuse(error.problem)
            return
        held = self._running or self.view.roster
        unchanged = held and (held.clique, held.nodes) == (roster.clique, roster.nodes)
        if held and unchanged and nodes_file.can_bind(held.me.address):
            roster = held  # a name that resolves otherwise now has not moved a running IMEX
        if signature(str(self._path)) == self._last_seen:
            self.view, self._retry_at = View(roster, given_signature=self._last_seen), None
            self._changed(self.view)

    def _refuse(self, problem: Problem) -> None:
        """A running IMEX keeps its nodes. After a withdrawal, a new one waits for a good file."""
        roster = self._running or self.view.roster
        if roster and roster.clique != self._clique:
            roster = None
        stale = bool(roster) and (problem.code == nodes_file.WITHDRAWN or self.view.stale)
        self.view = View(roster, problem, (problem,) if roster else (), self._last_seen, stale)
        self._retry_at = self._runtime.now() + _RETRY_BAD_FILE
        self._changed(self.view)
