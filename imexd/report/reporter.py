"""Turn each status into the files that probes read, and into what HTTP and systemd are told."""

import contextlib
import json
from pathlib import Path

from imexd import probe
from imexd.base import files
from imexd.base.problem import ImexdError, Problem
from imexd.base.records import Json
from imexd.report import systemd
from imexd.report.folder import STATUS_FILE, StateFolder
from imexd.report.status import Phase, summary


class Reporter:
    def __init__(self, folder: StateFolder, null_marker: Path, given_file: Path | None) -> None:
        self.started_at = folder.opened_at
        self.status: Json = {}
        self.warnings: list[Problem] = []
        self._folder, self._null_marker, self._given_file = folder, null_marker, given_file
        self._passing = {"liveness"}
        self._summary = "the supervisor has not reported yet"
        self._health = ""
        self._marked = False
        files.remove(null_marker)

    def answer(self, kind: str) -> tuple[bool, str]:
        """What `imexd probe` says, without the files."""
        passed = kind in self._passing
        return passed, probe.phrase(kind, passed, self._summary)

    def drop_readiness(self) -> None:
        if "readiness" in self._passing:
            self._passing.discard("readiness")
            self._folder.remove(probe.READY_FILE)
        self._mark(no_fabric=False)

    def report(self, status: Json, *, check: bool, given_signature: str) -> None:
        line = summary(status)
        if line != self._summary:
            systemd.notify(f"READY=1\nSTATUS={line}")
        self._summary = line
        self._passing -= {"readiness", "check"}
        self._passing |= {"readiness", "startup"} if status["ready"] else set()
        self._passing |= {"check"} if check else set()
        given = str(self._given_file) if self._given_file and given_signature else ""
        passing = " ".join(sorted(self._passing))
        health = "\n".join([probe.HEALTH_FORMAT, passing, line, given, given_signature, ""])
        if (status, health) != (self.status, self._health) or self.warnings:
            self.status, self._health = status, health
            self._write()
        self._mark(no_fabric=status["phase"] == Phase.NO_FABRIC)

    def beat(self) -> None:
        self._folder.beat()
        systemd.notify("WATCHDOG=1")

    def _write(self) -> None:
        self.warnings = []
        # `ready` comes last, so its readers find the rest. Being empty, it needs no room.
        contents = {STATUS_FILE: json.dumps(self.status) + "\n", probe.HEALTH_FILE: self._health}
        for name, text in (
            contents | ({probe.READY_FILE: ""} if self.status["ready"] else {})
        ).items():
            try:
                self._folder.write(name, text)
            except ImexdError as error:
                self._folder.remove(name)  # nothing is better than an outdated answer
                self.warnings = [error.problem]

    def _mark(self, *, no_fabric: bool) -> None:
        if no_fabric and not self._marked:
            with contextlib.suppress(OSError):  # it serves only the old shell's probes
                self._null_marker.touch()
        elif self._marked and not no_fabric:
            files.remove(self._null_marker)
        self._marked = no_fabric
