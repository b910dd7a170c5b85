"""The simulated daemon's links: real TCP connections to every other line of its nodes file."""

import contextlib
import itertools
import os
import socket
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable

from imexd.sim import nvidia_imex_log as says
from imexd.sim.knobs import Knobs, is_address, read_hosts

_SHUTDOWN = b"!"


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server(
        (address, port), family=family, backlog=1024, dualstack_ipv6=address == "::"
    )


class Mesh:
    """The names of link states are guesses, except CONNECTED and NEVER_CONNECTED."""

    def __init__(
        self,
        knobs: Knobs,
        config: dict[str, str],
        nodes: list[str],
        own_id: int,
        address: str,
        version: str,
        log: says.Log,
    ) -> None:
        self.states = ["CONNECTED" if n == own_id else "NEVER_CONNECTED" for n in range(len(nodes))]
        self.digest = str(zlib.crc32(" ".join(nodes).encode()))
        self.port = int(config.get("SERVER_PORT", "50000"))
        self._knobs, self._nodes, self._own_id, self._log = knobs, nodes, own_id, log
        self._hello = f"{own_id} {address} {version} {self.digest}"
        self._retry_now = {n: threading.Event() for n in range(len(nodes)) if n != own_id}
        self._open: dict[socket.socket, tuple[str, int | None]] = {}  # peer address; ID if outgoing
        self._times_connected: Counter[int] = Counter()
        self._bounced: set[int] = set()
        self._hosts = read_hosts()
        self._tls = None
        if config.get("IMEX_ENABLE_AUTH_ENCRYPTION") == "1":
            from imexd.sim.nvidia_imex_tls import Tls  # ssl is slow to import

            self._tls = Tls(config)

    def start(self, listener: socket.socket) -> None:
        self._log(says.CHANNELS.format(len(self._nodes)))
        in_background(self._accept, listener)
        self._log_connected(self._own_id)
        for node_id in self._retry_now:
            in_background(self._keep_link, node_id)

    def reconnect(self) -> None:
        """What SIGUSR1 does: every outgoing link is closed and opened again, healthy or not."""
        self._hosts = read_hosts()
        self._reload_tls()
        for link, (address, node_id) in list(self._open.items()):
            if node_id is not None:
                self._bounced.add(node_id)
                self._knobs.record("bounced", f"{node_id} {address}")
                _cut(link)
        for retry in self._retry_now.values():
            retry.set()

    def apply_partitions(self) -> None:
        blocked = self._knobs["blocked"].split()
        for link, (address, _) in list(self._open.items()):
            if address in blocked:
                _cut(link)

    def announce_shutdown(self) -> None:
        for link, (_, node_id) in list(self._open.items()):
            if node_id is None:
                with contextlib.suppress(OSError):
                    link.send(_SHUTDOWN)

    def _reload_tls(self) -> None:
        if self._tls:
            self._tls.reload()
            self._knobs.record("tls-reload")

    def _address_of(self, node_id: int) -> str:
        node = self._nodes[node_id]
        if not is_address(node) and node not in self._hosts:
            self._knobs.record("dns-query", node)
        return node if is_address(node) else self._hosts.get(node, "")

    def _wait_for_end(self, link: socket.socket, address: str, node_id: int | None) -> bytes:
        """Wait until the link ends, and return the byte, if any, that the peer sent before."""
        self._open[link] = address, node_id
        link.settimeout(None)
        try:
            return link.recv(1)
        except OSError:
            return b""
        finally:
            del self._open[link]

    def _accept(self, listener: socket.socket) -> None:
        while True:
            in_background(self._handshake, listener.accept()[0])

    def _handshake(self, plain: socket.socket) -> None:
        with (
            plain,
            contextlib.suppress(OSError, ValueError),
            self._tls.accept(plain) if self._tls else plain as link,
        ):
            _, address, _, _, *bounced = link.recv(200).decode().split()
            if address not in self._knobs["blocked"].split():
                if bounced:
                    self._reload_tls()
                link.sendall(self._hello.encode())
                self._wait_for_end(link, address, None)

    def _keep_link(self, node_id: int) -> None:
        last_logged = -1e9
        for attempt in itertools.count(1):
            self._retry_now[node_id].clear()
            if time.monotonic() - last_logged >= float(self._knobs["chatter"]):
                last_logged = time.monotonic()
                self._log(says.ATTEMPT.format(node_id, self._nodes[node_id], self.port, attempt))
            address = self._address_of(node_id)
            if address and address not in self._knobs["blocked"].split():
                try:
                    self._connect(node_id, address)
                except (OSError, ValueError) as error:
                    if self._tls and self._tls.is_refusal(error):
                        self.states[node_id] = "AUTHENTICATION_ERROR"
            pause = float(self._knobs["retry"] or 0.5 + 2.5 * os.urandom(1)[0] / 255)
            if not self._retry_now[node_id].wait(pause):
                self._hosts = read_hosts()

    def _connect(self, node_id: int, address: str) -> None:
        node, bounced = self._nodes[node_id], node_id in self._bounced
        self._bounced.discard(node_id)
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as plain:
            plain.settimeout(5)
            plain.connect((address, self.port))
            with self._tls.connect(plain, node) if self._tls else plain as link:
                link.sendall((self._hello + " bounced" * bounced).encode())
                their_id, _, version, digest = link.recv(200).decode().split()
                if version != self._hello.split()[2]:
                    self.states[node_id] = "VERSION_MISMATCH"
                elif digest != self.digest:
                    self.states[node_id] = "MAP_MISMATCH"
                elif int(their_id) == node_id:
                    self._stay_connected(link, node_id, address)

    def _stay_connected(self, link: socket.socket, node_id: int, address: str) -> None:
        self.states[node_id] = "CONNECTED"
        self._knobs.record("connected", f"{node_id} {address}")
        self._log_connected(node_id)
        last_byte = self._wait_for_end(link, address, node_id)
        self.states[node_id] = "DISCONNECTED"
        if last_byte == _SHUTDOWN:
            self._log(says.PEER_SHUTDOWN.format(node_id, self._nodes[node_id]))
        if node_id not in self._bounced:  # a guess: it does not report what it did itself
            self._log(says.DISCONNECTED.format(node_id, self._nodes[node_id]), "ERROR")

    def _log_connected(self, node_id: int) -> None:
        self._times_connected[node_id] += 1
        node = self._nodes[node_id]
        line = says.CONNECTED if is_address(node) else says.CONNECTED_BY_NAME
        self._log(line.format(node_id, node, self._times_connected[node_id]))


def _cut(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(link, socket.SHUT_RDWR)  # not the TLS method: a thread is reading
