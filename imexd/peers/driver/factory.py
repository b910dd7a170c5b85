"""All that peers/cluster.py knows of NVIDIA's driver."""

from collections.abc import Callable

from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.kube.api import Api
from imexd.peers.driver.membership import RowMembership
from imexd.peers.driver.survey import PodSurvey
from imexd.peers.membership import Membership, Step
from imexd.peers.model import CLIQUE_LABEL, Candidate, Roster, View
from imexd.peers.own_pod import OwnPod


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
    if not candidate.clique and settings.may_patch_pod:
        return EmptyLabel(api, settings, pod, runtime)
    return RowMembership(api, settings, pod, runtime, candidate, changed, earlier)


class EmptyLabel:
    """From v25.12, the controller writes the row of a node that says it has no clique."""

    mirrors = ()

    def __init__(self, api: Api, settings: Settings, pod: OwnPod, runtime: Runtime) -> None:
        labels = {settings.domain_label: pod.enter(""), CLIQUE_LABEL: ""}
        self._pods = PodSurvey(api, runtime, settings, pod, labels)

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        return self._pods.upkeep(View(), None, None, disputed=False)

    def pause_after_conflict(self, write_took: float) -> float:
        return write_took

    def catch_up(self) -> None:
        self._pods.read(None, whole_clique=False)

    def leave(self) -> None:
        """The row goes with the pod."""
