"""Where the API server is, and how to prove who we are: from the pod, or from a kubeconfig.

The Kubernetes package is slow to import and large, so a pod does without it unless a proxy is set.
"""

import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import urllib3

from imexd.common.records import field

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_CONNECTIONS = 4
# Keep-alives find a dead connection within 75 s, and stop a NAT from dropping an idle one.
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]


class Choice(NamedTuple):
    """kubectl's flags of the same names."""

    context: str | None = None
    kubeconfig: str | None = None


class Server(NamedTuple):
    url: str
    pool: urllib3.PoolManager
    identity: Callable[[], dict[str, str]]  # headers, asked for anew since tokens rotate


def _in_cluster(choice: Choice) -> bool:
    chosen = any(choice) or os.environ.get("KUBECONFIG")
    return not chosen and bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def find_server(choice: Choice) -> Server:
    proxied = any(name.lower() in ("https_proxy", "http_proxy", "all_proxy") for name in os.environ)
    return _from_pod() if _in_cluster(choice) and not proxied else _from_package(choice)


def _from_pod() -> Server:
    def identity() -> dict[str, str]:
        return {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text().strip()}"}

    identity()
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    pool = urllib3.PoolManager(
        maxsize=_CONNECTIONS,
        socket_options=_SOCKET_OPTIONS,
        ssl_context=_trusting(ACCOUNT / "ca.crt"),
    )
    return Server(f"https://{f'[{host}]' if ':' in host else host}:{port}", pool, identity)


def _from_package(choice: Choice) -> Server:
    from kubernetes import config
    from kubernetes.client.configuration import Configuration
    from kubernetes.client.rest import RESTClientObject

    loaded: Any = Configuration()
    if _in_cluster(choice):
        config.load_incluster_config(client_configuration=loaded)
    else:
        config.load_kube_config(_files(choice), choice.context, loaded, persist_config=False)
    loaded.connection_pool_maxsize, loaded.socket_options = _CONNECTIONS, _SOCKET_OPTIONS
    pool = RESTClientObject(loaded).pool_manager
    if loaded.verify_ssl and loaded.ssl_ca_cert:
        pool.connection_pool_kw["ssl_context"] = _trusting(loaded.ssl_ca_cert)

    def identity() -> dict[str, str]:
        return {secret["key"]: secret["value"] for secret in loaded.auth_settings().values()}

    return Server(loaded.host, pool, identity)


def _files(choice: Choice) -> str | None:
    """The package would skip a missing file, and then say only that it found no configuration."""
    if choice.kubeconfig:
        Path(choice.kubeconfig).stat()
    return choice.kubeconfig or os.environ.get("KUBECONFIG") or None


def _trusting(authority: Path | str) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=authority)
    # Python 3.13's strict default rejects the CAs of older clusters, which kubectl takes.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls


def default_namespace(choice: Choice) -> str:
    if _in_cluster(choice):
        with contextlib.suppress(OSError):
            return (ACCOUNT / "namespace").read_text().strip()
        return "default"
    from kubernetes.config.kube_config import list_kube_config_contexts

    contexts, current = list_kube_config_contexts(_files(choice))
    chosen = next((each for each in contexts if each["name"] == choice.context), current)
    return field(chosen, "context.namespace", "default")
