import os
import signal
import sys

import anyio
import pytest

from imexd.common import files
from imexd.common.problem import ImexdError
from imexd.common.settings import Settings
from imexd.nvidia import tools
from imexd.process.children import open_children
from imexd.process.spawn import Child, Command


@pytest.mark.asyncio
async def test_no_exit_status_or_output_is_lost_among_many_children():
    results = {}
    async with open_children() as children, anyio.create_task_group() as tasks:

        async def run(number):
            results[number] = await children.run(
                tools.command(Settings(), "sh", "-c", f"echo {number}; exit {number}"), within=60
            )

        for number in range(100):
            tasks.start_soon(run, number)
    assert results == {number: (number, b"%d\n" % number) for number in range(100)}


@pytest.mark.asyncio
async def test_a_child_that_ends_with_a_full_large_pipe_is_read_whole():
    """With 64 KiB pages a pipe holds 1 MiB, so a report is all written before any is read."""
    program = (
        "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 2**20); os.write(1, b'x' * 900_000)"
    )
    async with open_children() as children:
        child = children.spawn(Command([sys.executable, "-c", program], {}))
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # noqa: ASYNC222
        children.reap()
        assert await children.collect(child, within=60) == (0, b"x" * 900_000)


@pytest.mark.asyncio
async def test_endless_output_is_refused():
    async with open_children() as children:
        with pytest.raises(ImexdError, match="more than the limit of 1 MiB"):
            await children.run(tools.command(Settings(), "yes"), within=60)


@pytest.mark.asyncio
async def test_calls_that_survive_sigkill_do_not_pile_up(monkeypatch):
    survivors = []  # nothing here can really survive it, so the signal is held back
    monkeypatch.setattr(Child, "kill", lambda child: survivors.append(child.pid))
    async with open_children() as children:
        try:
            for _ in range(2):
                assert (
                    await children.run(tools.command(Settings(), "sleep", "600"), within=0.01)
                ).status is None
            with pytest.raises(ImexdError, match="2 earlier calls of sleep hang"):
                await children.run(tools.command(Settings(), "sleep", "600"), within=0.01)
        finally:
            for pid in survivors:
                os.kill(pid, signal.SIGKILL)


def test_a_reader_of_a_replaced_file_keeps_the_whole_old_one(tmp_path):
    files.replace(path := tmp_path / "nodes", "old\n", "")
    with path.open() as reader:
        files.replace(path, "new\n", "")
        assert (reader.read(), path.read_text()) == ("old\n", "new\n")
