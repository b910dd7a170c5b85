"""All that can happen to a supervisor: what its watchers found, and what it has done itself."""

from dataclasses import dataclass
from enum import Enum, auto

from imexd.common.problem import Problem
from imexd.nvidia.fabric.verdict import Reading
from imexd.nvidia.imex.ctl import Answer
from imexd.nvidia.imex.links import LinkReadings
from imexd.peers.model import Roster, View
from imexd.status.model import Cause
from imexd.supervisor.policy.launch import Launch


class Question(Enum):
    """Work that takes time. Each is under way at most once, and ends in one event."""

    FABRIC = auto()
    VERSION = auto()
    STATE = auto()
    LINKS = auto()
    LAUNCH = auto()


@dataclass(frozen=True, slots=True)
class Woke:
    wall: float
    late: bool  # the supervisor was frozen or starved, and saw nothing meanwhile


@dataclass(frozen=True, slots=True)
class Asked:
    question: Question


@dataclass(frozen=True, slots=True)
class FabricRead:
    reading: Reading


@dataclass(frozen=True, slots=True)
class VersionRead:
    version: str | Problem


@dataclass(frozen=True, slots=True)
class ViewChanged:
    view: View


@dataclass(frozen=True, slots=True)
class Answered:
    run: int
    answer: Answer
    final: bool = True  # False: the query is late and goes on, and this is how things look


@dataclass(frozen=True, slots=True)
class LinksRead:
    run: int
    readings: LinkReadings | Problem


@dataclass(frozen=True, slots=True)
class LinksWanted:
    """Somebody is waiting for a fresh reading."""


@dataclass(frozen=True, slots=True)
class Prepared:
    roster: Roster
    launch: Launch
    tls: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class NotPrepared:
    problem: Problem


@dataclass(frozen=True, slots=True)
class GivenFileChanged:
    """No start was prepared, because the given nodes file is no longer the one that was read."""

    read_as: str


@dataclass(frozen=True, slots=True)
class FilesChecked:
    hosts: dict[str, str] | None  # what the hosts file holds; None if it could not be written
    tls: tuple[str, ...]  # the signatures of the TLS files


@dataclass(frozen=True, slots=True)
class Troubled:
    """All that is wrong with one watcher or effect just now."""

    part: str
    problems: tuple[Problem, ...]


@dataclass(frozen=True, slots=True)
class Started:
    """The prepared launch has been ordered."""


@dataclass(frozen=True, slots=True)
class Signalled:
    """SIGUSR1 has been ordered."""


@dataclass(frozen=True, slots=True)
class Stopping:
    cause: Cause
    reason: Problem


@dataclass(frozen=True, slots=True)
class HolderSaid:
    run: int
    pid: int | None
    killed: bool
    closing: bool
    supervisor_restarts: int
    ended: Problem | None  # what became of that run, if it is over
    spawned: bool = True
    job_is_over: bool = False  # its given nodes file had been emptied or changed by then


@dataclass(frozen=True, slots=True)
class DaemonSpoke:
    version: str = ""
    of_links: bool = False
    import_errors: int = 0
    last_import_error: str = ""


@dataclass(frozen=True, slots=True)
class Reported:
    ready: bool
    usable: bool
    faults: tuple[Problem, ...] | None  # None: a new supervisor cannot tell yet


Event = (
    Woke
    | Asked
    | FabricRead
    | VersionRead
    | ViewChanged
    | Answered
    | LinksRead
    | LinksWanted
    | Prepared
    | NotPrepared
    | GivenFileChanged
    | FilesChecked
    | Troubled
    | Started
    | Signalled
    | Stopping
    | HolderSaid
    | DaemonSpoke
    | Reported
)
