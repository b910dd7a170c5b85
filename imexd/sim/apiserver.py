"""Just enough of the Kubernetes API for the dry-run: pods, Leases and Events, on loopback."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from imexd.sim.store import Store, matches, merge


class EmbeddedApi(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store = Store()
        self.down = False
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """Ignore broken connections: scenarios kill clients on purpose."""

    def set_down(self, down: bool) -> None:
        with self.store.changed:
            self.down = down
            self.store.changed.notify_all()

    def write_kubeconfig(self, path: Path) -> None:
        server = f"http://127.0.0.1:{self.server_port}"
        config = {
            "clusters": [{"name": "dry-run", "cluster": {"server": server}}],
            "users": [{"name": "dry-run", "user": {}}],
            "contexts": [{"name": "dry-run", "context": {"cluster": "dry-run", "user": "dry-run"}}],
            "current-context": "dry-run",
        }
        path.write_text(json.dumps(config))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: EmbeddedApi

    def log_message(self, *_: object) -> None:
        """Keep request lines off the dry-run's screen."""

    def _handle(self) -> None:
        url = urlsplit(self.path)
        _, kind, name, *_ = [*url.path.partition("/namespaces/")[2].split("/"), "", ""]
        query = dict(parse_qsl(url.query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if "watch" in query and not self.server.down:
            with contextlib.suppress(OSError):
                self._watch(kind, query)
            return
        code, answer = 503, {"message": "simulated outage"}
        if not self.server.down:
            code, answer = self.server.store.answer(self.command, kind, name, query, body)
        data = json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = _handle  # noqa: N815

    def _watch(self, kind: str, query: dict[str, str]) -> None:
        store, selector = self.server.store, query.get("labelSelector", "")
        position, deadline = (
            int(query["resourceVersion"]),
            time.time() + int(query["timeoutSeconds"]),
        )
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while not self.server.down and time.time() < deadline:
            with store.changed:
                if position == len(store.history):
                    store.changed.wait(deadline - time.time())
                changes = store.history[position:]
            for changed_kind, before, after in changes:
                position += 1
                if changed_kind == kind and (matches(before, selector) or matches(after, selector)):
                    event = "MODIFIED" if matches(after, selector) else "DELETED"
                    resource = merge(
                        after or before, {"metadata": {"resourceVersion": str(position)}}
                    )
                    line = json.dumps({"type": event, "object": resource}).encode() + b"\n"
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")
