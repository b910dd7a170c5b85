"""The thread of a peer source. Its calls block, and must never hold supervision up."""

import threading
from collections.abc import Callable

from imexd.problem import Problem

_LONGEST_REST = 3600
_REST_AFTER_A_BUG = 5


class Worker:
    def __init__(
        self,
        work: Callable[[], float],
        finish: Callable[[], None],
        crashed: Callable[[Problem], None],
    ) -> None:
        """`work` returns the seconds until it wants to be called again, unless woken."""
        self._work, self._finish, self._crashed = work, finish, crashed
        self._woken = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, within: float) -> None:
        self._stopping = True
        self.wake()
        if self._thread.ident:
            self._thread.join(within)

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._stopping:
                return self._finish()
            try:
                rest = self._work()
            except Exception as error:  # a bug here must show, and must not cost a job its IMEX
                cause = f"internal error while following the peers: {error!r}"
                self._crashed(Problem("internal", cause, "report this as a bug in imexd"))
                rest = _REST_AFTER_A_BUG
            self._woken.wait(min(rest, _LONGEST_REST))
