"""What a series of readings adds up to. One bad reading never moves a node."""

from dataclasses import dataclass, replace

from imexd.common.problem import Problem
from imexd.nvidia.fabric.verdict import Reading, Verdict

_NOT_READ_YET = Reading(Verdict.PENDING, Problem("fabric-unread", "waiting for nvidia-smi"))


@dataclass(frozen=True)
class FabricHistory:
    expected: bool = False  # IMEXD_EXPECT_FABRIC
    seen: str | None = None  # the last clique, perhaps from before a container restart
    clique: str | None = None  # the one to be in now
    tray: int | None = None
    reading: Reading = _NOT_READ_YET
    moving_to: str | None = None  # another clique, which has been seen but not yet confirmed
    moving_since: float | None = None

    def after(self, reading: Reading, now: float = 0, confirm_after: float = 0) -> "FabricHistory":
        """A move needs a second reading, `confirm_after` seconds or more after the first."""
        if reading.verdict is Verdict.NO_FABRIC and (self.seen or self.expected):
            why = f"it was in clique {self.seen}" if self.seen else "IMEXD_EXPECT_FABRIC is set"
            problem = Problem(
                "fabric-lost",
                f"this node has no fabric ({reading.finding.cause}), but {why}",
                "check the NVLink switches and dmesg, then reset the GPUs",
            )
            reading = replace(reading, verdict=Verdict.ERROR, finding=problem, warning=None)
        if not reading.clique:
            return replace(self, reading=reading)
        if self.clique not in (None, reading.clique):
            if self.moving_since is None or reading.clique != self.moving_to:
                return replace(self, reading=reading, moving_to=reading.clique, moving_since=now)
            if now - self.moving_since < confirm_after:
                return replace(self, reading=reading)
        return FabricHistory(self.expected, reading.clique, reading.clique, reading.tray, reading)

    @property
    def unread(self) -> bool:
        return self.reading is _NOT_READ_YET

    @property
    def settled(self) -> bool:
        """Whether the next reading can wait the full interval."""
        valid = self.reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)
        return valid and self.reading.clique == self.clique

    @property
    def warning(self) -> Problem | None:
        """What is wrong with the GPUs of a node that keeps its verdict regardless."""
        if self.clique and self.reading.clique is None:
            return self.reading.finding
        return self.reading.warning
