"""Choose the peer source and the publisher. Each is imported only if it is used."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from imexd.common.problem import Problem
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.peers.model import PeerSource, Roster, View
from imexd.peers.saved import Saved
from imexd.report.publisher import Publisher

if TYPE_CHECKING:
    from imexd.kube.api import Api


class Connections(NamedTuple):
    source: PeerSource
    publisher: Publisher
    api_errors: Mapping[str, int]


def connect(
    settings: Settings,
    given_nodes_file: Path | None,
    runtime: Runtime,
    saved: Saved,
    adopted: Roster | None,
    changed: Callable[[View], None],
    trouble: Callable[[Problem | None], None],
    api: "Api | None" = None,
) -> Connections:
    if given_nodes_file:
        from imexd.peers.file.source import FilePeers

        source = FilePeers(settings, given_nodes_file, runtime, adopted, changed)
        return Connections(source, Publisher(), {})
    from imexd.kube.api import Api
    from imexd.peers.cluster import ClusterPeers
    from imexd.peers.own_pod import OwnPod
    from imexd.report.outbox import Outbox

    api = api or Api()
    pod = OwnPod(api, settings)
    return Connections(
        ClusterPeers(settings, api, pod, runtime, saved, adopted, changed),
        Outbox(api, pod, runtime, trouble, label_node=settings.label_node)
        if settings.may_patch_pod
        else Publisher(),
        api.errors,
    )
