"""The status: what `imexd status --json` prints, and what every other report is made from."""

from enum import StrEnum
from typing import NamedTuple, TypedDict

from imexd.problem import Problem, ProblemJson

FORMAT = 1


class Phase(StrEnum):
    WAITING_FOR_FABRIC = "waiting-for-fabric"
    NO_FABRIC = "no-fabric"
    WAITING_FOR_PEERS = "waiting-for-peers"
    STARTING = "starting"
    READY = "ready"
    NOT_READY = "not-ready"
    BACKOFF = "backoff"
    STOPPING = "stopping"


class Cause(StrEnum):
    """Why a daemon ended."""

    CRASH = "crash"
    HANG = "hang"
    NODES = "nodes-changed"
    SLOT = "slot-lost"
    CLIQUE = "clique-changed"
    RECOVERY = "recovery-timeout"
    SHUTDOWN = "shutdown"

    @classmethod
    def of_restarts(cls) -> list["Cause"]:
        return [cause for cause in cls if cause is not cls.SHUTDOWN]


class FabricStatus(TypedDict):
    verdict: str
    reason: str
    healthy: bool


class DaemonStatus(TypedDict):
    pid: int | None  # as the holder sees it
    state: str | None
    version: str | None
    started_at: float | None
    nodes_digest: str | None
    restarts: dict[str, int]
    last_failure: ProblemJson | None
    import_errors: int


class PeerStatus(TypedDict):
    slot: int
    node: str
    address: str
    link: str
    link_word: str | None
    version: str | None


class SupervisorStatus(TypedDict):
    pid: int
    version: str
    restarts: int


class Incident(TypedDict):
    at: float
    ended_at: float | None
    code: str
    cause: str
    count: int  # how often it came and went between those times


class Status(TypedDict):
    v: int
    node: str
    phase: str
    ready: bool
    reason: ProblemJson
    warnings: list[ProblemJson]
    clique: str | None
    slot: int | None
    address: str | None
    addressing: str | None
    fabric: FabricStatus
    daemon: DaemonStatus
    peers: list[PeerStatus]
    time_to_ready: float | None
    supervisor: SupervisorStatus
    incidents: list[Incident]  # the oldest first
    incident_counts: dict[str, int]


class Verdicts(NamedTuple):
    status: Status
    passing: tuple[str, ...]  # the kinds of probe


def summary(status: Status) -> str:
    """What the probes print."""
    line = str(Problem(**status["reason"]))
    if not status["ready"]:
        line = f"[{status['reason']['code']}] {line}"
    if warnings := status["warnings"]:
        more = f" (and {len(warnings) - 1} more; see `imexd status`)" if warnings[1:] else ""
        line += f". Warning: {Problem(**warnings[0])}{more}"
    return line
