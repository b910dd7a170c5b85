"""One stay in one clique. Pods and ComputeDomainCliques each have their own way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from imexd.kube.mirror import Mirror
from imexd.peers.model import Roster, View


class Step(NamedTuple):
    view: View
    write: Callable[[], object] | None = None
    look_again_in: float | None = None


class Membership(Protocol):
    @property
    def mirrors(self) -> Sequence[Mirror[Any]]: ...

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        """`held` is the last roster, whose slot to defend. `running` has IMEX's nodes file.

        While `serving` is None, what peers see of this node's IMEX must stay as it is.
        """

    def pause_after_conflict(self, write_took: float) -> float:
        """Those who lost to the same write see its event together, and must not retry together."""

    def catch_up(self) -> None:
        """Read directly what the last write conflicted on."""

    def leave(self) -> None: ...
