"""`python -m imexd.report.unlabel`: removes imexd's label from all Nodes, at `helm uninstall`."""

import sys

from imexd.kube.api import Api, ApiError, path_of

LABEL = "imexd/ready"


def main() -> None:
    api = Api()
    try:
        for node in api.request("GET", path_of("nodes"), query={"labelSelector": LABEL})["items"]:
            path = path_of("nodes", name=node["metadata"]["name"])
            api.request("PATCH", path, {"metadata": {"labels": {LABEL: None}}})
    except ApiError as error:
        sys.exit(f"{error.problem.cause}. Fix: kubectl label nodes --all {LABEL}-")


if __name__ == "__main__":
    main()
