"""One seed: a rack forms, suffers faults that overlap, and must be whole again."""

import logging
import tempfile
import traceback
from collections import Counter
from typing import NamedTuple

import structlog

from tests.simulation.faults import FAULTS
from tests.simulation.oracle import ViolationError, require
from tests.simulation.rack import SOURCES, Rack

FAULTS_AN_EPISODE = 100
# A silent watch, a backoff, a move between cliques and a slow nvidia-smi can follow each other.
HEALS_WITHIN = 400
_KINDS_AN_EPISODE = 3, 6, 12


class Result(NamedTuple):
    seed: int
    source: str
    faults: Counter
    seconds: float
    violation: str
    trace: list[str]


def _within(rack, seconds, complaint):
    for _ in range(seconds // 5):
        if not complaint():
            return
        rack.clock.run(5)
    require(not (left := complaint()), f"after {seconds} s without faults, {left}")


def _suffer(rack, count, faults):
    """Each episode has only some kinds, at its own pace, or the frequent would hide the rare."""
    chance = rack.chance
    kinds = [each for each in FAULTS if rack.source in each.sources]
    kinds, pause = (
        chance.sample(kinds, chance.choice(_KINDS_AN_EPISODE)),
        chance.choice((1, 2, 4, 9)),
    )
    lasting, ends_at = [], 0
    for _ in range(count):
        kind, node = chance.choice(kinds), chance.choice(rack.nodes)
        faults[kind.__name__] += 1
        rack.note(f"FAULT {kind.__name__} on {node}")
        if (undo := kind(rack, node)) and kind.lasts:
            seconds = chance.uniform(*kind.lasts)
            ends_at, ended = (
                max(ends_at, rack.clock.now + seconds),
                f"END   {kind.__name__} on {node}",
            )
            rack.clock.after(
                seconds, lambda u=undo, e=ended: (rack.note(e), u(), rack.oracle.look())
            )
        elif undo:
            lasting.append(undo)
        rack.clock.run(chance.expovariate(1 / pause))
    rack.clock.run(max(0, ends_at - rack.clock.now) + 10)
    return lasting


def _play(rack, count, faults):
    oracle = rack.oracle
    _within(rack, 30, oracle.what_is_not_whole)
    lasting = _suffer(rack, count, faults)
    _within(rack, 130, oracle.what_is_hidden)
    for undo in lasting:
        undo()
    rack.note("all faults have ended")
    _within(rack, HEALS_WITHIN, oracle.what_is_not_whole)

    def what_goes_on():
        before = sum(node.writes for node in rack.nodes)
        rack.clock.run(12)
        return sum(node.writes for node in rack.nodes) > before and "the rack keeps writing"

    _within(rack, 50, what_goes_on)


def run(seed, count=FAULTS_AN_EPISODE):
    structlog.configure(
        wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL),
        cache_logger_on_first_use=True,
    )
    source, faults, violation = list(SOURCES)[seed % len(SOURCES)], Counter(), ""
    with tempfile.TemporaryDirectory(prefix="imexd-simulation-") as folder:
        rack = Rack(seed, source, 3, folder)
        try:
            _play(rack, count, faults)
        except ViolationError as error:
            violation = str(error)
        except Exception:
            violation = traceback.format_exc(-3)
    return Result(
        seed,
        source,
        faults,
        rack.clock.now - 1000,
        violation,
        list(rack.trace) if violation else [],
    )


def shortest(result):
    """The same seed with the fewest faults that still fail."""
    runs = (run(result.seed, count) for count in range(result.faults.total()))
    return next((each for each in runs if each.violation), result)


def report(result, lines=30):
    replay = f'make simulate ARGS="--seed {result.seed} --faults {result.faults.total()}"'
    head = f"Seed {result.seed} ({result.source}): {result.violation}\nReplay: {replay}"
    return "\n".join([head, *result.trace[-lines:]])
