"""The vocabulary of the status document, and its one-line summary."""

from enum import StrEnum

from imexd.problem import Problem
from imexd.records import Json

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


def summary(status: Json) -> str:
    """What the probes print."""
    line = str(Problem(**status["reason"]))
    if not status["ready"]:
        line = f"[{status['reason']['code']}] {line}"
    if warnings := status["warnings"]:
        more = f" (and {len(warnings) - 1} more; see `imexd status`)" if warnings[1:] else ""
        line += f". Warning: {Problem(**warnings[0])}{more}"
    return line
