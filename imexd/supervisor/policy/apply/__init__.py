"""How each event changes the state. Nothing else does."""

from collections.abc import Callable
from typing import Any

from imexd.common.settings import Settings
from imexd.supervisor.policy import events
from imexd.supervisor.policy.apply import lives, node, running
from imexd.supervisor.policy.events import Event
from imexd.supervisor.policy.state import State

_HANDLERS: dict[type[Event], Callable[[State, Any, Settings, float], None]] = {
    events.Woke: node.woke,
    events.Asked: node.asked,
    events.FabricRead: node.fabric_read,
    events.VersionRead: node.version_read,
    events.ViewChanged: node.view_changed,
    events.Answered: running.answered,
    events.LinksRead: running.links_read,
    events.LinksWanted: running.links_wanted,
    events.Prepared: lives.prepared,
    events.NotPrepared: lives.not_prepared,
    events.GivenFileChanged: lives.given_file_changed,
    events.FilesChecked: running.files_checked,
    events.Troubled: node.troubled,
    events.Started: lives.started,
    events.Signalled: running.signalled,
    events.Stopping: lives.stopping,
    events.HolderSaid: lives.holder_said,
    events.DaemonSpoke: running.daemon_spoke,
    events.Reported: node.reported,
}


def apply(state: State, event: Event, settings: Settings, now: float) -> None:
    _HANDLERS[type(event)](state, event, settings, now)


def is_routine(state: State, event: Event) -> bool:
    """Whether it leaves all as it was reported, as nearly every event on a healthy node does."""
    if isinstance(event, events.Answered):
        return bool(state.run and state.run.answer == event.answer and not state.failure)
    return isinstance(event, events.Woke | events.Asked | events.Reported)
