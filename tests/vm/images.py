"""The project's image in three versions, and a registry that the guests pull them from."""

import contextlib
import http.server
import json
import re
import shutil
import threading

from imexd.version import VERSION
from tests.support.layers import BASE, BUILD_OPTIONS, debian, import_base, layer, run
from tests.support.tools import ROOT
from tests.vm.network import GATEWAY

REGISTRY = f"{GATEWAY}:5000"
REPOSITORY = f"{REGISTRY}/imexd"
CURRENT, NEXT, BROKEN = VERSION, f"{VERSION}.post1", "broken"
_RENUMBER = f"""cd /opt/imexd/lib/*/site-packages/imexd
sed -i s/{CURRENT}/{NEXT}/ version.py; rm __pycache__/version.*"""
_BREAK = r"printf '#!/bin/sh\necho cannot start >&2\nexit 1\n' >/opt/imexd/bin/imexd"
_FOR_LIBRARIES = "Dockerfile", "requirements.lock"
_CHECKOUT = "requirements.lock", "pyproject.toml", "README.md", "imexd", "manifests"


def checkout(folder, version=CURRENT):
    """Copy what an install needs, as another version if asked."""
    folder.mkdir()
    run("cp", "-r", *(ROOT / name for name in _CHECKOUT), folder)
    stamp = folder / "imexd/version.py"
    stamp.write_text(stamp.read_text().replace(CURRENT, version))
    return folder


def _buildah(store, *arguments):
    where = "--root", store / "root", "--runroot", store / "run", "--storage-driver", "overlay"
    return run("unshare", "--mount", "buildah", *where, *arguments).stdout.strip()


def _build(store):
    _buildah(store, "build", "--layers", *BUILD_OPTIONS, f"--build-arg=BASE={BASE}", "-t=app", ROOT)


def _publish(store, tag, script="", command="imexd run"):
    container = _buildah(store, "from", "localhost/app")
    if script:
        _buildah(store, "run", "--isolation=chroot", container, "sh", "-ec", script)
    _buildah(store, "config", "--cmd", command, container)
    # `buildah push` would compress every layer again.
    _buildah(
        store, "commit", "--rm", "--disable-compression", container, f"oci:{store}/layout:{tag}"
    )


def _store():
    base = debian()

    def build(store):
        import_base(lambda *arguments: _buildah(store, *arguments))
        _build(store)
        _publish(store, "libraries")

    return layer("store", (base.name, [(ROOT / n).read_text() for n in _FOR_LIBRARIES]), build)


def build_images():
    """Bring the tags up to date, and return the store that has them."""
    store = _store()
    sources = [*sorted((ROOT / "imexd").rglob("*.py")), ROOT / "pyproject.toml"]

    def build(_):
        _build(store)
        _publish(store, CURRENT)
        _publish(store, NEXT, _RENUMBER)
        _publish(store, BROKEN, _BREAK)
        _publish(store, "pause", command="sleep infinity")

    layer("images", (store.name, [(path.name, path.read_text()) for path in sources]), build)
    return store


class _Pulls(http.server.BaseHTTPRequestHandler):
    """The two routes of a registry that a pull needs, from an OCI layout."""

    def do_HEAD(self):
        layout = self.server.layout
        tags = {
            each["annotations"]["org.opencontainers.image.ref.name"]: each["digest"]
            for each in json.loads((layout / "index.json").read_text())["manifests"]
            if "annotations" in each
        }
        asked = re.fullmatch(r"/v2/imexd/(?:manifests|blobs)/([\w.:]+)(\?.*)?", self.path)
        digest = tags.get(asked[1], asked[1]) if asked else "none"
        if not (blob := layout / "blobs" / digest.replace(":", "/")).is_file():
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
        self.send_header("Content-Length", blob.stat().st_size)
        self.send_header("Docker-Content-Digest", digest)
        self.end_headers()
        return blob

    def do_GET(self):
        if blob := self.do_HEAD():
            with blob.open("rb") as content:
                shutil.copyfileobj(content, self.wfile)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(store):
    with http.server.ThreadingHTTPServer((GATEWAY, 5000), _Pulls) as server:
        server.layout = store / "layout"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
