"""Gather parts side by side, and stop at a deadline with whatever has come by then.

Any call can hang for good on a sick node, even a look at a file. So each part has a thread that
nobody waits for.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from imexd.common.files import MIB
from imexd.common.problem import ImexdError
from imexd.common.text import decode, describe_exit
from imexd.process.spawn import Command

LONGEST_PART = 4 * MIB
_UNFINISHED = "it did not finish in time"


class Part:
    def __init__(self) -> None:
        self.data = bytearray()
        self.flaw = _UNFINISHED  # why it is missing or incomplete
        self.process: subprocess.Popen[bytes] | None = None

    def say(self, text: str) -> None:
        self.data += text.encode(errors="replace")

    def run(self, command: Command) -> None:
        self.process = process = subprocess.Popen(
            command.arguments,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdout
        with process.stdout as output:
            while chunk := os.read(output.fileno(), 65536):
                self.data += chunk
                if len(self.data) > LONGEST_PART:
                    raise ValueError(f"it is cut off at {LONGEST_PART // MIB} MiB")
        if status := process.wait():
            self.say(f"\n[it {describe_exit(status)}]\n")

    @property
    def text(self) -> str:
        text = decode(bytes(self.data))
        return text[: text.rfind("\n") + 1] if self.flaw else text  # half a secret is not known


def read_end(path: Path) -> str:
    """A file, or the last whole lines of one that is too long."""
    with path.open("rb") as file:
        if (skipped := os.fstat(file.fileno()).st_size - LONGEST_PART) > 0:
            file.seek(skipped)
            file.readline(LONGEST_PART)
        return decode(file.read(LONGEST_PART))


class Gathering:
    def __init__(self, within: float) -> None:
        self.parts: dict[str, Part] = {}
        self._deadline = time.monotonic() + within
        self._threads: list[threading.Thread] = []

    def add(self, name: str, fill: Callable[[Part], object]) -> None:
        part = self.parts[name] = Part()

        def work() -> None:
            try:
                fill(part)
                part.flaw = ""
            except ImexdError as error:
                part.flaw = error.problem.cause
            except OSError as error:
                part.flaw = f"{error.filename or name}: {error.strerror}"
            except Exception as error:  # one part must never cost the others
                part.flaw = str(error) or repr(error)

        self._threads.append(threading.Thread(target=work, daemon=True))
        try:
            self._threads[-1].start()
        except RuntimeError as error:  # the node is out of processes
            self._threads.pop()
            part.flaw = str(error)

    def wait(self, at_most: float = float("inf")) -> None:
        deadline = min(self._deadline, time.monotonic() + at_most)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        for part in self.parts.values():
            if part.process and part.process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(part.process.pid, signal.SIGKILL)
