"""How the hooks ask this node's imexd, and stop its IMEX."""

import contextlib
import fcntl
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import anyio

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import field, versioned
from imexd.common.settings import Settings
from imexd.holder import probe, wire
from imexd.nvidia import calls
from imexd.nvidia.devices import machine_root
from imexd.peers.model import GIVEN
from imexd.policy.slurm import NoOtherJob
from imexd.process.children import open_children
from imexd.slurm.nodes_file import NodesFile
from imexd.status import current
from imexd.status.model import FORMAT, Phase

_LOCK_FILE = "slurm.lock"
_ENABLED = "etc/systemd/system/multi-user.target.wants/imexd.service"
_POLL, _TIME_TO_READ = 0.1, 10


def _until(condition: Callable[[], object], within: float) -> bool:
    deadline = time.monotonic() + within
    while not (met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(_POLL)
    return met


class Node:
    def __init__(self, settings: Settings) -> None:
        self.settings, self._folder = settings, str(settings.state_dir)
        self._nodes_file = ""

    def has_imexd(self) -> bool:
        """True also if it is enabled but does not run, which is a fault of the node."""
        if os.path.lexists(machine_root(self.settings.driver_root) / _ENABLED):
            return True
        with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(OSError):
            link.setblocking(False)
            try:
                wire.at_socket_path(link.connect, f"{self._folder}/{wire.SOCKET_FILE}")
            except (FileNotFoundError, ConnectionRefusedError):
                return False
        return True

    def has_fabric(self, deadline: float) -> bool:
        """Waits until the supervisor has found that out, and has said which file it reads."""
        while True:
            if isinstance(status := current.ask(self.settings.state_dir), Problem):
                why = status
            elif status["phase"] == Phase.NO_FABRIC:
                return False
            elif self.nodes_file() or status["addressing"] not in (None, GIVEN):
                return True
            else:
                why = Problem(**status["reason"])
            if time.monotonic() >= deadline:
                raise ImexdError(why.code, why.cause, why.fix)
            time.sleep(_POLL)

    def nodes_file(self) -> NodesFile | None:
        """The one that the supervisor reads. None if its peers do not come from a file."""
        # Cached, since a supervisor that has just been replaced does not say.
        self._nodes_file = self._nodes_file or probe.peek(self._folder).get("public.given_file", "")
        return NodesFile(Path(self._nodes_file)) if self._nodes_file else None

    def only_observes(self) -> bool:
        """From the holder's last status, however old: a reload does not change the command."""
        status = versioned(probe.peek(self._folder).get("public.status", ""), FORMAT)
        return field(status, "observing", False)

    def imex_pid(self) -> str | None:
        """As the holder sees it: "" if no IMEX runs, and None if the holder does not answer."""
        return probe.peek(self._folder).get("pid")

    def may_have_unlisted_job(self) -> bool:
        """IMEXD_RESTART=when-idle protects whatever uses the GPUs, not only Slurm's jobs."""

        async def is_idle() -> bool:
            async with open_children() as children:
                return (await calls.read_fabric(children, self.settings)).in_use is False

        return self.settings.restart == "when-idle" and not anyio.run(is_idle)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps one job's epilog from undoing the next one's prolog."""
        lock = os.open(f"{self._folder}/{_LOCK_FILE}", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def stop_imex(self, nodes_file: NodesFile, proof: NoOtherJob) -> None:
        """The supervisor never stops IMEX for an empty file. It only starts no new one."""
        nodes_file.replace("", proof)
        emptied = probe.signature(str(nodes_file.path))

        def is_read() -> bool:
            return probe.peek(self._folder).get("public.given_signature") == emptied

        _until(is_read, _TIME_TO_READ)
        if not (pid := self._pid_to_signal()):
            return
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            if _until(lambda: self._pid_to_signal() != pid, self.settings.stop_timeout):
                return

    def _pid_to_signal(self) -> int | None:
        """None also if the holder is in a container, where the number is another process's."""
        seen = probe.peek(self._folder)
        with contextlib.suppress(OSError, LookupError):
            process = Path(f"/proc/{seen['pid'] or 0}")
            parent = (process / "stat").read_bytes().rpartition(b") ")[2].split()[1].decode()
            if (
                parent == seen["holder_pid"]
                and b"nvidia-imex" in (process / "cmdline").read_bytes()
            ):
                return int(seen["pid"])
        return None
