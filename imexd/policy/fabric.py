"""What a series of nvidia-smi readings adds up to. One bad reading never moves a node."""

from dataclasses import dataclass
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.nvidia.fabric.verdict import Reading, Verdict, as_expected, require_fabric
from imexd.policy.seen import Seen

_READINGS_FOR_A_MOVE = 3  # so that two wrong readings, an interval apart, are not enough


class Streak(NamedTuple):
    """Readings in a row that all show the same clique, other than the node's own."""

    clique: str
    since: float
    readings: int


@dataclass(eq=False, repr=False)
class Fabric:
    """Which clique the node is in, and what nvidia-smi last said."""

    clique: str | None = None  # the one to run IMEX in
    last_clique: str | None = None  # the same, but also remembered across a container restart
    tray: int | None = None
    latest: Seen[Reading] | None = None
    streak: Streak | None = None
    bad_readings: int = 0  # in a row
    confirmed_move: Streak | None = None  # the streak that made `clique` what it is

    def take(self, reading: Reading, now: float, *, interval: float, expected: bool) -> None:
        """A move to another clique counts once every reading for `interval` has shown it."""
        if self.last_clique:
            reading = require_fabric(reading, f"it was in clique {self.last_clique}")
        reading = as_expected(reading, expected)
        self.latest = Seen(reading, now)
        good = reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)
        self.bad_readings = 0 if good else self.bad_readings + 1
        streak, self.streak = self.streak, None  # a reading that does not continue it ends it
        if not reading.clique:
            return
        if self.last_clique and reading.clique != self.last_clique:
            if not streak or streak.clique != reading.clique:
                streak = Streak(reading.clique, now, 0)
            streak = streak._replace(readings=streak.readings + 1)
            if streak.readings < _READINGS_FOR_A_MOVE or now - streak.since < interval:
                self.streak = streak
                return
            self.confirmed_move = streak
        self.clique = self.last_clique = reading.clique
        self.tray = reading.tray

    @property
    def doubt(self) -> Problem | None:
        """What to say while a move is not yet confirmed."""
        if not self.streak:
            return None
        return Problem(
            "clique-differs",
            f"nvidia-smi shows clique {self.streak.clique}, and no longer {self.last_clique}",
            "check the NVLink partition; if this lasts, IMEX is started anew in that clique",
            blocks=True,
        )
