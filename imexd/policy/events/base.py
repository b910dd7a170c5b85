"""What every event has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from imexd.policy.state import Call, State


class Event(ABC):
    @abstractmethod
    def apply(self, state: State) -> None: ...

    def is_news(self, state: State) -> bool:
        """False spares rebuilding the status, for the events that a healthy node has all day."""
        return True


@dataclass(frozen=True)
class Reply(Event):
    """The end of a call."""

    call: Call

    def apply(self, state: State) -> None:
        if state.calls.get(self.call.question) is self.call:
            del state.calls[self.call.question]
            self.take(state)

    @abstractmethod
    def take(self, state: State) -> None: ...
