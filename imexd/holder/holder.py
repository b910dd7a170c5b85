"""The holder's rules: what it does with each message, and as time passes. It reads no clock."""

import os

from imexd.holder import ports, wire
from imexd.holder.child import SupervisorChild
from imexd.holder.daemon import NEVER, Daemon
from imexd.holder.folder import Folder
from imexd.holder.system import Connection, notify_systemd, signal
from imexd.holder.wire import FROZEN_AFTER, Message

_UNKILLABLE_AFTER = 0.5  # the holder exits without an IMEX that outlasts SIGKILL for this long
_SUPERVISOR_EXIT_TIME = 5  # once IMEX has stopped, for the supervisor to leave its clique
_SUPERVISOR_START_TIME = 60  # it sends nothing while it imports
_LONGEST_SLEEP = 5  # systemd's watchdog and the state folder need attention this often
_PAUSED_IF_LATE_BY = 1
_OUTPUT_WITH_EXIT = 16384  # bytes that help the supervisor to explain why IMEX ended


class Holder:
    def __init__(self, folder: Folder, child: SupervisorChild | None) -> None:
        """`child` is None if the supervisor runs in another container."""
        self.folder, self.child, self.daemon = folder, child, Daemon()
        self.supervisor: Connection | None = None
        self.heard_at = 0.0  # the supervisor's silence counts from here
        self.exit_status: int | None = None  # set once the holder is shutting down
        self.last_error = ""
        self._exit_by = NEVER
        self._attachments = 0
        self._record = ""  # kept unread, for the next supervisor
        self._report: Message = {}  # it outlives the supervisor that sent it
        self._has_reported = False  # whether the present supervisor sent it
        self._valid_until = 0.0
        self._quit_message: Message = {}
        self._last_end = {"last_end": "", "last_cause": "", "last_fix": ""}
        self._sent_state: Message | None = None  # None until the supervisor has attached
        self._sent_output = 0
        self._cpu_wait = ports.CpuWait()
        self._settled_at, self._wake_at = 0.0, NEVER
        self._paused_at = self._resumed_at = -NEVER

    def close(self, status: int, now: float) -> None:
        if self.exit_status is None:
            self.exit_status = status
            self.daemon.stop(now, self.daemon.grace)
            self._exit_by = now + self.daemon.grace + _SUPERVISOR_EXIT_TIME
            # The unit's TimeoutStopSec is fixed, and IMEXD_STOP_TIMEOUT may be longer.
            extension = int((self._exit_by - now + _LONGEST_SLEEP) * 1e6)
            notify_systemd(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={extension}")

    def is_done(self, now: float) -> bool:
        daemon_gone = not self.daemon.process or self.daemon.killed_at + _UNKILLABLE_AFTER <= now
        awaits_child = self.child and self.child.process and now < self._exit_by
        return self.exit_status is not None and daemon_gone and not awaits_child

    def take(self, client: Connection, message: Message, now: float) -> None:
        self._notice_pause(now)
        kind = message.get("is")
        if kind == "peek":
            wanted = client.trusted and message.get("output")
            output = {"output": wire.text(self.daemon.output_since(0))} if wanted else {}
            client.send(self._peek(now) | output)
        elif kind == "attach" and client is not self.supervisor:
            self._admit(client, message, now)
        elif client is self.supervisor:
            self.heard_at = now
            self._obey(client, message, now)
            if "public.valid_until" not in self._report:
                # imexd 0.2 does not date its reports, so any sign of life extends them.
                # What we read just after a pause may have been sent at its very start.
                just_resumed = now < self._resumed_at + _PAUSED_IF_LATE_BY
                sent_at = self._paused_at if just_resumed else now
                self._valid_until = sent_at + wire.BEAT + FROZEN_AFTER

    def lose_supervisor(self) -> None:
        self.supervisor, self._sent_state, self._has_reported = None, None, False
        if not self.child:
            self._note_end("")

    def child_ended(self, status: int, now: float) -> None:
        assert self.child
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        self._note_end(how)
        self.child.ended(status, now)

    def settle(self, now: float) -> float:
        """Do what is due, tell the supervisor what is new, and return when to be called again."""
        self._notice_pause(now)
        ready = self._supervisor_is(now) == "up" and self._is_about_this_imex()
        ready = ready and bool(self._report.get("public.ready"))
        self.folder.put_right(self._valid_until - now if ready else 0)
        if self.child and self.child.process and self._frozen_at() <= now:
            self._quit_message = {"why": f"it had been frozen for {FROZEN_AFTER} s"}
            self.child.process.send(signal.SIGKILL)
        times = [self.daemon.keep_time(now), self.daemon.killed_at + _UNKILLABLE_AFTER]
        times += [self._exit_by, self._frozen_at(), self._valid_until, now + _LONGEST_SLEEP]
        if self.supervisor and self._sent_state is not None:
            self._send_news(self.supervisor)
        self._settled_at, self._wake_at = now, min(at for at in times if at > now)
        return self._wake_at

    def _notice_pause(self, now: float) -> None:
        """If the holder was itself paused, so perhaps was the supervisor: give it its time anew."""
        if now > self._wake_at + _PAUSED_IF_LATE_BY:
            self._paused_at, self._resumed_at = self._settled_at, now
            self.heard_at = self._wake_at = now

    def _frozen_at(self) -> float:
        patience = wire.BEAT + FROZEN_AFTER if self._has_reported else _SUPERVISOR_START_TIME
        return self.heard_at + patience

    def _supervisor_is(self, now: float) -> str:
        if not self.supervisor:
            return "gone"
        if self._frozen_at() <= now:
            return "frozen"
        # A late one is "new" too, because the 0.2 probe fails liveness on any other word.
        return "up" if self._has_reported and now < self._valid_until else "new"

    def _is_about_this_imex(self) -> bool:
        return self._report.get("public.about") == self.daemon.life and self.exit_status is None

    def _note_end(self, how: str) -> None:
        said, self._quit_message = self._quit_message, {}
        why = said.get("why", "")
        self._last_end = {
            "last_end": ": ".join(filter(None, [how, why])),
            "last_cause": ": ".join(filter(None, [how, said.get("cause", why)])),
            "last_fix": said.get("fix", "" if why else "if this lasts, read the log"),
        }

    def _admit(self, client: Connection, message: Message, now: float) -> None:
        if not client.trusted or self.child or self._supervisor_is(now) in ("up", "new"):
            client.send({"is": "refused", "v": wire.VERSION})
            return
        if self.supervisor:  # it is frozen
            self.supervisor.ended = True
            self.lose_supervisor()
        self.supervisor = client
        self.take(client, message, now)

    def _obey(self, supervisor: Connection, message: Message, now: float) -> None:
        kind, daemon = message.get("is"), self.daemon
        if kind == "start" and (daemon.process or self.exit_status is not None):
            return
        # An order and its record share a message, so a crash cannot deliver only one of them.
        self._record = message.get("record", self._record)
        if kind == "attach":
            self._attachments += 1
            self.folder.ready_path = message["ready_file"]
            self._sent_state = self._state()
            supervisor.send(self._sent_state | {"record": self._record} | self._last_output())
        elif kind == "start":
            pairs = filter(None, message["environment"].split("\0"))
            environment = dict(pair.partition("=")[::2] for pair in pairs)
            daemon.start(message["arguments"].split("\0"), environment, float(message["grace"]))
        elif kind == "stop":
            daemon.stop(now + float(message["delay"]), float(message["grace"]))
        elif kind == "signal" and daemon.process:
            daemon.process.send(int(message["number"]), all_of_it=False)
        elif kind == "inspect":
            supervisor.send(message | self._inspect(int(message["port"]), now))
        elif kind == "report":
            self._valid_until = float(message.get("public.valid_until", 0))
            self._report = {name: v for name, v in message.items() if name.startswith("public.")}
            self._has_reported = True
            notify_systemd(f"READY=1\nSTATUS={message.get('systemd', '')}")
        elif kind == "quit":
            self._quit_message = message
            # Whatever the supervisor's trouble, it is no reason to end a running IMEX.
            if self.child and message["status"] and not daemon.process:
                self.close(int(message["status"]), now)

    def _inspect(self, port: int, now: float) -> Message:
        pid = self.daemon.process.pid if self.daemon.process else 0
        return ports.inspect(pid, port) | self._cpu_wait.read(pid, now)

    def _state(self) -> Message:
        daemon = self.daemon
        return {
            "is": "state",
            "v": wire.VERSION,
            "run": str(daemon.run),
            "pid": str(daemon.process.pid) if daemon.process else "",
            "killed": wire.flag(daemon.killed_at < NEVER),
            "exit": daemon.exit,
            "error": daemon.error,
            "closing": wire.flag(self.exit_status is not None),
            "restarts": str((self.child.starts if self.child else self._attachments) - 1),
            "folder_trouble": self.folder.trouble,
            "last_error": self.last_error,
            **self._last_end,
        }

    def _last_output(self) -> Message:
        daemon = self.daemon
        since = max(daemon.run_began, daemon.printed - _OUTPUT_WITH_EXIT)
        return {"last_output": wire.text(daemon.output_since(since))} if daemon.exit else {}

    def _send_news(self, supervisor: Connection) -> None:
        daemon, state = self.daemon, self._state()
        changed = state != self._sent_state
        # A supervisor that is slow to read misses some output, rather than have it pile up here.
        if self._sent_output < daemon.printed and (changed or not supervisor.unsent):
            output = daemon.output_since(self._sent_output)
            missed = daemon.printed - self._sent_output - len(output)
            supervisor.send({"is": "output", "text": wire.text(output), "missed": str(missed)})
            self._sent_output = daemon.printed
        if changed:
            self._sent_state = state
            supervisor.send(state | self._last_output())

    def _peek(self, now: float) -> Message:
        return {
            **self._state(),
            **self._report,
            "is": "peek",
            "holder_pid": str(os.getpid()),
            "heard_at": str(self.heard_at),
            "supervisor": self._supervisor_is(now),
            "late": wire.flag(self._has_reported and not now < self._valid_until),
            "restarts_supervisor": wire.flag(self.child is not None),
            "current": wire.flag(self._is_about_this_imex()),
        }
