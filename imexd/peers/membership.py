"""What cluster.py needs from pods/ and from driver/."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.kube.api import Api
from imexd.kube.mirror import Mirror
from imexd.peers.model import Roster, View
from imexd.peers.own_pod import OwnPod


class Context(NamedTuple):
    api: Api
    settings: Settings
    pod: OwnPod
    runtime: Runtime
    wake: Callable[[], None]  # asks for another step


class Step(NamedTuple):
    view: View
    request: Callable[[], object] | None = None  # the next call to the API server
    look_again_in: float | None = None  # even if no watch brings news


class Membership(Protocol):
    """This node's stay in one clique."""

    mirrors: Sequence[Mirror[Any]]  # a step is made only while all are up to date

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        """Defend the slot of `held`, or seek one if there is none. This makes no request itself.

        `running` is what IMEX runs with, if it does. Its nodes file may be older than `held`'s.
        While `serving` is None, what peers see of this node's IMEX must stay as it is.
        """

    def leave(self) -> None: ...
