"""A simulated nvidia-imex, with the awkward habits of the real one."""

import contextlib
import fcntl
import os
import queue
import signal
import socket
import stat
import time

from imexd.sim.knobs import (
    CAPABILITY,
    KERNEL,
    Knobs,
    hang,
    is_address,
    read,
    read_config,
    read_hosts,
)
from imexd.sim.mesh import Mesh, in_background, listen

SIGNAL_WINDOW = 5
_TICK = 0.2
_INIT_GPU = 0.05


class StartError(Exception):
    pass


class Daemon:
    def __init__(self, knobs: Knobs, config: dict[str, str]) -> None:
        self._knobs, self._config = knobs, config
        self._version, self._faults = knobs["version"], knobs["faults"].split()
        self._numbers = tuple(map(int, self._version.split(".")))
        self._nodes = read(config.get("IMEX_NODE_CONFIG_FILE", "")).removesuffix("\n").split("\n")
        self._persist = f"{knobs.root}/persist.dat"
        self._state = "INIT_GPU"
        self._log_file = 2
        if log_file := config.get("LOG_FILE_NAME"):
            self._log_file = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def log(self, message: str, level: str = "INFO") -> None:
        line = f"[{time.strftime('%b %d %Y %H:%M:%S')}] [{level}] [tid {os.getpid()}] {message}\n"
        os.write(self._log_file, line.encode())

    def run(self) -> int:
        self.log(
            f"IMEX version {self._version} is running with the following configuration options"
        )
        own_id, address = self._identify()
        self.log(f"Identified this node as ID {own_id}, using bind IP of '{address}'")
        self._check_machine()
        self._misbehave()
        time.sleep(float(self._knobs["start-delay"]))
        if "crash" in self._knobs["faults"].split():
            raise StartError("simulated crash")
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # which ends an older version
        handled = {signal.SIGTERM, signal.SIGHUP}
        handled |= {signal.SIGUSR1} if self._numbers >= (580,) else set()
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        port = int(self._config.get("SERVER_PORT", "50000"))
        self._mesh = Mesh(self._knobs, self._nodes, own_id, address, port, self.log)
        for_peers = self._bind(self._config.get("BIND_INTERFACE_IP") or address, port)
        if self._config.get("IMEX_CMD_ENABLED", "1") == "1":
            host = self._config.get("IMEX_CMD_BIND_INTERFACE_IP") or address
            commands = self._bind(host, int(self._config.get("IMEX_CMD_PORT", "50005")))
            in_background(self._serve_commands, commands)
        self._mesh.start(for_peers)
        return self._live(handled)

    def _identify(self) -> tuple[int, str]:
        own = self._knobs["address"] or os.environ.get("POD_IP")
        hosts = read_hosts() if self._numbers >= (570, 158, 1) else {}
        for node_id, node in enumerate(self._nodes):
            address = node if is_address(node) else hosts.get(node, "")
            if address == own or (not own and _is_local(address)):
                return node_id, address
        raise StartError("Could not find a local IP address in the node configuration file")

    def _check_machine(self) -> None:
        if self._knobs["driver"] not in ("", self._version):
            driver = self._knobs["driver"]
            raise StartError(f"NvGpu Library version does not match GPU Driver version {driver}")
        if "no-device" in self._faults:
            raise StartError("Failed to open /dev/nvidiactl: No such file or directory")
        if not _has_management_device(self._knobs):
            raise StartError("Failed to allocate the IMEX session: NV_ERR_INSUFFICIENT_PERMISSIONS")
        try:  # one instance per kernel
            fcntl.flock(os.open(self._knobs.root, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError("Failed to allocate the IMEX session: NV_ERR_IN_USE") from None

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
                os.write(self._log_file, block)
        self._knobs.record("flooded")

    def _bind(self, address: str, port: int) -> socket.socket:
        try:
            return listen(address, port)
        except OSError as error:
            raise StartError(f"Failed to bind {address}:{port}: {error.strerror}") from None

    def _serve_commands(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                if "deadlock" in self._knobs["faults"].split():
                    hang()
                rows = zip(self._nodes, self._mesh.words, strict=True)
                lines = [(self._state, self._version), *rows]
                client.sendall("".join(f"{one} {other}\n" for one, other in lines).encode())

    def _lost_importers(self) -> list[int]:
        digest, *importers = read(self._persist).split() or [""]
        waits = self._config.get("IMEX_WAIT_FOR_QUORUM") != "NONE" and digest == self._mesh.digest
        return list(map(int, importers)) if waits else []

    def _live(self, handled: set[signal.Signals]) -> int:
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
                with contextlib.suppress(OSError):
                    os.unlink(self._persist)
                self._knobs.record("stop", os.getpid())
                return 0
            if number == signal.SIGUSR1 and now - last_signal < SIGNAL_WINDOW:
                self._knobs.record("signal-dropped")
            elif number == signal.SIGUSR1:
                last_signal = now
                self._knobs.record("signal")
                self._mesh.resolve_again()
            self._mesh.apply_partitions()
            waiting_for = [n for n in waiting_for if self._mesh.words[n] != "CONNECTED"]
            self._enter("WAITING_FOR_RECOVERY" if waiting_for else self._knobs["state"] or "READY")

    def _enter(self, state: str) -> None:
        if state == self._state:
            return
        if state == "READY" and self._knobs["importers"]:
            with open(self._persist, "w") as file:
                file.write(f"{self._mesh.digest} {self._knobs['importers']}")
        self._state = state
        self._knobs.record(state.lower(), os.getpid())
        self.log("GPU event successfully subscribed" if state == "READY" else f"State: {state}")
        if "flood" in self._faults:
            in_background(self._flood)


def _receive_signals(
    handled: set[signal.Signals], received: queue.SimpleQueue[tuple[int, float]]
) -> None:
    while True:
        received.put((signal.sigwait(handled), time.monotonic()))


def _has_management_device(knobs: Knobs) -> bool:
    real = knobs["devices"] == "kernel"
    top = "" if real else f"{knobs.root}/{KERNEL}"
    words = read(f"{top}/proc/devices").split()
    capability = (read(f"{top}/{CAPABILITY}") or read(f"{knobs.root}/{CAPABILITY}")).split()
    try:
        major, minor = int(words[words.index("nvidia-caps") - 1]), int(capability[1])
        path = f"{top}/dev/nvidia-caps/nvidia-cap{minor}"
        about = os.stat(path)
    except (OSError, ValueError, IndexError):
        return False
    if not real:
        return read(path) == f"{major}:{minor}"
    right = stat.S_ISCHR(about.st_mode) and about.st_rdev == os.makedev(major, minor)
    return right and os.access(path, os.R_OK)


def _is_local(address: str) -> bool:
    with contextlib.suppress(OSError):
        listen(address or "-", 0).close()
        return address != "127.0.0.2"
    return False


def main(knobs: Knobs, arguments: list[str]) -> int:
    config = read_config(arguments)
    if config.get("DAEMONIZE", "1") != "0" and os.fork():
        return 0
    daemon = Daemon(knobs, config)
    try:
        return daemon.run()
    except StartError as error:
        daemon.log(str(error), "ERROR")
        return 1
