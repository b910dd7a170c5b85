"""All that the supervisor knows. Only `apply` changes it."""

import math
from collections import Counter
from dataclasses import dataclass, field

from imexd.common.problem import Problem
from imexd.common.settings import USUAL_SLOTS
from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.imex.ctl import READY, Answer, Outcome
from imexd.peers.model import NAMES, NOWHERE, Candidate, Roster, View
from imexd.status.model import Cause
from imexd.supervisor.policy.events import Prepared, Question
from imexd.supervisor.policy.incidents import Incidents
from imexd.supervisor.policy.launch import Launch
from imexd.supervisor.policy.link_health import LinkHealth

_SERVING = Answer(Outcome.STATE, READY)


@dataclass
class Run:
    """One life of the daemon."""

    number: int  # the holder's count
    launch: Launch
    roster: Roster  # the latest that has the nodes file and the slot that it was started with
    started_at: float
    started_wall: float
    version: str
    given_signature: str = ""
    skips_recovery: bool = False
    pid: int | None = None

    answer: Answer | None = None  # the latest that this supervisor has had
    state: str = ""  # the last that the daemon itself gave
    state_since: float = 0
    was_ready: bool = False
    silent_since: float | None = None  # when the first of the unanswered queries was made
    silent_until: float = 0  # and when the last one ended

    told: dict[str, str] = field(default_factory=dict)  # each slot name's last real address
    tls: tuple[str, ...] = ()
    tls_changed: bool = False
    signal_wanted: bool = False
    signal_under_way: bool = False  # ordered, but a busy machine delivers it late
    signalled_at: float = -math.inf  # when it was ordered, and then by when it had arrived

    outdated_since: float | None = None  # its nodes file is no longer the clique's
    stop_cause: Cause | None = None
    stop_reason: Problem | None = None
    killed_at: float | None = None
    links: LinkHealth = field(default_factory=LinkHealth)

    @property
    def serving(self) -> bool:
        return self.answer == _SERVING

    @property
    def link_pause(self) -> float:
        """Lets a burst of changes finish. It grows with the nodes file, as the matrix does."""
        return max(1, len(self.roster.nodes) / USUAL_SLOTS)


@dataclass
class State:
    fabric: FabricHistory
    began_at: float = 0
    wall_offset: float = 0
    # Time that the supervisor did not witness counts towards no timeout.
    watching_since: float = 0
    adopted_at: float = -math.inf

    due: dict[Question, float] = field(default_factory=lambda: {Question.FABRIC: 0.0})
    asked_at: dict[Question, float] = field(default_factory=dict)  # of those under way
    fabric_retries: int = 0
    version: str = ""  # of the installed IMEX
    candidate: Candidate | None = None
    view: View = field(default_factory=View)
    nodes_changed_at: float = 0
    troubles: dict[str, tuple[Problem, ...]] = field(default_factory=dict)

    prepared: Prepared | None = None
    run: Run | None = None
    last_run: int = 0
    has_started: bool = False
    closing: bool = False
    fatal: Problem | None = None
    failure: Problem | None = None  # the last, until the daemon has been stable
    failures: int = 0
    failing_since: float | None = None
    retry_at: float = 0
    ended_by: Cause | None = None
    outage: Problem | None = None  # why the last daemon ended, until its successor is ready

    time_to_ready: float | None = None
    usable_since: float | None = None
    was_unusable: bool = False  # after having been usable
    restarts: Counter[Cause] = field(default_factory=Counter)
    supervisor_restarts: int = 0
    import_errors: int = 0
    incidents: Incidents = field(default_factory=Incidents)

    @property
    def roster(self) -> Roster | None:
        """The source's roster, once it is for the clique that the GPUs are in."""
        roster = self.view.roster
        return roster if roster and roster.clique == self.fabric.clique else None

    @property
    def skips_recovery(self) -> bool:
        return self.ended_by is Cause.RECOVERY

    def ask_by(self, question: Question, at: float) -> None:
        self.due[question] = min(at, self.due.get(question, math.inf))


def real_addresses(hosts: dict[str, str]) -> dict[str, str]:
    return {name: address for name, address in hosts.items() if address != NOWHERE}


def same_place(one: Roster, other: Roster) -> bool:
    """Only a name ties IMEX to a slot. Among addresses it finds its line by its own."""
    same_slot = one.me.slot == other.me.slot or NAMES not in (one.addressing, other.addressing)
    return same_slot and (one.clique, one.me.address) == (other.clique, other.me.address)


def same_launch(one: Roster, other: Roster) -> bool:
    return same_place(one, other) and one.nodes == other.nodes
