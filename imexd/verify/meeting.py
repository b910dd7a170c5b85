"""The ranks meet at rank 0, which leads each attempt and tells all of them the result."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

import anyio
from anyio.abc import SocketListener, SocketStream, TaskGroup

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, field
from imexd.common.settings import Settings
from imexd.common.text import listed, one_line
from imexd.peers.model import is_loopback
from imexd.verify import blame
from imexd.verify.blame import Fault, Findings
from imexd.verify.job import Job
from imexd.verify.link import LONG_MESSAGE, Link, LinkError
from imexd.verify.rank import Rank, buffers_in

VERSION = 1
SHORTEST_STEP, LONGEST_STEP = 10, 30  # how long CUDA may be silent: half the timeout, within these
_SECONDS_AN_IMPORT = 0.2  # 35 to 100 ms have been reported
_SLACK = 10  # for a reply to arrive, after a step's own deadline
_PAUSE = 2  # between attempts; long enough for a heartbeat to find a broken connection
_HEARTBEAT = 1
_REDIAL = 0.25


@dataclass
class _Member:
    node: str
    link: Link | Rank  # the leader asks its own rank directly


class Leader:
    def __init__(self, job: Job, own: Rank, timeout: float) -> None:
        self._job, self._deadline = job, anyio.current_time() + timeout
        self._step = min(max(timeout / 2, SHORTEST_STEP), LONGEST_STEP)
        self._members = {0: _Member(job.node, own)}
        self._present = dict(self._members)  # those of the current attempt
        self._arrival = anyio.Event()

    async def run(self) -> Json:
        listener = await SocketListener.from_socket(_listen(self._job)) if self._job.port else None
        # The port is closed before any rank has the result, since the job may want it next.
        async with listener or contextlib.nullcontext(), anyio.create_task_group() as tasks:
            if listener:
                tasks.start_soon(self._accept, listener, tasks)
            result = await self._try_until_settled()
            tasks.cancel_scope.cancel()
        async with anyio.create_task_group() as tasks:
            for member in self._members.values():
                if isinstance(member.link, Link):
                    tasks.start_soon(_say_last, member.link, {"result": result})
        return result

    async def _try_until_settled(self) -> Json:
        said: list[Problem] = []
        while True:
            with anyio.CancelScope(deadline=self._deadline):
                while len(self._members) < self._job.size:
                    await self._arrival.wait()
                    self._arrival = anyio.Event()
            ranks = await self._attempt()
            problems = blame.explain(ranks, self._job.size)
            is_final = any(problem.code in blame.FINAL for problem in problems)
            if not problems or is_final or anyio.current_time() + _PAUSE >= self._deadline:
                nodes = [{"rank": r.rank, "node": r.node, "clique": r.clique} for r in ranks]
                return _result(nodes, problems)
            for problem in (each for each in problems if each not in said):
                print(f"retrying: {listed(list(problem.nodes))}: {problem.cause}", file=sys.stderr)
            said = problems
            await anyio.sleep(_PAUSE)

    async def _attempt(self) -> list[Findings]:
        self._present = dict(sorted(self._members.items()))
        ranks = {rank: Findings(rank, each.node) for rank, each in self._present.items()}
        exports: dict[int, Json] = {}

        def exported(found: Findings, reply: Json) -> None:
            _read_export(found, reply)
            if not found.fault:
                exports[found.rank] = {"rank": found.rank, "buffers": buffers_in(reply)}
                if not exports[found.rank]["buffers"]:
                    raise LinkError

        def to_import(rank: int) -> Json:
            # Each starts with its neighbour. A rank that is alone imports its own buffers.
            order = sorted(exports, key=lambda other: (other <= rank, other))[:-1] or [rank]
            return {"do": "import", "exports": [exports[other] for other in order]}

        def imported(found: Findings, reply: Json) -> None:
            faults = {field(each, "rank", -1): _fault(each) for each in field(reply, "faults", [])}
            found.imports = {rank: fault for rank, fault in faults.items() if fault}

        def released(found: Findings, reply: Json) -> None:
            found.fault = _fault(reply)

        await self._ask_all(list(ranks.values()), lambda _: {"do": "export"}, exported, 2)
        exporters = [ranks[rank] for rank in exports if not ranks[rank].left]
        importing = _SECONDS_AN_IMPORT * sum(len(each["buffers"]) for each in exports.values())
        await self._ask_all(exporters, to_import, imported, 1 + importing / self._step)
        await self._ask_all(exporters, lambda _: {"do": "release"}, released, 1)
        return list(ranks.values())

    async def _ask_all(
        self,
        ranks: list[Findings],
        request_for: Callable[[int], Json],
        record: Callable[[Findings, Json], None],
        steps: float,
    ) -> None:
        within = self._step * steps

        async def ask(found: Findings) -> None:
            link = self._present[found.rank].link
            try:
                request = request_for(found.rank) | {"within": round(within)}
                record(found, await link.ask(request, within + _SLACK * isinstance(link, Link)))
            except LinkError:
                found.left = True
                if isinstance(link, Link):
                    await link.stream.aclose()

        async with anyio.create_task_group() as tasks:
            for found in ranks:
                if not found.left:
                    tasks.start_soon(ask, found)

    async def _accept(self, listener: SocketListener, tasks: TaskGroup) -> None:
        while True:
            try:
                tasks.start_soon(self._admit, await listener.accept())
            except OSError:  # out of file descriptors, until silent strangers have been dropped
                await anyio.sleep(_REDIAL)

    async def _admit(self, stream: SocketStream) -> None:
        """Keeps a rank in `_members` for as long as its connection works."""
        link, job = Link(stream), self._job
        with contextlib.suppress(LinkError):
            hello = await link.receive(_SLACK)
            rank = field(hello, "rank", 0)
            if any(hello.get(key) != value for key, value in _identity(job).items()):
                await link.send({"refused": f"it leads another job, of {job.size} ranks"})
            elif rank in self._members or not 0 < rank < job.size:
                await link.send({"refused": f"it already has a rank {rank}"})
            else:
                self._members[rank] = _Member(one_line(field(hello, "node", ""), 253), link)
                self._arrival.set()
                with contextlib.suppress(LinkError):
                    while True:
                        await link.send({})  # tells the rank that the leader still lives
                        await anyio.sleep(_HEARTBEAT)
                del self._members[rank]
        await stream.aclose()


async def take_part(job: Job, settings: Settings, within: float) -> Json:
    own = Rank(settings)
    try:
        return await (_follow(job, own, within) if job.rank else Leader(job, own, within).run())
    finally:
        await own.end_child()


async def _follow(job: Job, own: Rank, within: float) -> Json:
    """Once the leader has let this rank in, the leader's timeout counts."""
    deadline, why = anyio.current_time() + within, "never came"
    while True:
        try:
            with anyio.fail_after(max(min(deadline - anyio.current_time(), 5), 1)):
                stream = await anyio.connect_tcp(job.host, job.port)
            async with stream:
                link = Link(stream, LONG_MESSAGE)
                await link.send(_identity(job) | {"rank": job.rank, "node": job.node})
                while not (message := await link.receive(_SLACK)).keys() & {"result", "refused"}:
                    if "do" in message:
                        seconds = min(field(message, "within", 0), 3600)
                        await link.send(await own.ask(message, seconds))
            if "result" in message:
                return _read_result(message)
            why = f"refused this rank: {field(message, 'refused', '')}"
        except LinkError:
            why = "stopped answering, or is not `imexd verify`"
        except (OSError, UnicodeError) as error:
            if isinstance(error, socket.gaierror | UnicodeError):
                why = "has a name that does not resolve"
        await own.end_child()
        if anyio.current_time() >= deadline:
            return _result([], [blame.never_came([0], f"at {job.host}:{job.port} {why}")])
        await anyio.sleep(_REDIAL)


def _identity(job: Job) -> Json:
    return {"imexd-verify": VERSION, "job": job.name, "size": job.size}


def _listen(job: Job) -> socket.socket:
    """On every interface: the leader's name may mean another address here than on other nodes."""
    host = job.host if is_loopback(job.host) else "::" if socket.has_dualstack_ipv6() else ""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, job.port), family=family, backlog=1024, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        cause = f"rank 0 cannot listen on port {job.port}: {os.strerror(error.errno or 0)}"
        fix = "run it before the job's own launcher, or give every rank another --leader HOST:PORT"
        raise ImexdError("leader-port", cause, fix) from None


async def _say_last(link: Link, message: Json) -> None:
    with contextlib.suppress(LinkError):
        await link.send(message)
    await link.stream.aclose()


def _fault(reply: object) -> Fault | None:
    call, error = (one_line(field(reply, key, ""), 80) for key in Fault._fields)
    return Fault(call, error) if error else None


def _read_problem(sent: object) -> Problem:
    code, cause, fix = (field(sent, key, "") for key in ("code", "cause", "fix"))
    nodes = (one_line(str(node), 253) for node in field(sent, "nodes", []))
    return Problem(one_line(code, 40), cause, fix, tuple(nodes))


def _read_export(found: Findings, reply: Json) -> None:
    found.clique = one_line(field(reply, "clique", ""), 80) or None
    found.has_no_fabric = reply.get("fabric") == "no-fabric"
    found.channels = one_line(field(reply, "channels", ""))
    found.fabric_problem = _read_problem(reply["problem"]) if "problem" in reply else None
    found.fault = _fault(reply)


def _result(nodes: list[Json], problems: list[Problem]) -> Json:
    shown = [{**problem.as_json(), "nodes": list(problem.nodes)} for problem in problems]
    return {"passed": not problems, "nodes": nodes, "problems": shown}


def _read_result(message: Json) -> Json:
    nodes = [
        {
            "rank": field(node, "rank", 0),
            "node": one_line(field(node, "node", ""), 253),
            "clique": one_line(field(node, "clique", ""), 80) or None,
        }
        for node in field(message, "result.nodes", [])
    ]
    result = _result(nodes, list(map(_read_problem, field(message, "result.problems", []))))
    if result != message["result"] or not nodes:
        raise LinkError
    return result
