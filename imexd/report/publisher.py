"""What a node tells the cluster about itself."""

from imexd.common.problem import Problem
from imexd.common.records import Json


class Publisher:
    """This one has no cluster to tell, and does nothing. In Kubernetes, see outbox.py."""

    def publish(self, report: Json) -> None:
        """Keep `report` in an annotation on the pod."""

    def announce(self, problem: Problem, *, warning: bool) -> None:
        """Post an Event."""

    def set_usable(self, usable: bool) -> None:
        """Whether a job can run here. Until told, a publisher leaves the Node's label alone."""

    def detach(self, within: float) -> None:
        """Send what is pending and stop. A usable Node keeps its label for the next supervisor."""

    def close(self, within: float) -> None:
        """The same, when IMEX has ended for good."""
        self.set_usable(False)
        self.detach(within)
