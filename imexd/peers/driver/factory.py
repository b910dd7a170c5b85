"""All that peers/cluster.py knows of NVIDIA's driver."""

from collections.abc import Callable

from imexd.kube.api import Api
from imexd.peers.driver.clique import CliqueMembership
from imexd.peers.membership import Membership
from imexd.peers.model import Candidate, Roster
from imexd.peers.own_pod import OwnPod
from imexd.runtime import Runtime
from imexd.settings import Settings


def membership(
    api: Api,
    settings: Settings,
    pod: OwnPod,
    runtime: Runtime,
    candidate: Candidate,
    changed: Callable[[], None],
    earlier: Roster | None,
) -> Membership:
    """`earlier` is the last roster of an imexd on this node, in this pod or one before."""
    return CliqueMembership(api, settings, pod, runtime, candidate, changed, earlier)


def without_fabric(api: Api, settings: Settings, pod: OwnPod, runtime: Runtime) -> None:
    """NVIDIA's controller waits for an empty clique label."""
    pod.enter("")
