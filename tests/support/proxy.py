"""Stands between the nodes and the real API server, to make it fail in chosen ways."""

import contextlib
import socket
import ssl
import threading
import time
from select import select

from tests.support.cluster import free_port


class FaultProxy:
    def __init__(self, cluster):
        self._cluster, self._tls = cluster, ssl.create_default_context(cafile=cluster.ca)
        self._listener = socket.create_server(("127.0.0.1", free_port()), backlog=256)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._fault, self._open, self._silenced = None, set(), set()
        self.refused_at = []
        self.bytes_to_clients = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def fail(self, fault):
        """ "down", or an HTTP status to answer with. None ends the fault."""
        self._fault = fault
        for client in list(self._open) if fault else ():
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """The connections that exist stay open, and carry nothing more."""
        self._silenced |= self._open

    def close(self):
        self.fail("down")
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        self._open.add(client)
        with client, contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if fault := self._fault:
                self._refuse(client, fault)
            else:
                self._relay(client)
        self._open.discard(client)

    def _refuse(self, client, fault):
        self.refused_at.append(time.monotonic())
        if fault != "down":
            client.recv(65536)
            head = f"HTTP/1.1 {fault} Fault\r\nRetry-After: 1\r\nContent-Length: 2\r\n"
            client.sendall(f"{head}Connection: close\r\n\r\n{{}}".encode())
            client.recv(65536)

    def _relay(self, client):
        plain = socket.create_connection(("127.0.0.1", self._cluster.port))
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._tls.wrap_socket(plain, server_hostname="127.0.0.1") as server:
            server.settimeout(0.01)  # a readable TLS socket may hold only a session ticket
            while True:
                for source in [server] if server.pending() else select([client, server], [], [])[0]:
                    try:
                        data = source.recv(65536)
                    except TimeoutError:
                        continue
                    if not data:
                        return
                    if client not in self._silenced:
                        self.bytes_to_clients += len(data) * (source is server)
                        (client if source is server else server).sendall(data)
