"""Keep the files and devices around IMEX as they should be. A thread does it: disks can stall."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import structlog

from imexd.common.problem import ImexdError, Problem, unexpected
from imexd.common.records import Json, compact
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.nvidia.imex import config as imex_config
from imexd.nvidia.imex.config import Config
from imexd.peers import saved
from imexd.peers.model import Roster
from imexd.supervisor.effects import launches
from imexd.supervisor.effects.machine import Machine
from imexd.supervisor.policy import events
from imexd.supervisor.policy.launch import Launch

CHECK_EVERY = 2
_DEVICES_EVERY = 10
_STALLED_AFTER = 10
_JOB = "keeping IMEX's files"

log = structlog.get_logger()


class Running(NamedTuple):
    launch: Launch
    roster: Roster
    skips_recovery: bool
    answers: bool  # so no other IMEX runs on this node, and the shared files are ours to write


class Wanted(NamedTuple):
    running: Running | None = None
    saved: "saved.Saved | None" = None
    history: Json | None = None


def history_path(settings: Settings) -> Path:
    beside = saved.path_for(settings)
    return settings.history_file or beside.with_name(beside.name.replace("saved", "history"))


class FileKeeper:
    def __init__(
        self,
        settings: Settings,
        config: Config | None,
        machine: Machine,
        runtime: Runtime,
        post: Callable[[events.Event], None],
    ) -> None:
        self._settings, self._config, self._machine = settings, config, machine
        self._runtime, self._post = runtime, post
        self._saved_path, self._history_path = (
            str(saved.path_for(settings)),
            str(history_path(settings)),
        )
        self._hosts_path = str(settings.hosts_file)
        self._wanted = Wanted()
        self._order: tuple[Roster, str, bool] | None = None
        # Path -> what we last found or put there, and its signature then.
        self._known: dict[str, tuple[object, str]] = {}
        self._problems: dict[str, list[Problem]] = {}
        self._told: dict[str, events.Event] = {}
        self._compared: object = None
        self._devices_at = 0.0
        self._busy_since: float | None = None
        self._worker = runtime.worker(_JOB, self._pass, self._crashed, self._remember)
        self._worker.start()

    def want(self, wanted: Wanted) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._worker.wake()

    def prepare(self, roster: Roster, given_signature: str, *, skip_recovery: bool) -> None:
        """Write what a start needs. Ends in one event."""
        self._wanted, self._order = (
            self._wanted._replace(running=None),
            (roster, given_signature, skip_recovery),
        )
        self._worker.wake()

    def close(self, within: float) -> None:
        self._worker.stop(within)

    def stall(self, now: float) -> tuple[Problem, ...]:
        if (since := self._busy_since) is None or now - since < _STALLED_AFTER:
            return ()
        fix = "check the disks under the state folder, the config and the hosts file"
        return (Problem("task-stalled", f"{_JOB} has been stuck for over {_STALLED_AFTER} s", fix),)

    def _pass(self) -> float:
        self._busy_since = self._runtime.now()
        try:
            if order := self._order:
                self._order = None
                self._post(self._prepare(*order))
            else:
                self._check()
        finally:
            self._busy_since = None
        return CHECK_EVERY

    def _crashed(self, problem: Problem) -> None:
        self._tell(events.Troubled("files", (problem,)))

    def _prepare(self, roster: Roster, read_as: str, skip_recovery: bool) -> events.Event:
        try:
            self._reload_config(force=True)
            if not (config := self._config):
                return events.NotPrepared(self._problems["config"][0])
            # An epilog empties the file and kills IMEX at once: the old job's peers must not start.
            if (given := config.given_nodes_file) and self._machine.signature(
                str(given)
            ) != read_as:
                return events.GivenFileChanged(read_as)
            self._keep_devices()
            self._machine.make_room(config, roster.me.address)
            launch = launches.plan(config, roster, self._settings, skip_recovery=skip_recovery)
            self._keep_hosts(roster.hosts)
            for path, text in launch.files.items():
                self._keep_file(path, text)
        except Exception as error:
            return events.NotPrepared(unexpected("preparing IMEX's start", error))
        with contextlib.suppress(ImexdError):  # the next check tries again, and says so
            for path, text in launch.shared_files.items():
                self._keep_file(path, text)
        self._told.pop("checked", None)
        return events.Prepared(roster, launch, self._tls(launch))

    def _check(self) -> None:
        running = self._wanted.running
        self._problems |= {"hosts": [], "files": []}
        if running:
            self._check_running(running)
        if self._devices_at <= self._runtime.now():
            self._keep_devices()
            with self._chore("settings"):
                self._problems["settings"] = self._machine.unapplied_settings()
        self._reload_config(force=False)
        if (running, self._config) != self._compared:
            self._compared, self._problems["drift"] = (running, self._config), self._drift(running)
        self._remember()
        self._tell(events.Troubled("files", tuple(p for ps in self._problems.values() for p in ps)))

    def _check_running(self, running: Running) -> None:
        launch, hosts = running.launch, None
        with self._chore("hosts"):
            self._keep_hosts(running.roster.hosts)
            hosts = running.roster.hosts
        self._tell(events.FilesChecked(hosts, self._tls(launch)))
        with self._chore("files"):
            for path, text in (
                launch.files | (launch.shared_files if running.answers else {})
            ).items():
                self._keep_file(path, text)

    def _drift(self, running: Running | None) -> list[Problem]:
        if not running or not self._config:
            return []
        today = launches.plan(
            self._config, running.roster, self._settings, skip_recovery=running.skips_recovery
        )
        return list(filter(None, [launches.drift(running.launch, today)]))

    def _remember(self) -> None:
        _, place, history = self._wanted
        with self._chore("saved"):
            if place:
                self._keep(self._saved_path, place, lambda: self._machine.store_saved(place))
        with self._chore("history"):
            if history:
                path, variable = self._history_path, "IMEXD_HISTORY_FILE"
                self._keep(
                    path, history, lambda: self._machine.replace(path, compact(history), variable)
                )

    def _reload_config(self, *, force: bool) -> None:
        """A corrected config heals a crash loop. A spoilt one must not keep IMEX down."""
        path = str(self._settings.config or imex_config.DEFAULT_PATH)
        signature = self._machine.signature(path)
        if force or self._known.get(path) != (None, signature):
            self._known.pop(path, None)
            with self._chore("config"):
                self._config = self._machine.load_config()
                self._problems["config"] = list(self._config.warnings)
                self._known[path] = None, signature

    def _keep_devices(self) -> None:
        self._devices_at = self._runtime.now() + _DEVICES_EVERY
        self._tell(events.Troubled("devices", tuple(self._machine.ensure_devices())))

    def _keep_file(self, path: str, text: str) -> None:
        ours = path.startswith(f"{self._settings.state_dir}/")
        variable = "IMEXD_STATE_DIR" if ours else "IMEXD_NODES_FILE"
        self._keep(path, text, lambda: self._machine.replace(path, text, variable))

    def _keep_hosts(self, hosts: dict[str, str]) -> None:
        if hosts:
            self._keep(self._hosts_path, hosts, lambda: self._machine.write_hosts(hosts))

    def _keep(self, path: str, content: object, write: Callable[[], bool | None]) -> None:
        """`write` says whether the file was other than it should be."""
        known = self._known.get(path)
        if known == (content, self._machine.signature(path)):
            return
        if write() and known and known[0] == content:
            log.warning("put back a file that somebody had changed", path=path)
        else:
            log.debug("file checked", path=path)
        self._known[path] = content, self._machine.signature(path)

    def _tls(self, launch: Launch) -> tuple[str, ...]:
        return tuple(map(self._machine.signature, launch.tls_files))

    def _tell(self, event: events.Troubled | events.FilesChecked) -> None:
        topic = event.part if isinstance(event, events.Troubled) else "checked"
        if self._told.get(topic) != event:
            self._told[topic] = event
            self._post(event)

    @contextlib.contextmanager
    def _chore(self, name: str) -> Iterator[None]:
        """One that fails is a warning, and keeps none of the others from being done."""
        self._problems[name] = []
        try:
            yield
        except Exception as error:
            self._problems[name] = [unexpected(_JOB, error)]
