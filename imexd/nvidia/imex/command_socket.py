"""IMEX's Unix socket, at which the DRA driver's host-managed mode asks whether IMEX is ready.

It lies in the driver root, which the GPU Operator can replace while IMEX runs. IMEX cannot bind
again without a restart, so imexd then listens there itself and relays to IMEX's command port.
"""

import contextlib
import errno
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import SocketStream

from imexd.common.problem import ImexdError, Problem
from imexd.nvidia.imex import config

_CHECK_EVERY = 1
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def clear(path: str) -> None:
    """Make way for IMEX's socket, if it has one. IMEX may not replace a stale one itself."""
    try:
        if path and not _vacate(path):
            fix = "stop the IMEX that imexd does not supervise; imexd starts once it is gone"
            raise ImexdError("imex-in-use", f"another IMEX listens on {path}", fix)
    except OSError as error:
        cause = f"IMEX cannot have its socket at {path}: {error.strerror or error}"
        fix = f"point {config.SOCKET} at a free name of up to 107 bytes in a writable folder"
        raise ImexdError("unwritable", cause, fix) from None


async def keep_reachable(config_text: str, report: Callable[[tuple[Problem, ...]], None]) -> None:
    """Run this from IMEX's first answer until it ends, with the config that it was started with."""
    values = config.parse(config_text.encode(errors="surrogateescape"), Path())
    if not (path := values.get(config.SOCKET)):
        return
    host = values["IMEX_CMD_BIND_INTERFACE_IP"]
    relay = partial(_relay, _LOOPBACK.get(host, host), int(values["IMEX_CMD_PORT"]))
    while True:
        try:
            lost = await anyio.to_thread.run_sync(_vacate, path, abandon_on_cancel=True)
            listener = await anyio.create_unix_listener(path) if lost else None
            report(())
            async with listener or contextlib.nullcontext(), anyio.create_task_group() as tasks:
                if listener:
                    tasks.start_soon(listener.serve, relay)
                while await anyio.Path(path).is_socket():  # noqa: ASYNC110
                    await anyio.sleep(_CHECK_EVERY)
                tasks.cancel_scope.cancel()
        except* OSError as errors:
            cause = f"IMEX's socket {path} is lost, so new claims wait: {errors.exceptions[0]}"
            fix = "make its folder writable; imexd then restores it, and IMEX runs on"
            report((Problem("socket-lost", cause, fix, blocks=True),))
            await anyio.sleep(_CHECK_EVERY)


def _vacate(path: str) -> bool:
    """Make the folder, and remove a stale socket. False if a process listens there."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except FileNotFoundError:
            return True
        except ConnectionRefusedError:
            if not Path(path).is_socket():
                raise FileExistsError(errno.EEXIST, "another file is in its place") from None
            Path(path).unlink()
            return True
    return False


async def _relay(host: str, port: int, client: SocketStream) -> None:
    async def forward(source: SocketStream, target: SocketStream) -> None:
        with contextlib.suppress(anyio.BrokenResourceError):
            async for chunk in source:
                await target.send(chunk)
        tasks.cancel_scope.cancel()

    async with client:
        with contextlib.suppress(OSError):  # the client sees IMEX's absence as a closed connection
            async with (
                await anyio.connect_tcp(host, port) as imex,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(forward, client, imex)
                tasks.start_soon(forward, imex, client)
