"""Ask a supervisor, here or over HTTP, until the gate opens or the time is up."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import cast

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import versioned
from imexd.holder import probe
from imexd.holder.wire import LONGEST_MESSAGE, at_socket_path
from imexd.peers.model import clean_address
from imexd.status import current, gate
from imexd.status.gate import Snapshot, Verdict

_PATIENCE = gate.LONGEST_HOLD + 2
_PAUSE = 0.25
_LONGEST_START_UP = 10

# Takes the milliseconds for which the caller has waited. Raises ImexdError.
Ask = Callable[[int], bytes]


def _silent(cause: str, fix: str) -> ImexdError:
    return ImexdError("no-answer", cause, fix)


def local(state_dir: Path) -> Ask:
    def ask(age: int) -> bytes:
        asked_at = time.monotonic() * 1000
        # The probe also knows of an IMEX that has just ended, and of a nodes file not yet read.
        if not (probed := probe.ask("readiness", str(state_dir)))[0]:
            raise ImexdError(*astuple(_why_not_ready(state_dir, probed[1])))
        path = state_dir / gate.SOCKET_FILE
        try:
            with socket.socket(socket.AF_UNIX) as link:
                link.settimeout(_PATIENCE - 1)
                at_socket_path(link.connect, str(path))
                link.sendall(b"%d %d\n" % (age, asked_at))
                with link.makefile("rb") as stream:
                    return stream.read(LONGEST_MESSAGE)
        except OSError as error:
            cause = f"the supervisor does not answer on {path}: {error.strerror or error}"
            raise _silent(cause, "see `imexd status`") from None

    return ask


def _why_not_ready(state_dir: Path, probed: str) -> Problem:
    if isinstance(status := current.ask(state_dir), Problem):
        return status
    if status["ready"]:
        return Problem("imex-starting", probed.removeprefix("not ready: "))
    return Problem(**status["reason"])


def remote(host: str, port: int, path: str, *, tls: bool) -> Ask:
    # Not urllib, which would send this to the proxy that a workload's variables name.
    import http.client

    def ask(age: int) -> bytes:
        kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(host, port, timeout=_PATIENCE - 1)) as connection:
                connection.request("GET", f"{path}{gate.ROUTE}?age={age}")
                response = connection.getresponse()
                if response.status == 200:
                    return response.read(LONGEST_MESSAGE)
            why = f"it answers {response.status} {response.reason}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            why = str(error) or repr(error)
        fix = "check that imexd 0.2.0 or later serves IMEXD_HTTP there, and that it can be reached"
        raise _silent(f"cannot ask {host}, port {port}: {why}", fix)

    return ask


def start_of_process() -> float:
    """Callers that were started together share a reading, however slowly they get a CPU."""
    # Running and waiting to run. Its age would also count a shell that slept before an exec.
    with contextlib.suppress(OSError):
        spent = sum(map(int, Path("/proc/self/schedstat").read_text().split()[:2])) / 1e9
        return time.monotonic() - min(spent, _LONGEST_START_UP)
    return time.monotonic()


def _briefly(work: Callable[[], None]) -> None:
    """No timeout of a socket's bounds a name lookup, or an answer that trickles."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(_PATIENCE)


def resolve(hosts: Sequence[str]) -> dict[str, list[str]]:
    addresses: dict[str, list[str]] = {}

    def look_up() -> None:
        for host in hosts:
            with contextlib.suppress(OSError, ValueError):
                found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
                addresses[host] = [clean_address(str(each[4][0])) for each in found]

    _briefly(look_up)
    return dict(addresses)


def _fetch(ask: Ask, since: float) -> bytes | Problem:
    outcome: list[bytes | Problem] = [_silent("imexd does not answer", "read its log").problem]

    def fetch() -> None:
        try:
            outcome.append(ask(int((time.monotonic() - since) * 1000)))
        except ImexdError as error:
            outcome.append(error.problem)

    _briefly(fetch)
    return outcome[-1]


def look(ask: Ask, names: Sequence[str], since: float) -> Verdict:
    """One verdict, from a reading that began after `since`."""
    if isinstance(answer := _fetch(ask, since), Problem):
        return Verdict(answer)
    snapshot = cast(Snapshot, versioned(answer, gate.FORMAT))
    try:
        return gate.judge(snapshot, names, resolve(gate.to_resolve(snapshot, names)))
    except (LookupError, TypeError, AttributeError, ValueError):
        cause = "the answer is cut off, or not one that this imexd knows"
        return Verdict(_silent(cause, "see `imexd status` on that node").problem)


def verdicts(look: Callable[[float], Verdict], since: float, deadline: float) -> Iterator[Verdict]:
    """At least one, and until one passes. A look that is under way at the deadline is finished."""
    while True:
        yield (verdict := look(since))
        if verdict.passed or time.monotonic() + _PAUSE >= deadline:
            return
        if gate.NO_READING not in verdict.missing.values():  # else that one is still to come
            since = time.monotonic()
        time.sleep(_PAUSE)
