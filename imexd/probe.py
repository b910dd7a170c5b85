"""Answer a probe from the state folder, using only modules that Python has already loaded."""

import os
import time

KINDS = ("readiness", "startup", "liveness")
DEFAULT_STATE_DIR = "/run/imexd"

READY_FILE = "ready"
# Lines: format, the kinds that pass, the summary, a given nodes file and its signature.
HEALTH_FILE = "health"
HEALTH_FORMAT = "imexd-health 1"
# Locked while a supervisor lives. Holds the monotonic time at which it counts as frozen.
LOCK_FILE = "lock"
ALIVE_BYTE = 1
FROZEN_AFTER = 15

_PASSED = {"readiness": "ready", "check": "ready", "startup": "started", "liveness": "alive"}


def answer(kind: str, state_dir: str = "") -> None:
    """Print the answer and end the process."""
    passed, line = ask(kind, state_dir or os.environ.get("IMEXD_STATE_DIR") or DEFAULT_STATE_DIR)
    try:
        os.write(1, f"{line}\n".encode(errors="replace"))
    finally:
        os._exit(0 if passed else 1)  # tearing the interpreter down takes longer than the probe


def ask(kind: str, state_dir: str) -> tuple[bool, str]:
    absence = why_absent(state_dir)
    if absence:
        return False, phrase(kind, False, absence)
    try:
        with open(f"{state_dir}/{HEALTH_FILE}", "rb") as file:
            lines = file.read(65536).decode(errors="surrogateescape").split("\n")
    except OSError:
        lines = []
    if len(lines) < 5 or lines[0] != HEALTH_FORMAT:
        lines = ["", "liveness", "the supervisor has not reported yet", "", ""]
    passed, summary, given_file = kind in lines[1].split(), lines[2], lines[3]
    if passed and kind == "readiness":
        if not os.path.exists(f"{state_dir}/{READY_FILE}"):
            passed, summary = False, "the supervisor has just dropped readiness"
        elif given_file and signature(given_file) != lines[4]:
            # A prolog writes the file and probes at once: the old daemon's READY is not for it.
            passed, summary = False, f"{given_file} has changed and is about to be read"
    return passed, phrase(kind, passed, summary)


def phrase(kind: str, passed: bool, summary: str) -> str:
    return f"{'' if passed else 'not '}{_PASSED[kind]}: {summary}"


def signature(path: str) -> str:
    """A value that changes whenever the file does."""
    try:
        stat = os.stat(path)
    except OSError:
        return "absent"
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def why_absent(state_dir: str) -> str:
    """Why no supervisor is at work in this folder, or "" if one is."""
    dead = (
        f"no supervisor is running in {state_dir}. "
        "Fix: start `imexd run`, or set IMEXD_STATE_DIR to the folder it uses"
    )
    try:
        lock = os.open(f"{state_dir}/{LOCK_FILE}", os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return dead
    except OSError as error:
        return f"cannot read {state_dir}: {error.strerror}. Fix: probe as the supervisor's user"
    try:
        os.lseek(lock, ALIVE_BYTE, os.SEEK_SET)
        try:
            os.lockf(lock, os.F_TEST, 1)
        except OSError:
            frozen_at = os.pread(lock, 32, 0).strip()
        else:
            return dead
    finally:
        os.close(lock)
    if frozen_at.isdigit() and time.monotonic() * 1000 < int(frozen_at):
        return ""
    return f"the supervisor has been frozen for over {FROZEN_AFTER} s. Fix: restart it"
