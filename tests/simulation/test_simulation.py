"""A few seconds of `make simulate`, and proof that its oracle can fail."""

import signal

import pytest

from tests.simulation import episode, healing, product
from tests.simulation.oracle import ViolationError


@pytest.mark.parametrize("seed", range(len(product.SOURCES)))
def test_no_guarantee_is_broken_and_the_rack_heals(seed):
    result = episode.run(seed, 30)
    assert not result.violation, episode.report(result)


def test_a_seed_replays():
    first, second = (episode.run(2, 10, ("job_changes", "history_stalls")) for _ in range(2))
    assert first == second


def test_an_excuse_for_a_stop_expires(formed):
    rack = formed()
    imex = rack.nodes[0].imex
    rack.oracle.moved(imex.node)
    rack.oracle.stop_ordered(imex, "as if")

    rack.clock.run(135)
    with pytest.raises(ViolationError, match="stopped IMEX for no cause"):
        rack.oracle.stop_ordered(imex, "as if")


def test_a_signal_that_nobody_ordered_is_found(formed):
    with pytest.raises(ViolationError, match="ended IMEX unasked"):
        formed().nodes[0].imex.send(signal.SIGTERM)


def test_a_probe_that_always_passes_is_found(formed):
    rack = formed()
    rack.pods()[0].holder.probe = lambda _: True
    episode.inflict(rack, "imex_hangs", rack.pods()[0].node)

    with pytest.raises(ViolationError, match=r"the readiness probe is green after 9\.0 s"):
        episode.within(rack, 20, healing.job_cannot_run)
