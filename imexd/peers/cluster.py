"""The peer source for both kinds of membership in a cluster. One thread makes all its writes."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

from imexd.common.pacing import TokenBucket
from imexd.common.problem import ImexdError, Problem
from imexd.common.runtime import Backoff, Runtime
from imexd.common.settings import USUAL_SLOTS, Settings
from imexd.kube.api import Api, ApiError
from imexd.peers.membership import Membership, Step
from imexd.peers.model import IPS, Candidate, Roster, View
from imexd.peers.own_pod import OwnPod
from imexd.peers.saved import Saved, pod_identity

# After a conflict the watch normally brings the winning write within this time, at no cost.
_CATCH_UP_AFTER = 1.0
# A larger clique has both more changes and more work for each. Taking them in batches keeps a
# node's cost from growing with the square of its size.
_REST_PER_MEMBER = 0.002


def _place(roster: Roster | None) -> object:
    return roster and (roster.clique, roster.nodes, roster.me.slot, roster.since)


def _has_lost(view: View) -> bool:
    return bool(view.outvoted or (view.roster and view.rival and view.rival.outranks(view.roster)))


class ClusterPeers:
    def __init__(
        self,
        settings: Settings,
        api: Api,
        pod: OwnPod,
        runtime: Runtime,
        saved: Saved,
        adopted: Roster | None,
        changed: Callable[[View], None],
    ) -> None:
        self.view = View(adopted)
        self._settings, self._saved, self._changed = settings, saved, changed
        self._api, self._pod, self._runtime = api, pod, runtime
        self._worker = runtime.worker(
            "following the peers", self._pass, self._crashed, self._farewell
        )
        self._candidate: Candidate | None = None
        self._joined: Candidate | None = None
        self._membership: Membership | None = None
        self._last_known = View()
        self._kept = adopted
        self._last_list = 0.0
        self._listed_while_kept: float | None = None
        self._serving: bool | None = None
        self._failure: Problem | None = None
        self._backoff = Backoff(runtime.random)
        self._look_at = self._write_at = 0.0
        self._conflict: tuple[float, object] | None = None  # when, and what we saw then
        # If something keeps undoing our writes, do not let the two of us flood the server.
        self._write_budget = TokenBucket(burst=40, per_second=1)

    def prepare(self, *, has_fabric: bool) -> None:
        if has_fabric:
            self._worker.start()
        elif self._settings.peers != "pods" and not self._candidate and not self.view.roster:
            self.join(Candidate("", None, None))  # NVIDIA's controller waits to hear of it

    def join(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self._worker.start()

    def keep(self, running: Roster | None) -> None:
        before, self._kept = self._kept, running
        if _place(before) != _place(running):
            self._worker.wake()

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = serving
            self._worker.wake()

    def close(self, within: float) -> None:
        self._worker.stop(within)

    def _pass(self) -> float:
        """Bring the view up to date, make at most one round of writes, and say how long to rest."""
        if (too_soon := self._look_at - self._runtime.now()) > 0:
            return too_soon
        step = self._look()
        now = self._runtime.now()
        if roster := self.view.roster:
            self._look_at = now + _REST_PER_MEMBER * (len(roster.peers) - USUAL_SLOTS)
        look_again = math.inf if step.look_again_in is None else step.look_again_in
        if now < self._write_at:
            return min(self._write_at - now, look_again)
        try:
            rest = self._write(step, now)
        except ImexdError as error:
            self._failed(error)
            return 0
        if self._failure:
            self._failure = None
            self._backoff.reset()
            return 0
        return min(rest, look_again)

    def _look(self) -> Step:
        kept, candidate = self._kept, self._target()
        held = self._held(kept)
        membership = self._membership if candidate == self._joined else None
        mirrors = membership.mirrors if membership else ()
        outdated = next((mirror.problem for mirror in mirrors if mirror.problem), None)
        trouble = outdated or self._failure
        if membership and all(mirror.listed for mirror in mirrors) and not outdated:
            step = membership.step(held, kept or held, serving=self._serving)
            if not kept and _has_lost(step.view):
                step = membership.step(None, None, serving=self._serving)
            last_list = max((mirror.listed_at for mirror in mirrors), default=0)
            if kept and last_list != self._last_list:
                self._listed_while_kept = last_list
            self._last_list = last_list
            self._last_known = step.view
            self._saved = self._saved._replace(pod_uid="")  # the API server now knows better
        elif held and held == self._last_known.roster:
            step = Step(self._last_known._replace(rival=None, outvoted=None))
        else:
            step = Step(View(held or (self._saved_roster() if trouble else None)))
        view = step.view._replace(listed_at=self._listed_while_kept)
        if trouble and view.roster:
            view = view._replace(warnings=(trouble, *view.warnings))
        elif trouble:
            view = view._replace(wait=trouble)
        if view != self.view:
            self.view = view
            self._changed(self.view)
        return step

    def _target(self) -> Candidate | None:
        """The clique to be in. A running IMEX keeps this node in its own."""
        kept, candidate = self._kept, self._candidate
        return self._joined if kept and candidate and kept.clique != candidate.clique else candidate

    def _held(self, kept: Roster | None) -> Roster | None:
        """The roster whose slot to defend: the last view's, unless IMEX runs in another slot."""
        last, candidate = self.view.roster, self._candidate
        if not kept:
            moved = last and candidate and last.clique != candidate.clique
            return None if moved or _has_lost(self.view) else last
        by_address = last and last.addressing == kept.addressing == IPS
        follows = last and last.clique == kept.clique and by_address
        return last if follows or _place(last) == _place(kept) else kept

    def _saved_roster(self) -> Roster | None:
        """What this very pod had before its container was restarted."""
        roster, settings = self._saved.roster, self._settings
        same_pod = self._saved.pod_uid == pod_identity(settings)
        same_clique = roster and self._candidate and roster.clique == self._candidate.clique
        if not (roster and same_pod and same_clique and settings.pod_ip in ("", roster.me.address)):
            return None
        # A claim on a pod outlives its IMEX. Under NVIDIA's driver, it is the IMEX that counts.
        since = roster.since if settings.peers == "pods" else round(self._runtime.wall(), 3)
        return dataclasses.replace(roster, since=since)

    def _write(self, step: Step, now: float) -> float:
        self._api.connect()
        if (candidate := self._target()) and candidate != self._joined:
            self._move_to(candidate)
            return 0
        if step.write and self._membership:
            return self._write_membership(step.write, self._membership, now)
        self._conflict = None
        return math.inf

    def _write_membership(
        self, write: Callable[[], object], membership: Membership, now: float
    ) -> float:
        seen = [mirror.items() for mirror in membership.mirrors]
        if self._conflict and self._conflict[1] == seen:
            if (rest := self._conflict[0] + _CATCH_UP_AFTER - now) > 0:
                return rest
            membership.catch_up()
            self._conflict = None
            return 0
        if not self._write_budget.take(now):
            return 1
        try:
            write()
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            self._write_at = self._runtime.now() + membership.pause_after_conflict(
                self._runtime.now() - now
            )
            self._conflict = now, seen
        return 0

    def _move_to(self, candidate: Candidate) -> None:
        if self._membership:
            if self._joined and self._joined.clique != candidate.clique:
                self._membership.leave()
            for mirror in self._membership.mirrors:
                mirror.stop()
            self._membership = None
        common = self._api, self._settings, self._pod, self._runtime, candidate, self._worker.wake
        if self._settings.peers == "pods":
            from imexd.peers.pods.membership import PodMembership

            self._membership = PodMembership(*common)
        else:
            from imexd.peers.driver import factory

            known = (self.view.roster, self._saved.roster)
            earlier = next(
                (each for each in known if each and each.clique == candidate.clique), None
            )
            self._membership = factory.membership(*common, earlier)
        self._joined = candidate

    def _failed(self, error: ImexdError) -> None:
        self._failure = error.problem
        retry_after = error.retry_after if isinstance(error, ApiError) else 0
        self._write_at = self._runtime.now() + self._backoff.next_delay(retry_after)

    def _crashed(self, problem: Problem) -> None:
        wait = self.view.wait if self.view.stale else problem
        self.view = self.view._replace(wait=wait, warnings=(problem,))
        self._changed(self.view)

    def _farewell(self) -> None:
        with contextlib.suppress(ImexdError):
            if self._membership:
                self._membership.leave()
