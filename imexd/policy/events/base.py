"""What every event has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import dataclass_transform

from imexd.policy.state import Call, State


@dataclass_transform(eq_default=False)
class Event(ABC):
    """Each subclass is a dataclass. Only `__init__` is generated, which keeps the import quick."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or dataclass() spends time on making one up
        dataclass(cls, eq=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    @abstractmethod
    def apply(self, state: State) -> None: ...

    def is_news(self, state: State) -> bool:
        """False spares rebuilding the status, for the events that a healthy node has all day."""
        return True


class Reply(Event):
    """The end of a call."""

    call: Call

    def apply(self, state: State) -> None:
        if state.calls.get(self.call.question) is self.call:
            del state.calls[self.call.question]
            self.take(state)

    @abstractmethod
    def take(self, state: State) -> None: ...
