"""A simulated nvidia-imex, with the awkward habits of the real one."""

import contextlib
import fcntl
import os
import queue
import signal
import socket
import time

from imexd.sim import nvidia_imex_log as says
from imexd.sim.knobs import Knobs, hang, is_address, read, read_config, read_hosts
from imexd.sim.mesh import Mesh, in_background, listen
from imexd.sim.nvidia_imex_kernel import open_session

SIGNAL_WINDOW = 5
_TICK = 0.2
_INIT_GPU = 0.05
_IMPORT_INTERVAL = 1


class StartError(Exception):
    pass


class Daemon:
    def __init__(self, knobs: Knobs, config: dict[str, str], *, gpu: bool) -> None:
        self.log = says.Log(config)
        self._knobs, self._config, self._gpu = knobs, config, gpu
        self._version, self._faults = knobs["version"], knobs["faults"].split()
        self._numbers = tuple(map(int, self._version.split(".")))
        self._nodes = read(config.get("IMEX_NODE_CONFIG_FILE", "")).removesuffix("\n").split("\n")
        self._persist = f"{knobs.root}/persist.dat"
        self._state = "INIT_GPU"

    def run(self) -> int:
        heading = says.VERSION + ":" * (self._numbers >= (580,)) if self._gpu else says.NO_GPU
        self.log.open(heading.format(self._knobs.version_shown("log")))
        own_id, address = self._identify()
        if not os.path.exists(self._persist):
            self.log(says.NO_IMPORTERS)
        if self._gpu:
            if error := open_session(self._knobs):
                raise StartError(error)
            self.log(says.VERSION_MATCHED)
            self._lock_persist_file()
        self._misbehave()
        time.sleep(float(self._knobs["start-delay"]))
        if self._has_fault("crash"):
            raise StartError("simulated crash")
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # it kills a version before 580
        handled = {signal.SIGTERM, signal.SIGHUP}
        handled |= {signal.SIGUSR1} if self._numbers >= (580,) else set()
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        self._mesh = Mesh(
            self._knobs, self._config, self._nodes, own_id, address, self._version, self.log
        )
        for_peers = _bind(self._config.get("BIND_INTERFACE_IP") or address, self._mesh.port)
        if self._config.get("IMEX_CMD_ENABLED", "1") == "1":
            self._open_commands(address)
        self.log(says.PROCESSING)
        self._mesh.start(for_peers)
        self.log(says.NO_QUORUM)
        in_background(self._fail_imports)
        return self._main_loop(handled)

    def _has_fault(self, fault: str) -> bool:
        """For the faults that can come and go while it runs."""
        return fault in self._knobs["faults"].split()

    def _identify(self) -> tuple[int, str]:
        own = self._knobs["address"] or os.environ.get("POD_IP")
        hosts = {}
        if self._numbers >= (570, 158, 1):
            hosts = read_hosts()
            for name in (node for node in self._nodes if node and not is_address(node)):
                self.log(says.HOST_NAME.format(name))
        for node_id, node in enumerate(self._nodes):
            address = node if is_address(node) else hosts.get(node, "")
            if address == own or (not own and _is_local(address)):
                line = says.IDENTIFIED if is_address(node) else says.IDENTIFIED_BY_NAME
                self.log(line.format(node_id, node))
                return node_id, address
        raise StartError(says.NOT_LISTED.format(self._config.get("IMEX_NODE_CONFIG_FILE", "")))

    def _lock_persist_file(self) -> None:
        """nvidia-smi asks for a recovery while the file lists importers and nobody locks it."""
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(self._persist, os.O_RDONLY), fcntl.LOCK_SH)

    def _misbehave(self) -> None:
        if "ignore-term" in self._faults:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if "children" in self._faults and os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self._knobs.record("child", os.getpid())
            hang()

    def _flood(self) -> None:
        for block in (
            b"[t] [INFO] [tid 1] spam\n" * 41_667,
            b"x" * 10**6,
            b"\xff\x1b\x00\n" * 250_000,
        ):
            for _ in range(34):
                self.log.raw(block)
        self._knobs.record("flooded")

    def _fail_imports(self) -> None:
        while True:
            time.sleep(_IMPORT_INTERVAL)
            if self._state == "READY" and self._has_fault("import-errors"):
                for line in says.IMPORT_FAILED:
                    self.log(line, "ERROR")
                self._knobs.record("import-error")

    def _open_commands(self, address: str) -> None:
        # Empty is every interface, and fails without IPv6. But nodes on 127.x share one machine.
        everywhere = address if address.startswith("127.") else "::"
        host = self._config.get("IMEX_CMD_BIND_INTERFACE_IP") or everywhere
        listeners = [_bind(host, int(self._config.get("IMEX_CMD_PORT", "50005")))]
        if path := self._config.get("IMEX_CMD_UNIX_DOMAIN_PATH"):
            try:  # a guess, and the worse case: it neither removes nor replaces a socket file
                listeners.append(socket.create_server(path, family=socket.AF_UNIX))
            except OSError as error:
                raise StartError(says.GUESSED_BIND.format(path, error)) from None
        for listener in listeners:
            in_background(self._serve_commands, listener)

    def _serve_commands(self, listener: socket.socket) -> None:
        # ctl has shown a version with two parts on 570, and with three on 580.
        parts = self._knobs.version_shown("matrix").split(".")[
            : 3 if self._numbers >= (580,) else 2
        ]
        version = ".".join(parts) if self._gpu else "NO_GPU"
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                while self._has_fault("deadlock"):
                    time.sleep(_TICK)
                rows = zip(self._nodes, self._mesh.states, strict=True)
                lines = [(self._state, version), *rows]
                client.sendall("".join(f"{one} {other}\n" for one, other in lines).encode())

    def _lost_importers(self) -> list[int]:
        digest, *importers = read(self._persist).split() or [""]
        waits = self._config.get("IMEX_WAIT_FOR_QUORUM") != "NONE" and digest == self._mesh.digest
        return list(map(int, importers)) if waits else []

    def _main_loop(self, handled: set[signal.Signals]) -> int:
        waiting_for, last_signal, pause = self._lost_importers(), -1e9, _INIT_GPU
        # Not sigtimedwait: after a SIGSTOP that outlasts its timeout it returns garbage.
        received: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
        in_background(_receive_signals, handled, received)
        while True:
            number, now = 0, 0.0
            with contextlib.suppress(queue.Empty):
                number, now = received.get(timeout=pause)
            pause = _TICK
            if number == signal.SIGTERM and "ignore-term" not in self._faults:
                self._mesh.announce_shutdown()
                with contextlib.suppress(OSError):
                    os.unlink(self._persist)
                self._knobs.record("stop", os.getpid())
                return 0
            if number == signal.SIGHUP:
                self.log.dump(f"{self._knobs.root}/verbose.log")  # the real one's path is unknown
                self._knobs.record("verbose-log", os.getpid())
            elif number == signal.SIGUSR1 and now - last_signal < SIGNAL_WINDOW:
                self._knobs.record("signal-dropped")
            elif number == signal.SIGUSR1:
                last_signal = now
                self._knobs.record("signal")
                self._mesh.reconnect()
            self._mesh.apply_partitions()
            waiting_for = [n for n in waiting_for if self._mesh.states[n] != "CONNECTED"]
            self._enter("WAITING_FOR_RECOVERY" if waiting_for else self._knobs["state"] or "READY")

    def _enter(self, state: str) -> None:
        if state == self._state:
            return
        if state == "READY" and self._knobs["importers"]:
            with open(self._persist, "w") as file:
                self._lock_persist_file()
                file.write(f"{self._mesh.digest} {self._knobs['importers']}")
        self._state = state
        self._knobs.record(state.lower(), os.getpid())
        self.log(says.SUBSCRIBED if state == "READY" else says.GUESSED_STATE.format(state))
        if "flood" in self._faults:
            in_background(self._flood)


def _bind(address: str, port: int) -> socket.socket:
    try:
        return listen(address, port)
    except (OSError, ValueError) as error:  # ValueError: the machine has no IPv6
        raise StartError(says.GUESSED_BIND.format(f"{address}:{port}", error)) from None


def _receive_signals(
    handled: set[signal.Signals], received: queue.SimpleQueue[tuple[int, float]]
) -> None:
    while True:
        received.put((signal.sigwait(handled), time.monotonic()))


def _is_local(address: str) -> bool:
    with contextlib.suppress(OSError):
        listen(address or "-", 0).close()
        return address != "127.0.0.2"
    return False


def main(knobs: Knobs, arguments: list[str]) -> int:
    config = read_config(knobs, arguments)
    if config.get("DAEMONIZE", "1") != "0":
        if os.fork():
            return 0
        os.setsid()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    knobs.record("start", os.getpid())
    daemon = Daemon(knobs, config, gpu="--nogpu" not in arguments)
    try:
        return daemon.run()
    except StartError as error:
        daemon.log(str(error), "ERROR")
        return 1
