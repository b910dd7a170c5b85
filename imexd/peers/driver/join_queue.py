"""Take turns at adding rows. All write to one object, so nodes that start together would conflict.

Labelling the pod draws the ticket. The order only saves retries: nothing depends on it.
"""

from imexd.peers.driver.rows import Rows

_PATIENCE = 1  # with a queue that does not move


class JoinQueue:
    def __init__(self) -> None:
        self._rows_seen, self._moved_at = -1, 0.0

    def wait(self, ahead: list[str], rows: Rows, now: float) -> float:
        """How much longer to wait for the last of those ahead. 0: it is this node's turn."""
        if len(rows.holders) != self._rows_seen:
            self._rows_seen, self._moved_at = len(rows.holders), now
        if not ahead or any(ahead[-1] in nodes for nodes in rows.holders.values()):
            return 0
        return max(0, self._moved_at + _PATIENCE - now)
