"""What the holder does with each message, and as time passes."""

import os

from imexd.holder import ports, wire
from imexd.holder.child import SupervisorChild
from imexd.holder.connection import Connection
from imexd.holder.daemon import NEVER, Daemon
from imexd.holder.folder import Folder
from imexd.holder.system import notify_systemd, signal
from imexd.holder.wire import FROZEN_AFTER, Message

_ABANDON_AFTER = 0.5  # from SIGKILL, when closing
_FAREWELL = 5  # for the supervisor to leave its clique
_SLOW_START = 60  # a supervisor does not beat while it imports
_LAST_OUTPUT = 16384


class Holder:
    def __init__(self, folder: Folder, child: SupervisorChild | None) -> None:
        self.folder, self.child, self.daemon = folder, child, Daemon()
        self.supervisor: Connection | None = None
        self.heard_at = 0.0
        self.exit_status: int | None = None  # once it is closing
        self._leave_by = NEVER
        self._attachments = 0
        self._record = ""
        self._public: Message = {}
        self._last_words = self._last_end = ""
        self._quit: Message = {}
        self._told: Message | None = None  # None: no supervisor has attached
        self._relayed = 0
        self._is_own_verdict = False  # and not an earlier supervisor's

    def close(self, status: int, now: float) -> None:
        if self.exit_status is None:
            self.exit_status = status
            self.daemon.stop(now, self.daemon.grace)
            self._leave_by = now + self.daemon.grace + _FAREWELL

    def is_done(self, now: float) -> bool:
        daemon_gone = not self.daemon.process or self.daemon.killed_at + _ABANDON_AFTER <= now
        waits = self.child and self.child.process and now < self._leave_by
        return self.exit_status is not None and daemon_gone and not waits

    def take(self, client: Connection, message: Message, now: float) -> None:
        kind = message.get("is")
        if kind == "peek":
            client.send(self._peek(now) | self._private(client, message))
        elif kind == "attach" and client is not self.supervisor:
            self._admit(client, message, now)
        elif client is self.supervisor:
            self.heard_at = now
            self._obey(client, message, now)

    def lose_supervisor(self) -> None:
        self.supervisor, self._told, self._is_own_verdict = None, None, False

    def child_ended(self, status: int, now: float) -> None:
        assert self.child
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        self._last_end, self._last_words = f"{how}{self._last_words}", ""
        self.child.ended(status, now)

    def settle(self, now: float) -> float:
        """Do what is due, tell the supervisor what is new, and say when to look again."""
        ready = self._is_up(now) and self._is_current() and bool(self._public.get("public.ready"))
        self.folder.put_right(ready)
        times = [self.daemon.keep_time(now), self._leave_by, self._frozen_at()]
        times.append(self.daemon.killed_at + _ABANDON_AFTER)
        if self.child and self.child.process and self._is_frozen(now):
            self._last_words = f", after it had been frozen for {FROZEN_AFTER} s"
            self.child.process.send(signal.SIGKILL)
        if self.supervisor and self._told is not None:
            self._update(self.supervisor)
        return min(filter(now.__le__, times), default=NEVER)

    def _frozen_at(self) -> float:
        return self.heard_at + (wire.BEAT + FROZEN_AFTER if self._is_own_verdict else _SLOW_START)

    def _is_frozen(self, now: float) -> bool:
        return self._frozen_at() <= now

    def _is_up(self, now: float) -> bool:
        return self._is_own_verdict and not self._is_frozen(now)

    def _is_current(self) -> bool:
        return self._public.get("public.about") == self.daemon.life and self.exit_status is None

    def _admit(self, client: Connection, message: Message, now: float) -> None:
        if not client.trusted or self.child or (self.supervisor and not self._is_frozen(now)):
            client.send({"is": "refused", "v": wire.VERSION})
            return
        if self.supervisor:
            self.supervisor.ended = True
            self.lose_supervisor()
        self.supervisor, self._last_end = client, self._last_words.removeprefix(": ")
        self._last_words = ""
        self.take(client, message, now)

    def _obey(self, supervisor: Connection, message: Message, now: float) -> None:
        kind, daemon = message.get("is"), self.daemon
        if kind == "start" and (daemon.process or self.exit_status is not None):
            return
        # It comes with the order that it describes, so that no death can part the two.
        self._record = message.get("record", self._record)
        if kind == "attach":
            self._attachments += 1
            self.folder.ready_path = message["ready_file"]
            self._told = self._state()
            supervisor.send(self._told | {"record": self._record} | self._last_output())
        elif kind == "start":
            pairs = (
                pair.partition("=")[::2] for pair in message["environment"].split("\0") if pair
            )
            daemon.start(message["arguments"].split("\0"), dict(pairs), float(message["grace"]))
        elif kind == "stop":
            daemon.stop(now + float(message["delay"]), float(message["grace"]))
        elif kind == "signal" and daemon.process:
            daemon.process.send(int(message["number"]), all_of_it=False)
        elif kind == "inspect":
            supervisor.send(message | self._inspect(int(message["port"])))
        elif kind == "report":
            self._public = {name: v for name, v in message.items() if name.startswith("public.")}
            self._is_own_verdict = True
            notify_systemd(f"READY=1\nSTATUS={message.get('systemd', '')}")
        elif kind == "quit":
            self._last_words, self._quit = f": {message['why']}", message
            # Whatever the supervisor's trouble, it is no reason to end a running IMEX.
            if self.child and message["status"] and not daemon.process:
                self.close(int(message["status"]), now)

    def _inspect(self, port: int) -> Message:
        pid = self.daemon.process.pid if self.daemon.process else 0
        listener = ports.listener_of(port, pid) if pid else ports.UNKNOWN
        return {
            "listener": listener,
            "stopped": "1" * ports.is_stopped(pid),
            "waited": str(ports.seconds_without_cpu(pid)),
        }

    def _state(self) -> Message:
        daemon = self.daemon
        return {
            "is": "state",
            "v": wire.VERSION,
            "run": str(daemon.run),
            "pid": str(daemon.process.pid) if daemon.process else "",
            "killed": "1" * (daemon.killed_at < NEVER),
            "exit": daemon.exit,
            "error": daemon.error,
            "closing": "1" * (self.exit_status is not None),
            "restarts": str((self.child.starts if self.child else self._attachments) - 1),
            "last_end": self._last_end,
            "folder_trouble": self.folder.trouble,
        }

    def _last_output(self) -> Message:
        daemon = self.daemon
        since = max(daemon.run_began, daemon.printed - _LAST_OUTPUT)
        return {"last_output": wire.text(daemon.output_since(since))} if daemon.exit else {}

    def _update(self, supervisor: Connection) -> None:
        daemon, state = self.daemon, self._state()
        # A supervisor that falls behind misses lines, and holds up nothing.
        if self._relayed < daemon.printed and (not supervisor.unsent or state != self._told):
            output = daemon.output_since(self._relayed)
            missed = daemon.printed - self._relayed - len(output)
            supervisor.send({"is": "output", "text": wire.text(output), "missed": str(missed)})
            self._relayed = daemon.printed
        if state != self._told:
            self._told = state
            supervisor.send(state | self._last_output())

    def _peek(self, now: float) -> Message:
        if not self.supervisor:
            supervisor = "gone"
        else:
            supervisor = "frozen" if self._is_frozen(now) else "up" if self._is_up(now) else "new"
        last_end = self._last_end if self.child else self._last_words.removeprefix(": ")
        cause, fix = last_end, "if this lasts, read the log"
        if self._quit and last_end.endswith(why := self._quit["why"]):
            cause = last_end.removesuffix(why) + self._quit.get("cause", why)
            fix = self._quit.get("fix", "")
        return {
            **self._state(),
            **self._public,
            "is": "peek",
            "holder_pid": str(os.getpid()),
            "heard_at": str(self.heard_at),
            "supervisor": supervisor,
            "restarts_supervisor": "1" * bool(self.child),
            "last_end": last_end,
            "last_cause": cause,
            "last_fix": fix,
            "current": "1" * self._is_current(),
        }

    def _private(self, client: Connection, message: Message) -> Message:
        wanted = client.trusted and message.get("output")
        return {"output": wire.text(self.daemon.output_since(0))} if wanted else {}
