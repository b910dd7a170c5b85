"""A few seconds of `make simulate`."""

import pytest

from imexd.supervisor.policy import stops
from tests.simulation import episode
from tests.simulation.rack import SOURCES


# A rack of each source, and seeds that have found faults in imexd.
@pytest.mark.parametrize("seed", [*range(len(SOURCES)), 13, 21, 161, 233, 301])
def test_no_guarantee_is_broken_and_the_rack_heals(seed):
    result = episode.run(seed)
    assert not result.violation, episode.report(result)


def test_a_needless_restart_is_found_and_its_seed_replays(monkeypatch):
    monkeypatch.setattr(stops, "same_place", lambda *_: False)
    found = episode.run(0)

    assert "stopped IMEX without proof" in found.violation
    assert episode.run(0) == found
    assert 'make simulate ARGS="--seed 0' in episode.report(found)
