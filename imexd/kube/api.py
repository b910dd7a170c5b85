"""Requests to the API server, as plain dicts. The typed APIs would triple the start-up time."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3

from imexd.common.problem import ImexdError
from imexd.common.records import Json, field
from imexd.kube import credentials

CONNECT_TIMEOUT, READ_TIMEOUT = 5, 15
LONGEST_SILENCE = 90  # of a watch. The server sends a bookmark every minute.
_LOG_IN = "your login has expired: log in again; in a pod, check the service account token"
_GRANT = "grant that verb to the account; in a pod, `imexd doctor` checks each one"


class ApiError(ImexdError):
    def __init__(self, status: int, code: str, cause: str, fix: str, retry_after: int = 0) -> None:
        super().__init__(code, cause, fix)
        self.status = status  # 0: no answer
        self.retry_after = retry_after

    @property
    def is_conflict(self) -> bool:
        """Somebody else has changed or deleted the object first."""
        return self.status in (404, 409)


def path_of(resource: str, namespace: str = "", name: str = "") -> str:
    root = {
        "daemonsets": "/apis/apps/v1",
        "leases": "/apis/coordination.k8s.io/v1",
        "computedomaincliques": "/apis/resource.nvidia.com/v1beta1",
        "computedomains": "/apis/resource.nvidia.com/v1beta1",
    }.get(resource, "/api/v1")
    namespace = "" if resource == "nodes" else namespace
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", resource, name]))


class Watch:
    def __init__(self, response: Any, events: Iterator[Json]) -> None:
        self._response, self._events = response, events

    def read(self) -> list[Json] | None:
        """Blocks for the next events. None once it has ended or gone silent; ApiError if it broke.

        A model of the server returns [] for "none yet", and calls `wake` when it has more.
        """
        return next(([event] for event in self._events), None)

    def close(self) -> None:
        """May be called from any thread, and more than once."""
        with contextlib.suppress(Exception):  # it has ended, and given its connection back
            self._response.shutdown()


class Api:
    """Safe to share between threads. Nothing is read until the first use."""

    def __init__(self, context: str | None = None, kubeconfig: Path | str | None = None) -> None:
        self.errors: Counter[str] = Counter()
        self._choice = credentials.Choice(context, str(kubeconfig) if kubeconfig else None)
        self._server: credentials.Server | None = None

    def connect(self) -> credentials.Server:
        if server := self._server:
            return server
        try:
            self._server = server = credentials.find_server(self._choice)
        except Exception as error:  # a bad file surfaces as a YAML, key or type error too
            raise ApiError(
                0,
                "api-credentials",
                f"cannot load Kubernetes credentials: {error}",
                "in a pod, mount the service account token; elsewhere check the kubeconfig",
            ) from None
        return server

    def default_namespace(self) -> str:
        self.connect()  # which explains a bad kubeconfig
        return credentials.default_namespace(self._choice)

    def request(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Json:
        """A PATCH is a merge patch if `body` is a dict, and a JSON patch if it is a list."""
        with self._failures():
            answer = json.loads(self._send(method, path, body, query, READ_TIMEOUT).data)
            if not isinstance(answer, dict):
                raise ValueError("the answer is not a JSON object")
            return answer

    def watch(
        self, path: str, query: Mapping[str, str], seconds: int, wake: Callable[[], None]
    ) -> Watch:
        """Only a model of the server uses `wake`: see `Watch.read`."""
        query = {**query, "watch": "true", "timeoutSeconds": str(seconds)}
        with self._failures():
            response = self._send("GET", path, None, query, LONGEST_SILENCE)
        return Watch(response, self._events(response))

    def _events(self, response: Any) -> Iterator[Json]:
        rest = b""
        silence = contextlib.suppress(urllib3.exceptions.ReadTimeoutError)
        with self._failures(), contextlib.closing(response), silence:
            for chunk in response.stream(65536):
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    if field(event, "type", "") == "ERROR":
                        raise refusal(field(event, "object.code", 500), event["object"])
                    yield event

    def _send(
        self, method: str, path: str, body: object, query: Mapping[str, str] | None, timeout: int
    ) -> Any:
        server = self.connect()
        kind = "json-patch+json" if isinstance(body, list) else "merge-patch+json"
        headers = {
            "Accept": "application/json",
            "Content-Type": f"application/{kind if method == 'PATCH' else 'json'}",
            "User-Agent": "imexd",
        }
        response = server.pool.request(
            method,
            server.url + quote(path) + (f"?{urlencode(query)}" if query else ""),
            body=None if body is None else json.dumps(body),
            headers=headers | server.identity(),
            timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT, read=timeout),
            retries=False,  # callers back off, with jitter
            preload_content=False,
        )
        if response.status < 300:
            return response
        if response.status == 401:
            self._server = None  # read the credentials again: they may have been rotated
        try:
            status = json.loads(response.data)
        except ValueError:
            status = {"message": response.data[:200].decode(errors="replace")}
        if response.status == 404 and not _is_from_server(status, response.data):
            cause = "something in front of the API server answered 404"
            raise ApiError(502, "api-error", cause, "check any proxy or load balancer on the way")
        retry_after = response.headers.get("Retry-After", "")
        raise refusal(response.status, status, int(retry_after) if retry_after.isdecimal() else 0)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self.errors[str(error.status)] += 1
            raise
        except Exception as error:  # urllib3, ssl and JSON, with no common base
            self.errors["0"] += 1
            raise ApiError(
                0,
                "api-unreachable",
                f"cannot reach the API server: {_root_cause(error)}",
                "check the control plane and the network; behind a proxy, add it to NO_PROXY",
            ) from None


def _is_from_server(status: object, text: bytes) -> bool:
    """A proxy's 404 does not prove that an object is gone. The text is for a missing CRD."""
    return field(status, "kind", "") == "Status" or text.strip() == b"404 page not found"


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def refusal(status: int, body: object, retry_after: int = 0) -> ApiError:
    code, fix = {
        401: ("api-credentials", _LOG_IN),
        403: ("api-forbidden", _GRANT),
        404: ("api-not-found", "check POD_NAME and POD_NAMESPACE, and that the CRD is installed"),
    }.get(status, ("api-error", "if this lasts, check the API server's health and load"))
    cause = f"the API server answered {status}: {field(body, 'message', 'no message')}"
    return ApiError(status, code, cause, fix, min(retry_after, 60))
