"""The holder's process: one thread that polls for signals, IMEX's output and its callers."""

import _socket
import os
import select
import time

from imexd.holder import wire
from imexd.holder.child import SupervisorChild
from imexd.holder.daemon import NEVER
from imexd.holder.folder import Folder
from imexd.holder.holder import Holder
from imexd.holder.system import Connection, notify_systemd, signal

_MOST_CLIENTS = 64
# SIGUSR1 is caught and ignored, because `pkill -USR1 -f imex` matches this process too.
_CAUGHT = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGUSR1


class Loop:
    def __init__(self, state_dir: str, socket_path: str, *, with_supervisor: bool) -> None:
        folder = Folder(state_dir, socket_path or f"{state_dir}/{wire.SOCKET_FILE}")
        self._holder = Holder(folder, SupervisorChild() if with_supervisor else None)
        self._clients: list[Connection] = []
        self._pinged_at = 0.0
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in _CAUGHT:
            signal.signal(number, lambda *_: None)

    def run(self) -> int:
        holder = self._holder
        if not holder.child:  # otherwise systemd waits for the first report
            notify_systemd("READY=1")
        while not holder.is_done(now := time.monotonic()):
            try:
                self._turn(now)
            except Exception as error:  # such as no descriptors or memory left: IMEX must run on
                self._log(error)
                time.sleep(0.05)
        holder.settle(now)
        return holder.exit_status or 0

    def _turn(self, now: float) -> None:
        holder = self._holder
        wake_at = min(self._start_child_if_due(now), holder.settle(now))
        listeners = holder.folder.listeners()
        poller = select.poll()
        for source in (self._signals, holder.daemon.output, *listeners):
            if source is not None:
                poller.register(source, select.POLLIN)
        for client in self._clients:
            events = select.POLLIN * (not client.answered) | select.POLLOUT * bool(client.unsent)
            poller.register(client.socket, events)
        active = dict(poller.poll(max(0, wake_at - now) * 1000))
        now = time.monotonic()
        if self._pinged_at + 1 < now:
            self._pinged_at = now
            notify_systemd("WATCHDOG=1")
        if holder.daemon.output in active:
            holder.daemon.drain()
        if self._signals in active:
            self._take_signals(now)
        for client in self._clients[:]:
            if client.ended or client.socket.fileno() in active:
                self._serve(client, now)
        for listener in listeners:
            if listener.fileno() in active:
                self._accept(listener, now)

    def _start_child_if_due(self, now: float) -> float:
        holder, child = self._holder, self._holder.child
        if not child or child.process or holder.exit_status is not None:
            return NEVER
        if child.start_at <= now:
            try:
                holder.supervisor, holder.heard_at = Connection(child.start(now)), now
                self._clients.append(holder.supervisor)
            except OSError as error:  # as while Python itself is being upgraded
                self._log(error)
                holder.child_ended(127, now)
        return child.start_at

    def _take_signals(self, now: float) -> None:
        holder, numbers = self._holder, os.read(self._signals, 4096)
        if signal.SIGTERM in numbers or signal.SIGINT in numbers:
            holder.close(0, now)
        if signal.SIGHUP in numbers and holder.child:
            holder.child.replace()
        while ended := _reap_one():  # as PID 1 it also reaps orphans
            pid, status = ended
            if holder.daemon.process and holder.daemon.process.pid == pid:
                holder.daemon.reaped(status)
            elif holder.child and holder.child.process and holder.child.process.pid == pid:
                if holder.supervisor:
                    self._serve(holder.supervisor, now, hang_up=True)
                holder.child_ended(status, now)

    def _accept(self, listener: _socket.socket, now: float) -> None:
        descriptor, _ = listener._accept()  # type: ignore[attr-defined]
        self._clients.append(Connection(_socket.socket(fileno=descriptor)))
        if len(self._clients) > _MOST_CLIENTS:  # idle clients must not lock a probe out
            oldest = next(each for each in self._clients if each is not self._holder.supervisor)
            self._serve(oldest, now, hang_up=True)

    def _serve(self, client: Connection, now: float, *, hang_up: bool = False) -> None:
        """The supervisor stays connected. Any other caller gets one answer to one short message."""
        holder = self._holder
        client.flush()
        while not client.ended and not client.answered:
            limit = wire.LONGEST_MESSAGE if client is holder.supervisor else wire.LONGEST_QUESTION
            message = None
            try:
                if (message := client.receive(limit)) is None:
                    break
                holder.take(client, message, now)
            except Exception as error:
                client.ended |= message is None  # what follows an unreadable message is no better
                if client is holder.supervisor:  # other callers must not be able to fill the log
                    self._log(error)
            client.answered = client is not holder.supervisor
        if hang_up or client.ended or (client.answered and not client.unsent):
            self._clients.remove(client)
            client.socket.close()
            if client is holder.supervisor:
                holder.lose_supervisor()

    def _log(self, error: Exception) -> None:
        """A repeated error is written once, and never to a stderr that would block."""
        if (line := repr(error)[:300]) != self._holder.last_error:
            self._holder.last_error = line
            try:
                if select.select([], [2], [], 0)[1]:
                    os.write(2, wire.raw(f"imexd: the holder carries on after {line}\n"))
            except OSError:
                return  # `imexd bundle` still shows it


def _reap_one() -> tuple[int, int] | None:
    try:
        pid, status = os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return None
    return (pid, os.waitstatus_to_exitcode(status)) if pid else None
