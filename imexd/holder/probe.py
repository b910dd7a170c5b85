"""Answer a probe with what the holder says. Probes run every second, so this imports little."""

import _socket
import os

from imexd.holder import wire
from imexd.holder.wire import DEFAULT_STATE_DIR as DEFAULT_STATE_DIR

KINDS = ("readiness", "startup", "liveness")
# NVIDIA's `check`, which is all three probes at once, and its `check --imex-peers`.
CHECKS = ("check", "check-peers")

_PATIENCE = 3
_PASSED = {"startup": "started", "liveness": "alive"}


def answer(kind: str, state_dir: str = "") -> None:
    """Print the answer and end the process."""
    passed, line = ask(kind, state_dir or os.environ.get("IMEXD_STATE_DIR") or DEFAULT_STATE_DIR)
    try:
        os.write(1, f"{line}\n".encode(errors="replace"))
    finally:
        os._exit(0 if passed else 1)  # tearing the interpreter down takes longer than the probe


def ask(kind: str, state_dir: str) -> tuple[bool, str]:
    seen = peek(state_dir, wire.FROZEN_AFTER if kind == "liveness" else _PATIENCE)
    passed, summary = judge(kind, seen)
    return passed, phrase(kind, passed, summary)


def phrase(kind: str, passed: bool, summary: str) -> str:
    return f"{'' if passed else 'not '}{_PASSED.get(kind, 'ready')}: {summary}"


def peek(state_dir: str, patience: float = _PATIENCE, **asked: str) -> wire.Message:
    """What the holder knows. If there is none to ask, `absent` says why."""
    link, received = _socket.socket(_socket.AF_UNIX), bytearray()
    link.settimeout(patience)
    cause = f"no supervisor is running in {state_dir}"
    fix = "start `imexd run`, or set IMEXD_STATE_DIR to the folder it uses"
    try:
        wire.at_socket_path(link.connect, f"{state_dir}/{wire.SOCKET_FILE}")
        link.sendall(wire.pack({"is": "peek", **asked}))
        while chunk := link.recv(65536):
            received += chunk
            if message := wire.take(received):
                return message
    except (TimeoutError, BlockingIOError):
        cause, fix = f"imexd is frozen: its holder did not answer in {patience:g} s", "restart it"
    except PermissionError as error:
        cause, fix = f"cannot read {state_dir}: {error.strerror}", "probe as the supervisor's user"
    except OSError:
        pass
    finally:
        link.close()
    return {"absent": cause, "fix": fix}


def absence(seen: wire.Message) -> tuple[str, str] | None:
    """Why no supervisor is at work, as a cause and a fix. None if one is."""
    if "absent" in seen:
        return seen["absent"], seen.get("fix", "")
    if seen["supervisor"] == "up":
        return None
    imex = "; IMEX runs on" if seen["pid"] else ""
    if seen["supervisor"] == "frozen":
        return f"the supervisor has been frozen for {wire.FROZEN_AFTER} s{imex}", "restart it"
    if seen["last_end"]:
        # A 0.2 holder has only `last_end`, one sentence with the fix in it.
        cause = seen.get("last_cause", seen["last_end"])
        return f"the last supervisor {cause}{imex}", seen.get("last_fix", "")
    if seen["supervisor"] == "gone" and not seen["restarts_supervisor"]:
        return f"no supervisor is attached{imex}", "see why `imexd run` does not run"
    return "the supervisor has not reported yet", ""


def why_absent(seen: wire.Message) -> str:
    return ". Fix: ".join(filter(None, absence(seen) or ()))


def judge(kind: str, seen: wire.Message) -> tuple[bool, str]:
    absence = why_absent(seen)
    if "absent" in seen:
        return False, absence
    passed, summary = kind in seen.get("public.passing", "").split(), seen.get("public.summary", "")
    if kind == "liveness":
        # Failing it ends the container, so it must not be IMEX's, nor one whose holder can help.
        alive = seen["restarts_supervisor"] or seen["supervisor"] in ("up", "new")
        return bool(alive), absence or summary
    if passed and kind != "startup" and not seen["current"]:
        return False, absence or "IMEX has just been stopped, or has ended"
    if absence and kind in CHECKS:
        return passed and _answers_ready(seen.get("public.query", "")), absence
    if absence:
        return passed and kind == "startup", absence
    given_file = seen.get("public.given_file", "")
    if passed and kind == "readiness" and given_file:  # noqa: SIM102
        # A prolog writes the file and probes at once: the old daemon's READY is not for it.
        if signature(given_file) != seen["public.given_signature"]:
            return False, f"{given_file} has changed and is about to be read"
    return passed, summary if kind != "check-peers" else seen.get("public.refused") or summary


def _answers_ready(query: str) -> bool:
    """With no supervisor, `check` asks ctl itself: IMEX's liveness must not depend on it."""
    import subprocess

    try:
        done = subprocess.run(query.split("\0"), capture_output=True, timeout=2 * _PATIENCE)
    except subprocess.TimeoutExpired:
        return False
    except OSError:  # there is no IMEX to ask, or ctl cannot run, which says nothing about IMEX
        return True
    return done.returncode == 0 and b"READY" in done.stdout.split()


def signature(path: str) -> str:
    """A value that changes whenever the file does."""
    try:
        stat = os.stat(path)
    except OSError:
        return "absent"
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
