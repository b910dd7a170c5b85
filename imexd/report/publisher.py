"""Who hears of this node's state, apart from those who ask it."""

from typing import Protocol

from imexd.common.problem import Problem
from imexd.common.records import Json


class Publisher(Protocol):
    def publish(self, report: Json) -> None: ...

    def announce(self, problem: Problem, *, warning: bool) -> None: ...

    def set_usable(self, usable: bool) -> None:
        """Whether a job can run here. Until told, a publisher leaves the Node's label alone."""

    def detach(self, within: float) -> None:
        """Stop, while IMEX runs on. The Node keeps its label, unless the pod is being deleted."""

    def close(self, within: float) -> None: ...


class Nobody:
    """Without a cluster there is nobody to tell."""

    def publish(self, report: Json) -> None:
        pass

    def announce(self, problem: Problem, *, warning: bool) -> None:
        pass

    def set_usable(self, usable: bool) -> None:
        pass

    def detach(self, within: float) -> None:
        pass

    def close(self, within: float) -> None:
        pass
