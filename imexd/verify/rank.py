"""What a rank does when the leader asks: export buffers, import the others', and release them."""

import contextlib
import os
import re
import socket
import sys
from dataclasses import asdict

import anyio
from anyio.abc import UNIXSocketStream

from imexd.common.records import Json, field
from imexd.common.settings import Settings
from imexd.common.text import describe_exit, listed
from imexd.holder.system import Group
from imexd.nvidia import calls, devices
from imexd.process.children import open_children
from imexd.verify.link import Link, LinkError

MOST_GPUS = 64
_EXIT_PATIENCE = 3  # a killed process takes a moment to give its GPU back


class Rank:
    """Each attempt has a new child, because a context that has failed stays failed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: tuple[Group, Link] | None = None

    async def ask(self, request: Json, within: float) -> Json:
        deadline = anyio.current_time() + within
        if request.get("do") == "export":
            return await self._export(within)
        if request.get("do") == "import":
            return {"faults": await self._import(field(request, "exports", []), deadline)}
        return await self._ask_child({"do": "release"}, deadline) if self._child else {}

    async def end_child(self) -> int | None:
        """Its exit status, or None if it is stuck in the driver."""
        if not self._child:
            return None
        (process, link), self._child = self._child, None
        process.close()
        with anyio.move_on_after(_EXIT_PATIENCE, shield=True):
            await link.stream.aclose()
            while not (ended := os.waitpid(process.pid, os.WNOHANG))[0]:  # noqa: ASYNC110, ASYNC222
                await anyio.sleep(0.01)
            return os.waitstatus_to_exitcode(ended[1])
        return None

    async def _export(self, within: float) -> Json:
        await self.end_child()
        reply: Json = {"channels": _describe_channels(self._settings)}
        # nvidia-smi only explains failures, so a container may do without it.
        with anyio.move_on_after(within / 2):
            async with open_children() as children:
                reading = await calls.read_fabric(children, self._settings)
            problem = reading.warning or reading.finding
            reply |= {"clique": reading.clique, "fabric": reading.verdict.value}
            if reading.gpus and problem.blocks:
                reply["problem"] = asdict(problem)
        ours, theirs = socket.socketpair()
        with theirs:
            command = [
                sys.executable,
                "-I" if sys.flags.isolated else "-P",
                "-m",
                "imexd.verify.cuda",
            ]
            process = Group(command, os.environ, {0: theirs.fileno(), 1: 2})
        self._child = process, Link(await UNIXSocketStream.from_socket(ours))
        reply |= await self._ask_child({"do": "export"}, anyio.current_time() + within / 2)
        if "error" in reply:
            await self.end_child()
        return reply

    async def _import(self, exports: list[object], deadline: float) -> list[Json]:
        faults = []
        for export in exports:
            request = {"do": "import", "buffers": buffers_in(export)}
            if self._child and (fault := await self._ask_child(request, deadline)):
                faults.append(fault | {"rank": field(export, "rank", -1)})
        return faults

    async def _ask_child(self, request: Json, deadline: float) -> Json:
        assert self._child
        with contextlib.suppress(LinkError):
            return await self._child[1].ask(request, deadline - anyio.current_time())
        is_late = anyio.current_time() >= deadline
        status = await self.end_child()
        if is_late or status is None:
            return {"call": request["do"], "error": "hang"}
        if request["do"] == "release" and status == 0:
            return {}
        return {"call": request["do"], "error": f"its process {describe_exit(status)}"}


def buffers_in(message: object) -> list[Json]:
    """Only well-formed ones, since CUDA reads 64 bytes of a handle whatever its length."""
    found: list[Json] = [
        {key: field(each, key, empty) for key, empty in (("handle", ""), ("seed", ""))}
        | {"size": field(each, "size", 0)}
        for each in field(message, "buffers", [])[:MOST_GPUS]
    ]
    for each in found:
        texts = f"{each['handle']} {each['seed']}"
        if not re.fullmatch("[0-9a-f]{128} [0-9a-f]{16}", texts) or not 0 < each["size"] < 2**32:
            raise LinkError
    return found


def _describe_channels(settings: Settings) -> str:
    folder = devices.machine_root(settings.driver_root) / "dev" / devices.CHANNELS
    found = []
    for path in sorted(folder.glob("channel*")):
        closed = f" (which user {os.getuid()} may not open)"
        found.append(path.name + closed * (not os.access(path, os.R_OK)))
    return listed(found)
