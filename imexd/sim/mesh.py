"""The simulated daemon's links: real TCP connections to every other line of its nodes file."""

import contextlib
import os
import socket
import threading
import zlib
from collections.abc import Callable

from imexd.sim.knobs import Knobs, is_address, read_hosts


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=1024)


class Mesh:
    def __init__(
        self,
        knobs: Knobs,
        nodes: list[str],
        own_id: int,
        address: str,
        port: int,
        log: Callable[[str], None],
    ) -> None:
        self.words = ["CONNECTED" if n == own_id else "NEVER_CONNECTED" for n in range(len(nodes))]
        self.digest = str(zlib.crc32(" ".join(nodes).encode()))
        self._knobs, self._nodes, self._port, self._log = knobs, nodes, port, log
        self._hello = f"{own_id} {address} {knobs['version']} {self.digest}\n"
        self._retry_now = {n: threading.Event() for n in range(len(nodes)) if n != own_id}
        self._open: dict[socket.socket, tuple[str, int | None]] = {}
        self._hosts = read_hosts()

    def start(self, listener: socket.socket) -> None:
        in_background(self._accept, listener)
        for node_id in self._retry_now:
            in_background(self._keep_link, node_id)

    def resolve_again(self) -> None:
        self._hosts = read_hosts()
        self._cut(lambda address, n: n is not None and address != self._address_of(n))
        for retry in self._retry_now.values():
            retry.set()

    def apply_partitions(self) -> None:
        if blocked := self._knobs["blocked"].split():
            self._cut(lambda address, _: address in blocked)

    def _cut(self, chosen: Callable[[str, int | None], bool]) -> None:
        for link, (address, node_id) in list(self._open.items()):
            if chosen(address, node_id):
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)

    def _address_of(self, node_id: int) -> str:
        node = self._nodes[node_id]
        if not is_address(node) and node not in self._hosts:
            self._knobs.record("dns-query", node)
        return node if is_address(node) else self._hosts.get(node, "")

    def _hold(self, link: socket.socket, address: str, node_id: int | None) -> None:
        self._open[link] = address, node_id
        link.settimeout(None)
        with contextlib.suppress(OSError):
            link.recv(1)
        del self._open[link]

    def _accept(self, listener: socket.socket) -> None:
        while True:
            in_background(self._greet, listener.accept()[0])

    def _greet(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError, IndexError):
            address = link.recv(200).decode().split()[1]
            if address not in self._knobs["blocked"].split():
                link.sendall(self._hello.encode())
                self._hold(link, address, None)

    def _keep_link(self, node_id: int) -> None:
        while True:
            self._retry_now[node_id].clear()
            address = self._address_of(node_id)
            if address and address not in self._knobs["blocked"].split():
                with contextlib.suppress(OSError, ValueError):
                    self._connect(node_id, address)
            pause = float(self._knobs["retry"] or 0.5 + 2.5 * os.urandom(1)[0] / 255)
            if not self._retry_now[node_id].wait(pause):
                self._hosts = read_hosts()

    def _connect(self, node_id: int, address: str) -> None:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as link:
            link.settimeout(5)
            link.connect((address, self._port))
            link.sendall(self._hello.encode())
            their_id, _, version, digest = link.recv(200).decode().split()
            # The real words for these two are not documented.
            if version != self._hello.split()[2]:
                self.words[node_id] = "VERSION_MISMATCH"
            elif digest != self.digest:
                self.words[node_id] = "MAP_MISMATCH"
            elif int(their_id) == node_id:
                self.words[node_id] = "CONNECTED"
                self._knobs.record("connected", f"{node_id} {address}")
                self._log(f"Connection established to node {node_id} with ip address {address}.")
                self._hold(link, address, node_id)
                self.words[node_id] = "DISCONNECTED"
                self._log(f"Connection lost to node {node_id}.")
