"""Load the Kubernetes client and its credentials: from the pod, or from a kubeconfig."""

import contextlib
import importlib.util
import os
import ssl
import sys
from typing import Any

from imexd.records import field

_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
# Their __init__ files only re-export, but pull in requests, OAuth, YAML and WebSockets.
_EAGER_PACKAGES = ("kubernetes", "kubernetes.config", "kubernetes.utils")


def _in_cluster(context: str | None) -> bool:
    chosen = context or os.environ.get("KUBECONFIG")
    return not chosen and bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def _skip_eager_imports() -> None:
    """A pod needs none of them, and they would delay its slot."""
    if "kubernetes" not in sys.modules:
        for name in _EAGER_PACKAGES:
            if spec := importlib.util.find_spec(name):
                sys.modules[name] = importlib.util.module_from_spec(spec)


def _configuration(context: str | None) -> Any:
    if _in_cluster(context):
        _skip_eager_imports()
        from kubernetes.config.incluster_config import load_incluster_config as load

        options: dict[str, object] = {}
    else:
        from kubernetes.config.kube_config import load_kube_config as load

        options = {"context": context, "persist_config": False}
    from kubernetes.client.configuration import Configuration

    configuration = Configuration()
    load(client_configuration=configuration, **options)
    return configuration


def new_client(context: str | None) -> Any:
    configuration = _configuration(context)
    configuration.retries = False  # callers back off, with jitter
    configuration.keep_alive = True
    configuration.connection_pool_maxsize = 4
    from kubernetes.client.rest import RESTClientObject

    # This is the transport under ApiClient, which would add only pydantic and models to it.
    client = RESTClientObject(configuration)
    if configuration.verify_ssl and configuration.ssl_ca_cert:
        # Python 3.13's strict default rejects the CAs of older clusters, which kubectl takes.
        tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        client.pool_manager.connection_pool_kw["ssl_context"] = tls
    return client


def default_namespace(context: str | None) -> str:
    if _in_cluster(context):
        with contextlib.suppress(OSError), open(_NAMESPACE_FILE) as file:
            return file.read().strip()
        return "default"
    from kubernetes.config.kube_config import list_kube_config_contexts

    contexts, current = list_kube_config_contexts()
    chosen = next((each for each in contexts if each["name"] == context), current)
    return field(chosen, "context.namespace", "default")
