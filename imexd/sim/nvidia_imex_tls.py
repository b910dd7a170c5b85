"""The simulated daemon's mutual TLS: real handshakes, with the files that its config names."""

import os
import socket
import ssl


class Tls:
    def __init__(self, config: dict[str, str]) -> None:
        self._config = config
        self.reload()

    def reload(self) -> None:
        self._server = self._context("SERVER", ssl.PROTOCOL_TLS_SERVER)
        self._client = self._context("CLIENT", ssl.PROTOCOL_TLS_CLIENT)

    def _context(self, side: str, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.verify_mode = ssl.CERT_REQUIRED
        paths = [
            self._config.get(f"IMEX_{side}_{part}", "") for part in ("CERT", "KEY", "CERT_AUTH")
        ]
        if self._config.get("IMEX_AUTH_SOURCE") == "ENV_PATH":
            paths = [os.environ.get(name, "") for name in paths]
        try:
            context.load_cert_chain(paths[0], paths[1])
            context.load_verify_locations(paths[2])
        except OSError:  # a guess: the daemon runs, and every handshake fails
            return ssl.SSLContext(protocol)
        return context

    def accept(self, link: socket.socket) -> socket.socket:
        return self._server.wrap_socket(link, server_side=True)

    def connect(self, link: socket.socket, line: str) -> socket.socket:
        """`line` is the peer's in the nodes file, which its certificate must name."""
        expected = self._config.get("IMEX_SECURITY_TARGET_OVERRIDE") or line
        return self._client.wrap_socket(link, server_hostname=expected)

    @staticmethod
    def is_refusal(error: Exception) -> bool:
        return isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
