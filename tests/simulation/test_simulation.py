"""A few seconds of `make simulate`."""

import pytest

from imexd.supervisor.policy.apply import node
from tests.simulation import episode
from tests.simulation.rack import SOURCES


# A rack of each source, and seeds that have found faults in imexd.
@pytest.mark.parametrize(
    "seed", [*range(len(SOURCES)), 13, 21, 161, 233, 301, 419, 445, 821, 846, 959, 2125, 2325, 4697]
)
def test_no_guarantee_is_broken_and_the_rack_heals(seed):
    result = episode.run(seed)
    assert not result.violation, episode.report(result)


def test_a_needless_restart_is_found_and_its_seed_replays(monkeypatch):
    monkeypatch.setattr(node, "same_launch", lambda one, other: one.hosts == other.hosts)
    found = next(result for result in map(episode.run, range(0, 60, 3)) if result.violation)

    assert "stopped IMEX without proof" in found.violation
    assert episode.run(found.seed) == found
    assert f"--seed {found.seed} " in episode.report(found)
