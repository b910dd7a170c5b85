"""Remove imexd's label where no supervisor is at work. As a program, for `helm uninstall`."""

import contextlib
import sys
from collections.abc import Callable

from imexd.kube.api import Api, ApiError, path_of

LABEL = "imexd/ready"
_RETRY = 10


def _remove(api: Api, node: str) -> None:
    api.request("PATCH", path_of("nodes", name=node), {"metadata": {"labels": {LABEL: None}}})


def remove_until_done(api: Api, node: str, is_called_off: Callable[[float], bool]) -> None:
    """`is_called_off` may wait that many seconds for its answer."""
    while True:
        with contextlib.suppress(ApiError):
            return _remove(api, node)
        if is_called_off(_RETRY):
            return None


def main() -> None:
    api = Api()
    try:
        for node in api.request("GET", path_of("nodes"), query={"labelSelector": LABEL})["items"]:
            _remove(api, node["metadata"]["name"])
    except ApiError as error:
        sys.exit(f"{error.problem.cause}. Fix: kubectl label nodes --all {LABEL}-")


if __name__ == "__main__":
    main()
