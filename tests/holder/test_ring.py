"""The holder keeps the end of IMEX's output in a buffer of fixed size."""

import os
import random

from imexd.holder.daemon import RING, Daemon


def test_any_stretch_of_the_latest_output_comes_back_whole():
    chance, daemon, printed = random.Random(1), Daemon(), b""
    daemon.output, writer = os.pipe()
    for _ in range(40):
        printed += (chunk := chance.randbytes(chance.randrange(1, 30_000)))
        os.write(writer, chunk)
        assert daemon.drain()
        for position in (0, chance.randrange(len(printed)), len(printed)):
            assert daemon.output_since(position) == printed[position:][-RING:]
    os.close(writer)

    assert (daemon.drain(), daemon.output) == (False, None)
    assert daemon.printed == len(printed) > 3 * RING
