import contextlib

import pytest

from tests.simulation import episode, healing
from tests.simulation.rack import Setup


@pytest.fixture
def formed():
    """Makes a rack of this setup in which all is green. A test that fails shows its trace."""
    with contextlib.ExitStack() as racks:

        def form(*arguments, **keywords):
            rack = racks.enter_context(episode.new_rack(0, Setup(*arguments, **keywords)))
            racks.callback(lambda: print(*rack.trace, sep="\n"))
            episode.within(rack, episode.FORMS_WITHIN, healing.not_all_green)
            return rack

        yield form
