"""Turn each status into the files that probes read, and into what HTTP and systemd are told."""

import contextlib
import json
from pathlib import Path

from imexd import files, probe
from imexd.problem import ImexdError, Problem
from imexd.records import Json
from imexd.status import systemd
from imexd.status.folder import STATUS_FILE, StateFolder
from imexd.status.model import Phase, summary


class Reporter:
    def __init__(self, folder: StateFolder, null_marker: Path, given_file: Path | None) -> None:
        self.started_at = folder.opened_at
        self.status: Json = {}
        self.warnings: list[Problem] = []
        self._folder, self._null_marker, self._given_file = folder, null_marker, given_file
        self._passing = {"liveness"}
        self._summary = "the supervisor has not reported yet"
        self._health = ""
        self._passing_on_disk: set[str] = set()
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
        self._mark(no_fabric=status["phase"] == Phase.NO_FABRIC)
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

    def beat(self) -> None:
        self._folder.beat()
        systemd.notify("WATCHDOG=1")

    def _write(self) -> None:
        """On a full disk an outdated file goes, unless it still gives the probes' right answers."""
        self.warnings = []
        if not self._try(STATUS_FILE, json.dumps(self.status) + "\n"):
            self._folder.remove(STATUS_FILE)
        if self._try(probe.HEALTH_FILE, self._health):
            self._passing_on_disk = set(self._passing)
        elif self._passing_on_disk != self._passing:
            self._folder.remove(probe.HEALTH_FILE)
        if self.status["ready"]:
            self._try(probe.READY_FILE, "")  # last, so that its readers find the rest

    def _try(self, name: str, text: str) -> bool:
        try:
            self._folder.write(name, text)
        except ImexdError as error:
            self.warnings = self.warnings or [error.problem]
            return False
        return True

    def _mark(self, *, no_fabric: bool) -> None:
        if no_fabric and not self._marked:
            with contextlib.suppress(OSError):  # it serves only the old shell's probes
                self._null_marker.touch()
        elif self._marked and not no_fabric:
            files.remove(self._null_marker)
        self._marked = no_fabric
