"""The peer source in Kubernetes. Its thread asks a Membership for a step, and carries it out.

It works with two rosters. `running` is what IMEX runs with, if it does. `held` is the last one
that the source made, whose slot it defends.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable

from imexd.common.pacing import TokenBucket
from imexd.common.problem import ImexdError, Problem
from imexd.common.runtime import Backoff, Runtime
from imexd.common.settings import USUAL_SLOTS, Settings
from imexd.kube.api import Api, ApiError
from imexd.peers.membership import Context, Membership, Step
from imexd.peers.model import IPS, Candidate, Roster, View
from imexd.peers.own_pod import OwnPod
from imexd.peers.saved import Saved

# A larger clique has more changes, and more work for each. Taking them in batches keeps a node's
# cost from growing with the square of its size.
_REST_PER_MEMBER = 0.002


class ClusterPeers:
    def __init__(
        self,
        settings: Settings,
        api: Api,
        pod: OwnPod,
        runtime: Runtime,
        saved: Saved,
        running: Roster | None,
        changed: Callable[[View], None],
    ) -> None:
        self._settings, self._runtime, self._changed = settings, runtime, changed
        self._worker = runtime.worker("following the peers", self._pass, self._crashed, self._leave)
        self._context = Context(api, settings, pod, runtime, self._worker.wake)
        self._saved, self._running = saved, running
        self._serving: bool | None = None
        self._wanted: Candidate | None = None
        self._joined: Candidate | None = None
        self._membership: Membership | None = None
        self.view = self._last_view = View(running)  # `view` adds any trouble with the API server
        self._last_list: float | None = None
        self._listed_while_running: float | None = None
        self._failure: Problem | None = None
        self._look_at = self._request_at = 0.0
        self._after_failure = Backoff(runtime.random)
        self._after_conflict = Backoff(runtime.random, first=0.04, most=2)
        # If something keeps undoing our writes, the two of us must not flood the server.
        self._budget = TokenBucket(burst=40, per_second=1)
        self._worker.start()  # it loads the credentials while nvidia-smi runs

    def prepare(self, *, has_fabric: bool) -> None:
        if not (has_fabric or self._settings.peers == "pods" or self._wanted or self.view.roster):
            self.join(Candidate("", None, None))  # NVIDIA's controller waits for such nodes too

    def join(self, candidate: Candidate) -> None:
        self._wanted = candidate
        self._worker.wake()

    def keep(self, running: Roster | None) -> None:
        before, self._running = self._running, running
        if _place(before) != _place(running):
            self._worker.wake()

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = serving
            self._worker.wake()

    def close(self, within: float) -> None:
        self._worker.stop(within)

    def _pass(self) -> float:
        """Update the view, make at most one step's request, and return how long to rest."""
        now, running, wanted = self._runtime.now(), self._running, self._wanted
        if now < self._look_at:
            return self._look_at - now
        if running and wanted and running.clique != wanted.clique:
            wanted = self._joined  # the move waits until IMEX has been stopped
        step = self._look(running, wanted)
        if roster := step.view.roster:
            self._look_at = now + _REST_PER_MEMBER * (len(roster.peers) - USUAL_SLOTS)
        rest = math.inf if step.look_again_in is None else step.look_again_in
        if now < self._request_at:
            return min(self._request_at - now, rest)
        try:
            self._context.api.connect()
            if wanted and wanted != self._joined:
                self._move_to(wanted)
                rest = 0
            elif step.request:
                rest = self._request(step.request)
        except ImexdError as error:
            retry_after = error.retry_after if isinstance(error, ApiError) else 0
            self._request_at = self._runtime.now() + self._after_failure.next_delay(retry_after)
            self._failure = error.problem
            return 0
        had_failed, self._failure = self._failure, None
        self._after_failure.reset()
        return 0 if had_failed else rest

    def _look(self, running: Roster | None, wanted: Candidate | None) -> Step:
        held = self._slot_to_defend(running, wanted)
        membership = self._membership if wanted == self._joined else None
        mirrors = membership.mirrors if membership else ()
        outage = next((mirror.problem for mirror in mirrors if mirror.problem), None)
        trouble = outage or self._failure
        if membership and not outage and all(mirror.listed for mirror in mirrors):
            step = membership.step(held, running, serving=self._serving)
            if not running and _has_lost_slot(step.view):
                step = membership.step(None, None, serving=self._serving)
            last_list = max(mirror.listed_at for mirror in mirrors)
            if running and last_list != self._last_list:
                self._listed_while_running = last_list
            self._last_list = last_list
        elif held and held == self._last_view.roster:
            step = Step(self._last_view._replace(rival=None, outvoted=None))  # may be outdated
        else:
            step = Step(View(held or (self._saved_roster(wanted) if trouble else None)))
        view = self._last_view = step.view._replace(listed_at=self._listed_while_running)
        if running and held and view.roster is held and held.nodes != running.nodes:
            # The members could not be read, so a change that is pending may have been undone.
            view = view._replace(roster=running)
        if trouble and view.roster:
            view = view._replace(warnings=(trouble, *view.warnings))
        elif trouble:
            view = view._replace(wait=trouble)
        self._show(view)
        return step

    def _slot_to_defend(self, running: Roster | None, wanted: Candidate | None) -> Roster | None:
        """The last roster, which has the latest peers, as long as its slot is still ours."""
        last = self._last_view.roster
        if not last:
            return running
        if not running:
            has_moved = wanted and wanted.clique != last.clique
            return None if has_moved or _has_lost_slot(self._last_view) else last
        # Among addresses IMEX finds its line by its own, so the slot can change while it runs.
        may_differ = last.addressing == running.addressing == IPS and last.clique == running.clique
        return last if may_differ or _place(last) == _place(running) else running

    def _saved_roster(self, wanted: Candidate | None) -> Roster | None:
        """Lets a container that restarts during an outage start IMEX as its pod last had it."""
        roster, settings = self._saved.roster, self._settings
        if not roster or not wanted or roster.clique != wanted.clique:
            return None
        same_pod = self._saved.pod_uid == settings.pod_identity
        server_has_answered = self._last_list is not None
        if server_has_answered or not same_pod or settings.pod_ip not in ("", roster.me.address):
            return None
        # A claim on a pod outlives its IMEX. Under NVIDIA's driver, only the IMEX's age counts.
        since = roster.since if settings.peers == "pods" else round(self._runtime.wall(), 3)
        return dataclasses.replace(roster, since=since)

    def _request(self, request: Callable[[], object]) -> float:
        if not self._budget.take(self._runtime.now()):
            return 1
        try:
            request()
            self._after_conflict.reset()
        except ApiError as error:
            if not error.is_conflict:
                raise
            self._request_at = self._runtime.now() + self._after_conflict.next_delay()
        return 0

    def _move_to(self, wanted: Candidate) -> None:
        if self._membership:
            if self._joined and self._joined.clique != wanted.clique:
                self._membership.leave()
            for mirror in self._membership.mirrors:
                mirror.stop()
            self._membership = self._joined = None
        if self._settings.peers == "pods":
            from imexd.peers.pods.membership import PodMembership

            self._membership = PodMembership(self._context, wanted)
        else:
            from imexd.peers.driver.membership import join

            known = (self.view.roster, self._saved.roster)
            earlier = next((each for each in known if each and each.clique == wanted.clique), None)
            self._membership = join(self._context, wanted, earlier)
        self._joined = wanted

    def _show(self, view: View) -> None:
        if view != self.view:
            self.view = view
            self._changed(view)

    def _crashed(self, problem: Problem) -> None:
        wait = self.view.wait if self.view.stale else problem
        roster = self._running or self.view.roster
        self._show(self.view._replace(roster=roster, wait=wait, warnings=(problem,)))

    def _leave(self) -> None:
        with contextlib.suppress(ImexdError):
            if self._membership:
                self._membership.leave()


def _place(roster: Roster | None) -> object:
    """What this node defends. Unlike IMEX, a rival also cares how old the claim is."""
    return roster and (roster.clique, roster.nodes, roster.me.slot, roster.since)


def _has_lost_slot(view: View) -> bool:
    return bool(view.outvoted or (view.roster and view.rival and view.rival.outranks(view.roster)))
