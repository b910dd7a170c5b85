"""Answer a probe with what the holder says. Probes run every second, so this imports little."""

import _socket
import os
import time

from imexd.holder import wire
from imexd.holder.wire import DEFAULT_STATE_DIR as DEFAULT_STATE_DIR

KINDS = ("readiness", "startup", "liveness")
# NVIDIA's `check`, which is all three probes at once, and its `check --imex-peers`.
CHECKS = ("check", "check-peers")

_PATIENCE = 3
_VALID_UNTIL = "public.valid_until"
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
    """What the holder knows. Give the result to `absence` before believing any of it."""
    deadline = time.monotonic() + patience
    while (left := deadline - time.monotonic()) > 0:
        try:
            seen = _exchange(f"{state_dir}/{wire.SOCKET_FILE}", {"is": "peek", **asked}, left)
        except (BlockingIOError, BrokenPipeError, ConnectionResetError, TimeoutError):
            time.sleep(0.05)  # its queue is full, or it dropped us to make room: it is there
        except PermissionError as error:
            cause = f"cannot read {state_dir}: {error.strerror}"
            return {"absent": cause, "fix": "probe as the supervisor's user"}
        except OSError:
            fix = (
                "start `imexd run`, or set IMEXD_STATE_DIR to the folder it uses. If something "
                "else runs IMEX here, `imexd observe --once` looks at it and changes nothing"
            )
            return {"absent": f"no supervisor is running in {state_dir}", "fix": fix}
        else:
            # A 0.2 holder passes the report's time on without looking at it.
            if seen["supervisor"] == "up":
                seen["late"] = wire.flag(float(seen.get(_VALID_UNTIL, "inf")) <= time.monotonic())
            return seen
    cause = f"imexd is frozen: its holder did not answer in {patience:g} s"
    return {"absent": cause, "fix": "restart it"}


def _exchange(path: str, question: wire.Message, timeout: float) -> wire.Message:
    link, received = _socket.socket(_socket.AF_UNIX), bytearray()
    link.settimeout(timeout)
    try:
        wire.at_socket_path(link.connect, path)
        link.sendall(wire.pack(question))
        while chunk := link.recv(65536):
            received += chunk
            if message := wire.take(received):
                return message
        raise ConnectionResetError
    finally:
        link.close()


def absence(seen: wire.Message) -> tuple[str, str] | None:
    """Why no supervisor is at work, as a cause and a fix. None if one is."""
    if "absent" in seen:
        return seen["absent"], seen.get("fix", "")
    if seen["supervisor"] == "up" and not seen.get("late"):
        return None
    imex = "; IMEX runs on" if seen["pid"] else ""
    if seen["supervisor"] == "frozen":
        return f"the supervisor has been frozen for {wire.FROZEN_AFTER} s{imex}", "restart it"
    if seen.get("late"):
        fix = "if this lasts, see whether the supervisor is paused or short of CPU"
        return f"the supervisor's last report is out of date{imex}", fix
    if seen["last_end"]:
        # A 0.2 holder has only `last_end`, one sentence with the fix in it.
        cause = seen.get("last_cause", seen["last_end"])
        return f"the last supervisor {cause}{imex}", seen.get("last_fix", "")
    if seen["supervisor"] == "gone" and not seen["restarts_supervisor"]:
        return f"no supervisor is attached{imex}", "see why `imexd run` does not run"
    return "the supervisor has not reported yet", ""


def judge(kind: str, seen: wire.Message) -> tuple[bool, str]:
    """Whether a probe of that kind passes, and the reason."""
    unsupervised = ". Fix: ".join(filter(None, absence(seen) or ()))
    if "absent" in seen:
        return False, unsupervised
    passed, summary = kind in seen.get("public.passing", "").split(), seen.get("public.summary", "")
    if kind == "liveness":
        # A failure restarts the container. If the holder is in it, that would end IMEX, and the
        # holder replaces a frozen supervisor by itself anyway.
        alive = seen["restarts_supervisor"] or seen["supervisor"] in ("up", "new")
        return bool(alive), unsupervised or summary
    if passed and kind != "startup" and not seen["current"]:
        return False, unsupervised or "IMEX has just been stopped, or has ended"
    if unsupervised and kind in CHECKS:
        return passed and _answers_ready(seen.get("public.query", "")), unsupervised
    if unsupervised:
        return passed and kind == "startup", unsupervised
    # A prolog writes the nodes file and probes at once, before the supervisor has seen it.
    given_file = passed and kind == "readiness" and seen.get("public.given_file")
    if given_file and signature(given_file) != seen["public.given_signature"]:
        return False, f"{given_file} has changed and is about to be read"
    return passed, summary if kind != "check-peers" else seen.get("public.refused") or summary


def _answers_ready(query: str) -> bool:
    """Run ctl. `check` is also a liveness probe, so it must not fail for want of a supervisor."""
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
