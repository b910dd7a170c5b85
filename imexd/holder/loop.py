"""The holder's process: signals, children and sockets, on one thread that waits for nobody."""

import _socket
import os
import select
import time

from imexd.holder import wire
from imexd.holder.child import SupervisorChild
from imexd.holder.connection import Connection
from imexd.holder.daemon import NEVER
from imexd.holder.folder import Folder
from imexd.holder.holder import Holder
from imexd.holder.system import notify_systemd, signal

_MOST_CLIENTS = 64
_LONGEST_SLEEP = 5  # to ping systemd's watchdog, and look at the folder, with no supervisor about
_LATE = 1
_HANDLED = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGUSR1


class Loop:
    def __init__(self, state_dir: str, socket_path: str, *, with_supervisor: bool) -> None:
        folder = Folder(state_dir, socket_path or f"{state_dir}/{wire.SOCKET_FILE}")
        self._holder = Holder(folder, SupervisorChild() if with_supervisor else None)
        self._clients: list[Connection] = []
        self._pinged_at = 0.0
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in _HANDLED:  # SIGUSR1 because `pkill -USR1 -f imex` matches us too
            signal.signal(number, lambda *_: None)

    def run(self) -> int:
        holder, now = self._holder, time.monotonic()
        if not holder.child:  # otherwise systemd waits for the first report
            notify_systemd("READY=1")
        while not holder.is_done(now):
            try:
                self._turn(now)
            except Exception:  # out of descriptors or memory, or a bad message: IMEX must run on
                time.sleep(0.05)
            now = time.monotonic()
        holder.settle(now)
        return holder.exit_status or 0

    def _turn(self, now: float) -> None:
        holder = self._holder
        wake_at = min(self._keep_child(now), holder.settle(now), now + _LONGEST_SLEEP)
        poller = select.poll()
        for descriptor in (self._signals, holder.folder.listener.fileno(), holder.daemon.output):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        for client in self._clients:
            poller.register(client.socket, select.POLLIN | select.POLLOUT * bool(client.unsent))
        active = dict(poller.poll(max(0, wake_at - now) * 1000))
        now = time.monotonic()
        if now > wake_at + _LATE:  # we were frozen ourselves, and have seen nothing meanwhile
            holder.heard_at = now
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
        if holder.folder.listener.fileno() in active:
            self._accept(now)

    def _keep_child(self, now: float) -> float:
        holder, child = self._holder, self._holder.child
        if not child or child.process or holder.exit_status is not None:
            return NEVER
        if child.start_at <= now:
            try:
                holder.supervisor, holder.heard_at = Connection(child.start(now)), now
                self._clients.append(holder.supervisor)
            except OSError:  # as while Python itself is being upgraded
                holder.child_ended(127, now)
        return child.start_at

    def _take_signals(self, now: float) -> None:
        holder, numbers = self._holder, os.read(self._signals, 4096)
        if signal.SIGTERM in numbers or signal.SIGINT in numbers:
            holder.close(0, now)
        if signal.SIGHUP in numbers and holder.child:
            holder.child.replace()
        while ended := _reap_one():  # orphans too, as PID 1
            pid, status = ended
            if holder.daemon.process and holder.daemon.process.pid == pid:
                holder.daemon.reaped(status)
            elif holder.child and holder.child.process and holder.child.process.pid == pid:
                try:
                    if holder.supervisor:
                        self._serve(holder.supervisor, now, last_time=True)
                finally:
                    holder.child_ended(status, now)

    def _accept(self, now: float) -> None:
        descriptor, _ = self._holder.folder.listener._accept()  # type: ignore[attr-defined]
        self._clients.append(Connection(_socket.socket(fileno=descriptor)))
        if len(self._clients) > _MOST_CLIENTS:  # idle clients must not lock a probe out
            oldest = next(each for each in self._clients if each is not self._holder.supervisor)
            self._serve(oldest, now, last_time=True)

    def _serve(self, client: Connection, now: float, *, last_time: bool = False) -> None:
        try:
            if client.unsent:
                client.flush()
            for message in client.receive():
                if client.unsent and client is not self._holder.supervisor:
                    break  # it asks faster than it reads
                self._holder.take(client, message, now)
        finally:
            if client.ended or last_time:
                self._clients.remove(client)
                client.socket.close()
                if client is self._holder.supervisor:
                    self._holder.lose_supervisor()


def _reap_one() -> tuple[int, int] | None:
    try:
        pid, status = os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return None
    return (pid, os.waitstatus_to_exitcode(status)) if pid else None
