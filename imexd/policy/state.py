"""All that the supervisor knows. Only the events in events/ change it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.settings import USUAL_SLOTS, Settings
from imexd.nvidia.fabric.verdict import Reading
from imexd.nvidia.imex import links
from imexd.nvidia.imex.ctl import READY
from imexd.nvidia.imex.links import LinkReadings
from imexd.peers.model import GIVEN, NAMES, Candidate, Roster, View
from imexd.policy.answers import Answers
from imexd.policy.fabric import Fabric
from imexd.policy.incidents import Incidents
from imexd.policy.link_health import LinkHealth
from imexd.policy.seen import Seen, fresh
from imexd.status.model import Cause

# The seconds between readings on a healthy node.
STATE_INTERVAL, LINK_INTERVAL = 4, 16
LEEWAY = 1  # how late the loop may be without anything being wrong


class Question(Enum):
    """Work that takes time. Each is under way at most once, and ends in one event."""

    FABRIC = auto()  # nvidia-smi, for the clique and the GPUs' health
    JOBS = auto()  # nvidia-smi, for whether a job is on the GPUs
    VERSION = auto()  # nvidia-imex --version
    STATE = auto()  # nvidia-imex-ctl -q
    SILENCE = auto()  # why that gets no answer
    LINKS = auto()  # nvidia-imex-ctl -N -j
    GIVEN_FILE = auto()  # whether the operator's nodes file has changed
    LAUNCH = auto()  # write the files for a start


ABOUT_THE_NODE = Question.FABRIC, Question.VERSION  # the others are about one life of IMEX


@dataclass(frozen=True, eq=False)
class Call:
    """One asking of a question. Its reply is ignored unless it is still in `State.calls`."""

    question: Question
    at: float


class Launch(NamedTuple):
    """What one life of IMEX was started with. It stays as it is, whatever is configured later."""

    config_path: str
    closed_port_config_path: str  # a config that points ctl at a port where nobody listens
    command_port: int
    files: dict[str, str]  # path -> text, of the files that IMEX and ctl read
    shared_files: dict[str, str]  # copies of them where NVIDIA's driver would put its own
    tls_files: list[str]
    terms: dict[str, str]  # the config keys on which a clique must agree
    given_nodes_file: str  # the operator's, with IMEXD_PEERS=file


class Preparation(NamedTuple):
    """A start whose files have been written."""

    roster: Roster
    launch: Launch
    tls: tuple[str, ...]
    arguments: list[str]
    environment: dict[str, str]


@dataclass(eq=False, repr=False)
class Run:
    """One life of IMEX."""

    number: int  # tells it from other lives; the holder's count of its starts
    launch: Launch
    roster: Roster  # the members, as of the last view that fitted its nodes file and slot
    started_at: float
    started_wall: float
    version: str
    given_signature: str = ""  # of the given nodes file, when it last had those members
    skips_recovery: bool = False
    pid: int | None = None

    answers: Answers = field(default_factory=Answers)
    was_ready: bool = False
    links: LinkHealth = field(default_factory=LinkHealth)

    # SIGUSR1 makes IMEX look up its peers' names and read its TLS files again.
    told: dict[str, str] = field(default_factory=dict)  # slot name -> the address that IMEX knows
    tls: tuple[str, ...] = ()  # the signatures of its TLS files
    tls_changed: bool = False
    signal_wanted: bool = False
    signal_under_way: bool = False  # sent, but a busy machine delivers it late
    signalled_at: float = -math.inf  # when it was sent; later, by when it had surely arrived

    outdated_since: float | None = None  # from when the clique has wanted another nodes file
    jobs: Seen[bool | None] | None = None  # whether a job is on the GPUs; read only for a restart
    waiting_for_job_since: float | None = None  # on the wall clock
    stop_cause: Cause | None = None
    stop_reason: Problem | None = None
    killed_at: float | None = None

    @property
    def link_pause(self) -> float:
        """1 s, or more for a large nodes file. Times between link readings are multiples of it."""
        return max(1, len(self.roster.nodes) / USUAL_SLOTS)

    @property
    def links_max_age(self) -> float:
        return LINK_INTERVAL * self.link_pause + links.TIMEOUT + LEEWAY


@dataclass(eq=False, repr=False)
class State:
    """Times are seconds on the monotonic clock, unless they say otherwise."""

    settings: Settings
    now: float = 0
    wall: float = 0  # the same moment on the wall clock
    began_at: float = 0  # of the first supervisor under this holder
    observing: bool = False  # `imexd observe`: something else starts and stops IMEX
    taken_over_at: float = -math.inf  # when this one took over from an earlier one

    due: dict[Question, float] = field(default_factory=lambda: dict.fromkeys(ABOUT_THE_NODE, 0.0))
    calls: dict[Question, Call] = field(default_factory=dict)  # those under way

    fabric: Fabric = field(default_factory=Fabric)
    version: str = ""  # of the installed IMEX
    version_read_at: float = -math.inf
    candidate: Candidate | None = None  # how this node applies for a slot
    view: View = field(default_factory=View)  # what the peer source last reported
    nodes_changed_at: float = 0
    configured_nodes_file: str = ""  # the given nodes file that the config names today
    given_file_seen: Seen[str] | None = None  # its signature, looked at apart from the source
    asked_for_fresh_at: float = -math.inf  # `imexd wait` needs readings that began after this
    troubles: dict[str, tuple[Problem, ...]] = field(default_factory=dict)  # by who reports them

    prepared: Preparation | None = None
    run: Run | None = None
    last_run: int = 0
    has_started: bool = False
    closing: bool = False  # the holder has been told to stop
    holder_lost: bool = False
    fatal: Problem | None = None
    why_not_found: Problem | None = None  # while observing, once a look has found no IMEX

    # An exit and that run's `given_signature`, until we know whether a Slurm epilog caused it.
    unexplained_exit: tuple[Problem, str] | None = None
    ended_by: Cause | None = None  # counted as a restart once the next run begins
    outage: Problem | None = None  # why the last run ended, until the next is ready
    failure: Problem | None = None  # the last crash or failed start, until a run has been stable
    failures: int = 0
    failing_since: float | None = None
    retry_at: float = 0

    time_to_ready: float | None = None
    usable_since: float | None = None
    was_unusable: bool = False  # after having been usable
    restarts: Counter[Cause] = field(default_factory=Counter)
    supervisor_restarts: int = 0
    import_errors: int = 0
    incidents: Incidents = field(default_factory=Incidents)
    history_read: bool = False

    @property
    def roster(self) -> Roster | None:
        """The source's roster, if it is for the clique that the GPUs are in."""
        roster = self.view.roster
        return roster if roster and roster.clique == self.fabric.clique else None

    @property
    def members(self) -> Roster | None:
        """The roster to judge links by. With a given file, that is the one IMEX started from."""
        roster = self.roster
        return (
            self.run.roster if self.run and (not roster or roster.addressing == GIVEN) else roster
        )

    @property
    def given_file(self) -> str:
        """A running IMEX follows the file that it was started from, whatever the config says."""
        return self.run.launch.given_nodes_file if self.run else self.configured_nodes_file

    @property
    def given_file_is_unread(self) -> bool:
        """Whether it has changed, and the peer source has yet to say what it now holds."""
        seen = self.given_file_seen
        return bool(seen and seen.value != self.view.given_signature)

    @property
    def fabric_max_age(self) -> float:
        return self.settings.fabric_interval + self.settings.smi_timeout + LEEWAY

    @property
    def gpus(self) -> Reading | None:
        return fresh(self.fabric.latest, self.now, self.fabric_max_age)

    @property
    def answer_max_age(self) -> float:
        return STATE_INTERVAL + self.settings.ctl_timeout + LEEWAY

    @property
    def overdue_at(self) -> float:
        """When the oldest query without an answer is late."""
        since = self.run.answers.waiting_since if self.run else None
        return math.inf if since is None else since + self.settings.ctl_timeout

    @property
    def imex_state(self) -> str | None:
        if not self.run or self.overdue_at <= self.now:
            return None
        return fresh(self.run.answers.latest, self.now, self.answer_max_age)

    @property
    def serving(self) -> bool:
        return self.imex_state == READY

    @property
    def link_readings(self) -> LinkReadings | None:
        if not self.run or not self.serving:
            return None
        return fresh(self.run.links.latest, self.now, self.run.links_max_age)

    def ask_by(self, question: Question, at: float) -> None:
        self.due[question] = min(at, self.due.get(question, math.inf))


def same_launch(one: Roster, other: Roster) -> bool:
    """Whether an IMEX that was started for one of them also serves the other."""
    # With addresses in its nodes file, IMEX finds its own line, so the slot does not matter.
    if NAMES in (one.addressing, other.addressing) and one.me.slot != other.me.slot:
        return False
    return (one.clique, one.me.address, one.nodes) == (other.clique, other.me.address, other.nodes)
