"""Give each status to the holder, which answers the probes, and keep the files that show it."""

import contextlib
import json

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, compact
from imexd.common.settings import Settings
from imexd.common.text import listed
from imexd.holder import wire
from imexd.nvidia.imex.links import Link
from imexd.nvidia.tools import CTL
from imexd.status.current import STATUS_FILE
from imexd.status.model import Phase, Status, Verdicts, summary
from imexd.supervisor.effects.holder import HolderLink
from imexd.supervisor.effects.machine import Machine
from imexd.supervisor.policy.state import State

# Any other link is one that a daemon refuses, and `check --imex-peers` fails on.
_NOT_REFUSED = Link.CONNECTED, Link.DOWN, Link.UNREACHABLE, Link.UNKNOWN


class Reports:
    def __init__(
        self, settings: Settings, holder: HolderLink, machine: Machine, given_file: str
    ) -> None:
        self.latest: Verdicts | None = None
        self.problems: tuple[Problem, ...] = ()
        self._settings, self._holder, self._machine = settings, holder, machine
        self._given_file, self._status_path = given_file, settings.state_dir / STATUS_FILE
        self._sent: tuple[object, ...] = ()
        self._text = self._signature = ""
        self._marked: bool | None = None

    def report(self, state: State, status: Status, record: Json, *, check: bool) -> None:
        run = state.run
        refusing = [peer for peer in status["peers"] if peer["link"] not in _NOT_REFUSED]
        kinds = {
            "liveness": True,
            "startup": state.time_to_ready is not None,
            "readiness": status["ready"],
            "check": check,
            "check-peers": check and not refusing,
        }
        latest = Verdicts(status, tuple(kind for kind, passes in kinds.items() if passes))
        if (news := (latest, record, state.view.given_signature)) == self._sent:
            return
        self.latest, self._sent = latest, news
        self._mark(no_fabric=status["phase"] == Phase.NO_FABRIC)
        self._text, self._signature = json.dumps(status) + "\n", ""
        self.keep_status_file()  # first, so that whoever finds `ready` finds the rest
        refused = listed([f"{peer['node']} ({peer['link']})" for peer in refusing])
        public = {
            "about": str(run.number) if run else wire.NO_DAEMON,
            "ready": "1" * status["ready"],
            "passing": " ".join(latest.passing),
            "summary": (line := summary(status)),
            "refused": refused and f"IMEX refuses or is refused by {refused}",
            "query": self._query(run.launch.config_path) if run else "",
            "given_file": self._given_file if state.view.given_signature else "",
            "given_signature": state.view.given_signature,
            "status": self._text,
        }
        fields = {f"public.{name}": value for name, value in public.items()}
        self._holder.send("report", fields, systemd=line, record=compact(record))

    def keep_status_file(self) -> None:
        """A file that cannot be brought up to date goes: an outdated one would lie."""
        path = str(self._status_path)
        if self._machine.signature(path) == self._signature:
            return
        try:
            self._machine.replace(path, self._text, "IMEXD_STATE_DIR")
            self._signature, self.problems = self._machine.signature(path), ()
        except ImexdError as error:
            self._machine.remove(self._status_path)
            self.problems = (error.problem,)

    def _query(self, config: str) -> str:
        try:
            return "\0".join(self._machine.command(CTL, "-c", config, "-q").arguments)
        except ImexdError:
            return ""

    def _mark(self, *, no_fabric: bool) -> None:
        if no_fabric == self._marked:
            return
        self._marked = no_fabric
        if no_fabric:
            with contextlib.suppress(ImexdError):  # it serves only the old shell's probes
                self._machine.replace(str(self._settings.null_marker), "", "IMEXD_NULL_MARKER")
        else:
            self._machine.remove(self._settings.null_marker)
