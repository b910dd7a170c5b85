"""Ask a supervisor and its peers whether a job can run, until it can or the time is up."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from imexd.common.problem import ImexdError, Problem, unexpected
from imexd.common.records import Json, field, versioned
from imexd.common.runtime import run_blocking
from imexd.holder import probe
from imexd.holder.wire import at_socket_path
from imexd.peers.model import clean_address
from imexd.status import current, link_check, model
from imexd.status.link_check import Verdict
from imexd.status.nodes import NodeState, by_name, from_status, members_of, spelling, text

_PATIENCE = link_check.LONGEST_HOLD + 2
_PAUSE = 0.25
_LONGEST_START_UP = 10
_LONGEST_ANSWER = 16 * 2**20
_STALE_AFTER = 1  # seconds of name lookups, after which the status is fetched again

# Fetches the link check's answer, given the milliseconds for which the caller has waited.
Ask = Callable[[int], bytes]


def _no_answer(cause: str, fix: str) -> ImexdError:
    return ImexdError("no-answer", cause, fix)


def ask_socket(state_dir: Path, age: int) -> bytes:
    path = state_dir / link_check.SOCKET_FILE
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(_PATIENCE - 1)
            request = b"%d %d\n" % (age, time.monotonic() * 1000)
            at_socket_path(link.connect, str(path))
            link.sendall(request)
            with link.makefile("rb") as stream:
                return stream.read(_LONGEST_ANSWER)
    except OSError as error:
        cause = f"the supervisor does not answer on {path}: {error.strerror or error}"
        raise _no_answer(cause, "see `imexd status`") from None


def local(state_dir: Path) -> Ask:
    def ask(age: int) -> bytes:
        asked_at = time.monotonic()
        # The holder also knows of an IMEX that has only just ended.
        passed, summary = probe.judge("readiness", probe.peek(str(state_dir)))
        if passed:
            return ask_socket(state_dir, age + int((time.monotonic() - asked_at) * 1000))
        status = current.ask(state_dir)
        if isinstance(status, Problem):
            raise ImexdError(status.code, status.cause, status.fix)
        if status["ready"]:
            raise ImexdError("imex-starting", summary, "")
        raise ImexdError(**status["reason"])

    return ask


def _get(host: str, port: int, target: str, *, tls: bool = False) -> bytes:
    # Not urllib, which would send this to the proxy that a workload's variables name.
    import http.client

    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    try:
        with contextlib.closing(kind(host, port, timeout=_PATIENCE - 1)) as connection:
            connection.request("GET", target)
            response = connection.getresponse()
            if response.status == 200:
                return response.read(_LONGEST_ANSWER)
        why = f"it answers {response.status} {response.reason}"
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = str(error) or repr(error)
    fix = "check that imexd 0.2.0 or later serves IMEXD_HTTP there, and that it can be reached"
    raise _no_answer(f"cannot ask {host}, port {port}: {why}", fix)


def remote(host: str, port: int, path: str, *, tls: bool) -> Ask:
    return lambda age: _get(host, port, f"{path}{link_check.ROUTE}?age={age}", tls=tls)


def start_of_process() -> float:
    """So that callers that were started together share a reading, however slowly they start."""
    # The time spent running and waiting for a CPU. The process's age would also count the time
    # for which a shell slept before it exec'd this command.
    with contextlib.suppress(OSError):
        spent = sum(map(int, Path("/proc/self/schedstat").read_text().split()[:2])) / 1e9
        return time.monotonic() - min(spent, _LONGEST_START_UP)
    return time.monotonic()


def resolve(hosts: Sequence[str], deadline: float = 0) -> dict[str, list[str]]:
    """Each host's addresses, looked up side by side until the deadline, and for 4 s at least.

    A name that does not exist has none. A name is left out if no name server gave an answer.
    """

    def look_up(host: str) -> list[str]:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno == socket.EAI_AGAIN:
                raise
            return []
        return [clean_address(str(each[4][0])) for each in found]

    within = max(deadline - time.monotonic(), _PATIENCE)
    results = run_blocking({host: partial(look_up, host) for host in hosts}, within)
    return {host: found for host, found in results.items() if isinstance(found, list)}


def fetch(ask: Ask, since: float) -> tuple[Json, bool]:
    """A status, and whether its links were read after `since`. Raises ImexdError."""
    # A socket's timeout bounds neither a name lookup nor an answer that trickles.
    calls = {"answer": lambda: ask(int((time.monotonic() - since) * 1000))}
    result = run_blocking(calls, _PATIENCE).get("answer")
    if isinstance(result, Exception):
        problem = unexpected("asking imexd", result)
        raise ImexdError(problem.code, problem.cause, problem.fix)
    if result is None:
        raise _no_answer("imexd does not answer", "read its log")
    if not (answer := link_check.read_answer(result)):
        cause = "the answer is cut off, or not one that this imexd knows"
        raise _no_answer(cause, "see `imexd status` on that node")
    return answer


def ask_peers(status: Json, peers: Sequence[NodeState], deadline: float = 0) -> list[NodeState]:
    """All members, with these peers as they describe themselves on this node's HTTP port."""
    by_slot = {peer.slot: peer for peer in peers if peer.slot is not None}
    if not (port := field(status, "http_port", 0)):
        why = "peers are asked only where imexd has IMEXD_HTTP set"
        return members_of(status, dict.fromkeys(by_slot, why))
    hosts = [peer.address for peer in peers if not clean_address(peer.address)]
    addresses = resolve(hosts, deadline)

    def ask(peer: NodeState) -> Json | None:
        for address in filter(None, addresses.get(peer.address, [clean_address(peer.address)])):
            with contextlib.suppress(ImexdError):
                theirs = versioned(_get(address, port, "/status"), model.FORMAT)
                # This node itself answers if the name resolves to a loopback address here.
                if theirs and text(theirs, "address") != text(status, "address"):
                    return theirs
        return None

    found = run_blocking({slot: partial(ask, peer) for slot, peer in by_slot.items()}, _PATIENCE)
    answers = {slot: each for slot, each in found.items() if isinstance(each, dict)}
    return members_of(status, dict.fromkeys(by_slot, f"no imexd answers on port {port}") | answers)


def look(ask: Ask, names: Sequence[str], since: float, deadline: float = 0) -> Verdict:
    """One verdict on a job on this node and those named, from links that were read after `since`.

    No `names` means every member. Name lookups may take until `deadline`.
    """
    try:
        status, fresh = fetch(ask, since)
        if problem := link_check.own_problem(status, from_status(status), all_members=not names):
            return Verdict(problem)
        members, began = members_of(status, {}), time.monotonic()
        addresses = resolve(link_check.hosts_to_resolve(members, names), deadline)
        if time.monotonic() > began + _STALE_AFTER:
            status, fresh = fetch(ask, time.monotonic())
            members = members_of(status, {})
    except ImexdError as error:
        return Verdict(error.problem)
    known = by_name(members, addresses)
    named = [node for name in names for node in known.get(spelling(name), [])] if names else members
    # A peer's own word must not stand in for a link that this node has not read.
    peers = [node for node in named if node.slot in members[0].links]
    found = link_check.check(ask_peers(status, peers, deadline), names, addresses)
    return found._replace(awaits_reading=not fresh and bool(members[1:]))


def verdicts(look: Callable[[float], Verdict], since: float, deadline: float) -> Iterator[Verdict]:
    """At least one, and until one passes. A look that is under way at the deadline is finished."""
    while True:
        yield (verdict := look(since))
        if verdict.passed or time.monotonic() + _PAUSE >= deadline:
            return
        if not verdict.awaits_reading:
            since = time.monotonic()
        time.sleep(_PAUSE)
