"""One seed: a rack forms, runs jobs, suffers faults that overlap, and must be whole again."""

import contextlib
import random
import tempfile
import traceback
from collections import Counter
from typing import NamedTuple

from tests.simulation import healing, product
from tests.simulation.clock import START
from tests.simulation.faults import BEARABLE, FAULTS, TO_THE_END
from tests.simulation.oracle import ViolationError, require
from tests.simulation.product import SOURCES
from tests.simulation.rack import Rack, Setup

FAULTS_AN_EPISODE = 100
# A silent watch, a backoff, a move between cliques and a slow nvidia-smi can follow each other.
HEALS_WITHIN, FORMS_WITHIN = 400, 60
_KINDS_AN_EPISODE = 3, 6, 12


class Result(NamedTuple):
    seed: int
    setup: Setup
    faults: Counter
    jobs: int
    seconds: float
    violation: str
    trace: list[str]


def setup_for(seed):
    chance, source = random.Random(f"setup {seed}"), list(SOURCES)[seed % len(SOURCES)]
    from_chart = source.startswith("pods")
    return Setup(
        source,
        two_containers=from_chart and chance.random() < 0.7,
        label_node=from_chart and chance.random() < 0.7,
        ready_when=chance.choice(("local", "local", "peers")),
        restart=chance.choice(("at-once", "when-idle")),
        spare_slots=chance.choice((0, 1)),
    )


def within(rack, seconds, complaint):
    for _ in range(seconds // 5):
        if not complaint(rack):
            return
        rack.clock.run(5)
    require(not (left := complaint(rack)), f"after {seconds} s, {left}")


def inflict(rack, kind, node):
    """Returns what ends the fault, if it lasts."""
    rack.oracle.look()  # or a trouble that has just ended would seem to last into this one
    rack.note(f"FAULT {kind} on {node}")
    undo = FAULTS[kind](rack, node)
    rack.oracle.look()

    def end():
        rack.note(f"END   {kind} on {node}")
        undo()
        rack.oracle.look()

    return undo and end


def _suffer(rack, count, faults, only):
    """Each episode has only some kinds, at its own pace, or the frequent would hide the rare."""
    chance = rack.chance
    kinds = [kind for kind in only or FAULTS if rack.setup.source in FAULTS[kind].sources]
    kinds = kinds if only else chance.sample(kinds, chance.choice(_KINDS_AN_EPISODE))
    pause = chance.choice((1, 2, 4, 9))
    lasting, ends_at = {TO_THE_END: [], BEARABLE: []}, 0
    for _ in range(count if kinds else 0):
        lasts = FAULTS[kind := chance.choice(kinds)].lasts
        faults[kind] += 1
        end = inflict(rack, kind, chance.choice(rack.nodes))
        if end and lasts in lasting:
            lasting[lasts].append(end)
        elif end:
            rack.clock.after(seconds := chance.uniform(*lasts), end)
            ends_at = max(ends_at, rack.clock.now + seconds)
        rack.clock.run(chance.expovariate(1 / pause))
    rack.clock.run(max(0, ends_at - rack.clock.now) + 10)
    return lasting


def _keeps_writing(rack):
    before = sum(node.api_writes for node in rack.nodes)
    rack.clock.run(12)
    return sum(node.api_writes for node in rack.nodes) > before and "the rack keeps writing"


def _job_is_kept_out(rack):
    job = rack.scheduler.submit(rack.nodes, 1)
    rack.clock.run(3)
    return job.started_at is None and "`wait` keeps a job off a sound rack"


def _play(rack, count, faults, only):
    within(rack, FORMS_WITHIN, healing.not_all_green)
    rack.scheduler.keep_sending()
    lasting = _suffer(rack, count, faults, only)
    rack.scheduler.sends_jobs = False
    if not lasting[BEARABLE]:
        within(rack, 130, healing.fault_untold)
    for kind, complaint in (TO_THE_END, healing.job_cannot_run), (BEARABLE, healing.not_all_green):
        for end in lasting[kind]:
            end()
        within(rack, HEALS_WITHIN, complaint)
    within(rack, 50, _job_is_kept_out)
    within(rack, 50, _keeps_writing)


@contextlib.contextmanager
def new_rack(seed, setup):
    with (
        product.joined(),
        tempfile.TemporaryDirectory(prefix="imexd-simulation-") as folder,
        contextlib.closing(Rack(seed, setup, folder)) as rack,
    ):
        yield rack


def run(seed, count=FAULTS_AN_EPISODE, only=()):
    """`only` names the kinds of fault to play, in place of the seed's own."""
    setup, faults, violation = setup_for(seed), Counter(), ""
    with new_rack(seed, setup) as rack:
        try:
            _play(rack, count, faults, only)
        except ViolationError as error:
            violation = str(error)
        except Exception:
            violation = traceback.format_exc(-3)
        rack.note(f"VIOLATION {violation}")
    jobs, seconds = rack.scheduler.jobs_started, rack.clock.now - START
    return Result(seed, setup, faults, jobs, seconds, violation, list(rack.trace) * bool(violation))


def report(result, lines=30):
    return "\n".join([f"Seed {result.seed}, {result.setup}", *result.trace[-lines:]])
