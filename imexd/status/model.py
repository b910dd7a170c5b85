"""The status: what `imexd status --json` prints, and what every other report is made from."""

from enum import StrEnum
from typing import NamedTuple, TypedDict

from imexd.common.problem import Problem, ProblemJson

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
    line: str | None  # its entry in the nodes file that IMEX runs with
    state: str | None  # of its IMEX, as this node's ctl shows it
    serving: bool | None  # whether it says itself that its IMEX is READY
    link_back: str | None  # its link to this node, in ctl's word
    unlinked: list[int]  # the members' slots to which its own row of the matrix has no link
    reconnecting: bool  # the link is down, but so briefly that IMEX may mend it by itself


class AbsentNode(TypedDict):
    slot: int
    node: str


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
    nodes: list[str]  # the peers that it is about; empty if it is this node's own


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
    usable: bool  # a job can run here, by status/verdict.py
    blockers: list[ProblemJson]  # those of the warnings that would make a job fail
    line: str | None  # this node's entry in the nodes file
    absent: list[AbsentNode]  # nodes that a slot is kept for, and that have no pod
    terms: dict[str, str]  # the config keys on which a clique must agree
    http_port: int | None  # of IMEXD_HTTP; on bare metal the peers are asked there too
    restart_waiting_since: float | None  # a restart is held back for a job
    observing: bool  # `imexd observe`: something else runs this IMEX


class Verdicts(NamedTuple):
    status: Status
    passing: tuple[str, ...]  # the kinds of probe that pass with it


def summary(status: Status) -> str:
    """What the probes print."""
    line = str(Problem(**status["reason"]))
    if not status["ready"]:
        line = f"[{status['reason']['code']}] {line}"
    if warnings := status["warnings"]:
        more = f" (and {len(warnings) - 1} more; see `imexd status`)" if warnings[1:] else ""
        line += f". Warning: {Problem(**warnings[0])}{more}"
    return line
