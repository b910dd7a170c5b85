"""Judges each stop of IMEX and each green answer against the truth, as it happens.

Two promises: no job that was let in loses its IMEX to imexd, and nothing is green while a job would
fail. imexd needs time to notice, so each has the delays below. Every excuse expires.
"""

import itertools
import math
import signal
from collections import defaultdict
from typing import NamedTuple

from tests.simulation import truth
from tests.simulation.node import WRONG_CLIQUE

HANG_TIMEOUT, RECOVERY_TIMEOUT, GIVE_UP_AFTER = 30, 60, 300
API_RECOVERY = 65  # from the API server's return: a backoff for the write, and one for the list


class Delay(NamedTuple):
    """Seconds in a row, with none of these blind spots on this node or on any in the rack."""

    seconds: float
    here: tuple[str, ...] = ("asleep",)
    anywhere: tuple[str, ...] = ()


_PEERS_KNOWN = "asleep", "API", "unwell", "nvidia-smi", "moving"
_SMI, _WRITES = ("asleep", "nvidia-smi"), ("asleep", "API")
_FEW_LINKS = Delay(50, anywhere=_PEERS_KNOWN)
_READY = [
    ("silent IMEX", Delay(8)),
    ("silent IMEX", Delay(26, ())),  # a frozen supervisor is believed for 17 s
]
# How long each kind of green may outlast the start of each trouble.
GREEN_DELAYS = {
    "the readiness probe": [
        *_READY,
        ("no IMEX", Delay(0.1, ("no fabric",))),
        ("other nodes file", Delay(0, ())),
    ],
    "the ready file": [
        *_READY,
        ("no IMEX", Delay(3, ("no fabric",))),
        ("other nodes file", Delay(2)),
    ],
    "the probe for peers": [("too few links", _FEW_LINKS)],
    "`usable`": [
        *_READY,
        ("no IMEX", Delay(1)),
        ("other nodes file", Delay(2)),
        ("sick GPU", Delay(125)),
        ("linked across cliques", Delay(130, anywhere=_PEERS_KNOWN[:-1])),
        ("too few links", _FEW_LINKS),
    ],
    "the Node's label": [
        ("no IMEX", Delay(17, _WRITES)),  # a new supervisor leaves it alone for 15 s
        ("silent IMEX", Delay(17, _WRITES)),
        ("sick GPU", Delay(125, _WRITES)),
        ("linked across cliques", Delay(130, anywhere=_PEERS_KNOWN[:-1])),
        ("too few links", _FEW_LINKS),
    ],
    "`wait`": [
        ("no IMEX", Delay(0, ())),
        ("silent IMEX", Delay(0, ())),
        ("sick GPU", Delay(125)),
    ],
}
# For `wait`, between two of the job's nodes.
PAIR_DELAYS = {
    "no link": Delay(0, ()),
    "silent peer": Delay(45, anywhere=("asleep", "unwell", "API")),  # only its own report tells
}
BETWEEN_OTHERS = Delay(0, (), anywhere=("silent IMEX",))
# How long after a restart has become due a job may still be let in, and then lose its IMEX to it.
DUE_DELAYS = {
    "other nodes file": Delay(0, ()),
    "new peer address": Delay(1, anywhere=_PEERS_KNOWN),
}
# For how long a cause that is over still justifies a stop, not counting these blind spots.
EXCUSE_DELAYS = {
    "it has been silent for the hang timeout": Delay(4, ()),
    "it has waited for the recovery timeout": Delay(0, ()),
    "it was given other nodes": Delay(3, ("asleep", "nodes file")),
    "the clique has other addresses": Delay(25, anywhere=("asleep", "API")),
    "another node was in its slot first": Delay(10, anywhere=("asleep", "API")),
}
# A restart waits up to 20 s for the file to hold still, and up to 10 s for a look at the GPUs.
APPLIED_WITHIN = Delay(32, (*_SMI, "nodes file", "unwell"))
# A move of the GPUs: an interval to see it, and one to be sure.
MOVE_DELAY = Delay(130, (*_SMI, "sick GPU"))


class ViolationError(Exception):
    pass


def require(condition, what):
    if not condition:
        raise ViolationError(what)


class Spells:
    """When each of some conditions last began, and when it last ended."""

    def __init__(self):
        self.began, self._ended = {}, {}

    def update(self, present, now):
        if present != self.began.keys():
            self._ended |= dict.fromkeys(self.began.keys() - present, now)
            self.began = {name: self.began.get(name, now) for name in sorted(present)}

    def began_at(self, name):
        """Of the oldest that lasts, among those with this name before any colon."""
        times = (at for each, at in self.began.items() if each.partition(":")[0] == name)
        return min(times, default=math.inf)

    def ended_at(self, name):
        return math.inf if name in self.began else self._ended.get(name, -math.inf)


class Oracle:
    def __init__(self, rack):
        self._rack, self._clock = rack, rack.clock
        self._spells = defaultdict(Spells)  # a pod's troubles and blind spots, or a pair's
        self._excuses = defaultdict(dict)  # IMEX -> cause -> when it last held
        self._moved_at = {}  # node -> when its GPUs last moved, as far as imexd could see
        self._first_shown = {}  # holder -> the first clique that nvidia-smi showed it, or none
        self._seated = {}  # (pod, nodes file, line) -> when it first ran there
        self._healthy_at = {}
        self._ordered_to_stop = set()
        self._tampered_at = -math.inf

    def look(self):
        """Call it whenever the world has changed."""
        rack, now = self._rack, self._clock.now
        rack.scheduler.reap()
        for pod in rack.pods():
            present = {*truth.troubles(pod), *truth.blind_spots(pod)}
            if self._first_shown.get(pod.holder) == "none":
                present.add("no fabric")
            if pod.node in self._moved_at:
                present.add("moving")
            self._spells[pod].update(present, now)
            if pod.imex:
                self._excuses[pod.imex] |= dict.fromkeys(self._causes_to_stop(pod.imex), now)
        for pair in itertools.permutations(rack.nodes, 2):
            self._spells[pair].update({truth.pair_trouble(*pair)} - {""}, now)

    def tick(self):
        """Call it every second."""
        self.look()
        self._expire_excuses()
        for pod in self._rack.pods():
            self._check_greens(pod)

    def tampered(self):
        """Somebody has changed what the API server holds, so peers may be misinformed."""
        self._tampered_at = self._clock.now

    def moved(self, node):
        self._moved_at[node] = self._clock.now

    def fabric_shown(self, pod, clique):
        if self._first_shown.get(pod.holder, "none") == "none":
            self._first_shown[pod.holder] = clique
            if clique == WRONG_CLIQUE:  # with nothing to compare, it is as if they had been there
                self.moved(pod.node)
            self.look()

    def _sees_since(self, pod, delay):
        """When the last of the delay's blind spots ended. Infinite while one lasts."""
        spots = [(pod, name) for name in delay.here]
        spots += itertools.product(self._rack.pods(), delay.anywhere)
        ends = [
            self._spells[at].ended_at(name) + API_RECOVERY * (name == "API") for at, name in spots
        ]
        if "API" in delay.here + delay.anywhere:
            ends.append(self._tampered_at + API_RECOVERY)
        return max(ends, default=-math.inf)

    def _overdue(self, pod, trouble, delay, at, of=None):
        """Whether the trouble, which still lasts, had outlasted the delay at that time."""
        began = self._spells[of or pod].began_at(trouble)
        return began + delay.seconds < at and self._sees_since(pod, delay) + delay.seconds < at

    def _check(self, pod, green, is_green, at):
        for trouble, delay in GREEN_DELAYS[green]:
            if self._overdue(pod, trouble, delay, at):
                lasted = self._clock.now - self._spells[pod].began_at(trouble)
                require(
                    not is_green(), f"{pod}: {green} is green after {lasted:.1f} s of {trouble}"
                )
                return

    def _check_greens(self, pod):
        holder, setup, now = pod.holder, self._rack.setup, self._clock.now
        if holder.runs and not setup.two_containers:
            require(holder.probe("liveness"), f"{pod} fails liveness, which would end its IMEX")
        if not self._spells[pod].began:
            return
        late = self._overdue(pod, "idle with an old file", APPLIED_WITHIN, now)
        require(not late, f"{pod} is idle, and has not applied its nodes file")
        self._check(pod, "the readiness probe", lambda: holder.probe("readiness"), now)
        self._check(pod, "the ready file", holder.ready_file_passes, now)
        self._check(pod, "`usable`", lambda: (holder.status() or {}).get("usable"), now)
        if setup.ready_when == "peers":
            self._check(pod, "the probe for peers", lambda: holder.probe("readiness"), now)
        if setup.label_node and pod.node.pods == [pod]:
            self._check(pod, "the Node's label", lambda: self._rack.is_labelled(pod.node), now)

    def wait_passed(self, pod, job):
        self.look()
        self._check(pod, "`wait`", lambda: True, job.asked_at)
        for other in [node for node in job.nodes if node is not pod.node]:
            for trouble, delay in PAIR_DELAYS.items():
                overdue = self._overdue(pod, trouble, delay, job.asked_at, (pod.node, other))
                require(not overdue, f"{pod}: `wait` is green for {other} with {trouble}")
        for pair in itertools.permutations(set(job.nodes) - {pod.node}, 2):
            overdue = self._overdue(pod, "no link", BETWEEN_OTHERS, job.asked_at, pair)
            require(not overdue, f"{pod}: `wait` is green with no link between the job's others")
        for trouble, delay in DUE_DELAYS.items():
            if self._overdue(pod, trouble, delay, job.asked_at):
                job.let_in_despite[pod.node] = trouble

    def _causes_to_stop(self, imex):
        rack, now = self._rack, self._clock.now
        silent_since = imex.silent_since if imex.hung else imex.unanswered_since
        if (imex.hung or imex.has_just_lost_its_cpu) and now - silent_since >= HANG_TIMEOUT - 1:
            yield "it has been silent for the hang timeout"
        # A limit that behaviour.md states: only the one long query can hear a slow IMEX.
        lost_at, node = imex.long_query_lost_at, imex.node
        unheard = node.imex_delay > 3 and node.ctl_hangs_on != "-c" and imex.answered_at < lost_at
        if unheard and abs(now - lost_at - HANG_TIMEOUT) <= 1:
            yield "it has been silent for the hang timeout"
        if imex.state == "WAITING_FOR_RECOVERY" and now - imex.state_since >= RECOVERY_TIMEOUT:
            yield "it has waited for the recovery timeout"
        if truth.has_other_file(imex):
            yield "it was given other nodes"
        if rack.by_address:
            addresses = [each.address for each in (*rack.nodes, *rack.pods())]
            if (
                any(address not in imex.nodes for address in addresses)
                or any(each.nodes != imex.nodes for each in rack.daemons())
                # NVIDIA's daemon drops the line of a node that joins another clique.
                or (rack.under_driver and self._moved_at)
            ):
                yield "the clique has other addresses"
        elif imex.node.given is None:
            ours = self._seated[imex.pod, imex.nodes, imex.id]
            for pod in rack.pods():
                first = self._seated.get((pod, imex.nodes, imex.id), math.inf) < ours + 2
                near = pod.node.clique == imex.node.clique or pod.node in self._moved_at
                if first and near and pod.node is not imex.node:
                    yield "another node was in its slot first"

    def _expire_excuses(self):
        now = self._clock.now
        for pod in self._rack.pods():
            excuses = self._excuses[pod.imex]
            for cause, held_at in list(excuses.items()):
                delay = EXCUSE_DELAYS[cause]
                if max(held_at, self._sees_since(pod, delay)) + delay.seconds < now:
                    del excuses[cause]
        for node, moved_at in list(self._moved_at.items()):
            sees_since = max((self._sees_since(p, MOVE_DELAY) for p in node.pods), default=moved_at)
            if max(moved_at, sees_since) + MOVE_DELAY.seconds < now:
                del self._moved_at[node]

    def start_ordered(self, pod):
        """A frozen holder may carry out an order much later, so it is the order that is judged."""
        require(pod.node.given != () or pod.node.given_is_spoilt, f"{pod} started IMEX with no job")

    def started(self, imex):
        self._rack.note(f"{imex.pod} starts IMEX, on line {imex.id} of {imex.nodes}")
        self._seated.setdefault((imex.pod, imex.nodes, imex.id), self._clock.now)
        self._healthy_at.setdefault(imex.pod, self._clock.now)
        self.look()

    def stop_ordered(self, imex, why):
        """`why` is what imexd says, which is only for the trace."""
        self.look()
        pod, jobs = imex.pod, self._rack.scheduler.jobs_on(imex.node)
        self._rack.note(f"{pod} stops IMEX: {why}")
        self._ordered_to_stop.add(imex)
        causes = {*self._excuses[imex], *["its GPUs have moved"] * (imex.node in self._moved_at)}
        if imex.state and not pod.ending:  # one that has not answered yet holds no job's memory
            victims = "".join(f", under {job}" for job in jobs[:1])
            require(causes, f"{pod} stopped IMEX for no cause{victims}")
        for job in jobs:
            if causes <= {"it was given other nodes", "the clique has other addresses"}:
                waits = self._rack.setup.restart == "when-idle"
                require(not waits, f"{pod} did not wait for the end of {job}")
                due = job.let_in_despite.get(imex.node)
                require(not due, f"{pod} let {job} in with {due}, and then stopped IMEX under it")

    def signalled(self, imex, number):
        pod = imex.pod
        if number == signal.SIGUSR1:
            imex.signals += 1
            require(
                imex.signals <= imex.new_addresses, f"{pod} bounced its links for no new address"
            )
        elif number in (signal.SIGTERM, signal.SIGKILL):
            require(imex in self._ordered_to_stop or pod.ending, f"{pod} ended IMEX unasked")

    def ended(self, imex, status):
        if imex.state and (status == 0 or self._clock.now - imex.started_at > 45) and not imex.hung:
            self._healthy_at[imex.pod] = self._clock.now

    def gave_up(self, pod):
        healthy = self._clock.now - self._healthy_at.get(pod, -math.inf)
        require(healthy >= GIVE_UP_AFTER - 10, f"{pod} gave up {healthy:.0f} s after a healthy run")
