"""Give one wave of pods the new image, watch them, and put the old one back if they do worse."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable

from imexd.common.records import Json
from imexd.common.text import listed
from imexd.kube.api import ApiError
from imexd.upgrade.install import Install
from imexd.upgrade.pods import Pod

STEADY_FOR = 10  # a supervisor that fails soon after its first report must not pass
POLL = 2
_PROGRESS_EVERY = 20

Troubles = dict[str, str]  # by pod


def describe(troubles: Troubles) -> str:
    by_cause = defaultdict(list)
    for name, cause in sorted(troubles.items()):
        by_cause[cause].append(name)
    lines = [f"{listed(names)}: {cause}" for cause, names in by_cause.items()]
    return "; ".join(lines[:2]) + (f"; and {len(lines) - 2} other causes" if lines[2:] else "")


class Wave:
    def __init__(
        self, install: Install, pods: list[Pod], timeout: float, say: Callable[[str], None]
    ) -> None:
        self._install, self._timeout, self._say = install, timeout, say
        self._names, self._cliques = [pod.name for pod in pods], {pod.clique for pod in pods}
        self._notes: dict[str, Json] = {}

    def upgrade(self, image: str, *, is_first: bool) -> Troubles:
        """Returns why it failed, if it did. Only after the first wave may a pull be retried."""
        pods = self._install.pods(self._cliques)  # their health now, not when the plan was made
        for name in self._names:
            if not (pod := pods.get(name)) or not (pod.is_running or pod.unfinished):
                self._say(f"  {name} has stopped running, and is left alone")
                continue
            self._notes[name] = note = pod.note(image)
            try:
                if pod.image != image and self._install.set_image(pod, image, note) == pod.image:
                    self._install.forget(name)  # a webhook turns the image into the one it has
                    del self._notes[name]
            except ApiError as error:
                return {name: error.problem.cause}

        def lacks(pod: Pod, note: Json) -> str:
            started = pod.has_new_supervisor(note)
            return pod.shortfall(note) or ("" if started else "its new supervisor has not started")

        def fails(pod: Pod, note: Json) -> str:
            return pod.failure(note, may_retry_pull=not is_first)

        if not (troubles := self._watch(lacks, fails)):
            self._forget()
        return troubles

    def put_back(self) -> Troubles:
        """Returns what is still worse than before."""
        pods, refused = self._install.pods(), {}
        self._notes = {name: note for name, note in self._notes.items() if name in pods}
        self._cliques = {pods[name].clique for name in self._notes}
        for name, note in self._notes.items():
            try:
                if pods[name].image != note["from"]:
                    self._install.set_image(pods[name], note["from"], note)
            except ApiError as error:
                refused[name] = error.problem.cause
        if refused:
            return refused
        self._forget()
        return self._watch(Pod.shortfall, lambda *_: "") if self._notes else {}

    def _forget(self) -> None:
        for name in self._notes:
            with contextlib.suppress(ApiError):  # the next run only judges that pod once more
                self._install.forget(name)

    def _watch(
        self, lacks: Callable[[Pod, Json], str], fails: Callable[[Pod, Json], str]
    ) -> Troubles:
        """Until no pod has lacked anything for a while, one fails, or the time is up."""
        began = healthy_since = said_at = time.monotonic()
        while True:
            time.sleep(POLL)
            pods, now = self._install.pods(self._cliques), time.monotonic()
            failed = {
                name: fails(pods[name], note)
                if name in pods
                else "it has left its clique or is gone"
                for name, note in self._notes.items()
            }
            if failed := {name: cause for name, cause in failed.items() if cause}:
                return failed
            lacking = {n: why for n, note in self._notes.items() if (why := lacks(pods[n], note))}
            if lacking and now >= began + self._timeout:
                return {name: f"after {self._timeout:g} s, {why}" for name, why in lacking.items()}
            if lacking:
                healthy_since = now
            elif now >= healthy_since + STEADY_FOR:
                return {}
            if lacking and now >= said_at + _PROGRESS_EVERY:
                said_at = now
                self._say(
                    f"  waiting for {len(lacking)} of {len(self._notes)}: {describe(lacking)}"
                )
