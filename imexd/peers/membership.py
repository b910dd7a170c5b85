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

    def step(self, held: Roster | None, *, serving: bool | None) -> Step:
        """While `serving` is None, what peers see of this node's IMEX must stay as it is."""

    def pause_after_conflict(self, write_took: float) -> float:
        """Those who lost to the same write see its event together, and must not retry together."""

    def catch_up(self) -> None:
        """Read directly what the last write conflicted on."""

    def leave(self) -> None: ...


class Relists:
    """What was listed anew may be a backup's, until its owners have put it right.

    With addresses, following it would restart IMEX, so a running one waits that long.
    """

    def __init__(self, mirror: Mirror[Any], patience: float) -> None:
        self._mirror, self._patience = mirror, patience
        self._lists_seen, self._trusted_at = 0, 0.0

    def doubt_left(self, held: Roster | None, now: float) -> float:
        if self._mirror.listed != self._lists_seen and held:
            self._trusted_at = now + self._patience
        self._lists_seen = self._mirror.listed
        return max(0, self._trusted_at - now)
