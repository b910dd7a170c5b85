"""Keep files as they should be, from a thread of their own, since any disk can stall."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from imexd.common import files
from imexd.common.pacing import on_tick
from imexd.common.problem import ImexdError, Problem, unexpected
from imexd.common.runtime import Runtime
from imexd.holder import probe
from imexd.policy.events.base import Event
from imexd.policy.events.node import Troubled

STALLED_AFTER = 10

log = structlog.get_logger()

# Makes a file right, and says whether it was not.
Write = Callable[[], bool | None]


class Disk:
    """The file system. The rack simulation has its own."""

    def signature(self, path: str) -> str:
        return probe.signature(path)

    def read(self, path: Path) -> bytes:
        with contextlib.suppress(ImexdError):
            return files.read_limited(path, files.MIB, "", "")
        return b""

    def replace(self, path: str, text: str, setting: str) -> bool:
        return files.replace(Path(path), text, setting)

    def remove(self, path: Path) -> None:
        files.remove(path)


class Keeper:
    """One thread. Files that must not hold each other up get a keeper each."""

    def __init__(
        self,
        job: str,
        interval: float,
        tick_origin: float,
        disk: Disk,
        runtime: Runtime,
        post: Callable[[Event], None],
    ) -> None:
        self.job, self._interval, self._tick_origin = job, interval, tick_origin
        self._disk, self._runtime, self._post = disk, runtime, post
        self._wanted: dict[str, tuple[object, Write]] = {}
        self._known: dict[str, tuple[object, str]] = {}  # path -> its content and signature
        self._errands: list[Callable[[], Event]] = []
        self._problems: dict[str, list[Problem]] = {}
        self._posted: dict[str, Event] = {}
        self._busy_since: float | None = None
        self._worker = runtime.worker(job, self._pass, self._crashed, self._keep_wanted)

    def want(self, path: str, content: object, write: Write) -> None:
        """From now on, call `write` whenever `content` or the file has changed."""
        if path not in self._wanted or self._wanted[path][0] != content:
            self._wanted = self._wanted | {path: (content, write)}
            self._worker.start()

    def want_text(self, path: str, text: str, setting: str) -> None:
        self.want(path, text, lambda: self._disk.replace(path, text, setting))

    def release(self, path: str) -> None:
        self._wanted = {other: what for other, what in self._wanted.items() if other != path}

    def run_errand(self, errand: Callable[[], Event]) -> None:
        """Call it once in the thread, and post what it returns."""
        self._errands.append(errand)
        self._worker.start()

    def close(self, within: float) -> None:
        self._worker.stop(within)

    def stall(self, now: float) -> Problem | None:
        if (since := self._busy_since) is None or now - since < STALLED_AFTER:
            return None
        cause = f"{self.job} has been stuck for over {STALLED_AFTER} s"
        return Problem("task-stalled", cause, "check the disk that it is on")

    def _pass(self) -> float:
        self._busy_since = self._runtime.now()
        try:
            while self._errands:
                self._post(self._errands.pop(0)())
            self._check()
        finally:
            self._busy_since = None
        problems = tuple(each for some in self._problems.values() for each in some)
        self._post_change("problems", Troubled(self.job, problems))
        return self._tick_within(self._interval) - self._runtime.now()

    def _tick_within(self, seconds: float) -> float:
        return on_tick(self._runtime.now() + seconds, self._tick_origin)

    def _check(self) -> None:
        self._problems = {}
        self._keep_wanted()

    def _keep_wanted(self) -> None:
        for path, (content, write) in self._wanted.items():
            with self._chore(path):
                self._keep(path, content, write)

    def _keep(self, path: str, content: object, write: Write) -> None:
        known = self._known.get(path)
        if known == (content, self._disk.signature(path)):
            return
        if write() and known and known[0] == content:
            log.warning("put back a file that somebody had changed", path=path)
        else:
            log.debug("file checked", path=path)
        self._known[path] = content, self._disk.signature(path)

    def _crashed(self, problem: Problem) -> None:
        self._post_change("problems", Troubled(self.job, (problem,)))

    def _post_change(self, topic: str, event: Event) -> None:
        if self._posted.get(topic) != event:
            self._posted[topic] = event
            self._post(event)

    @contextlib.contextmanager
    def _chore(self, name: str) -> Iterator[None]:
        """A chore that fails becomes a warning, and the others are still done."""
        self._problems[name] = []
        try:
            yield
        except Exception as error:
            self._problems[name] = [unexpected(self.job, error)]
