"""Membership through a row of NVIDIA's driver, side by side with its Go daemon."""

import functools
from collections.abc import Callable

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.runtime import Runtime
from imexd.common.settings import Settings
from imexd.kube.api import Api, ApiError
from imexd.peers.driver import nodes_file, rows
from imexd.peers.driver.join_queue import JoinQueue
from imexd.peers.driver.rows import Rows
from imexd.peers.driver.survey import ROUTINE, PodSurvey
from imexd.peers.driver.tables import CliqueTable, DomainTable, Table
from imexd.peers.membership import Step
from imexd.peers.model import (
    CLIQUE_LABEL,
    IPS,
    NAMES,
    Candidate,
    Member,
    Roster,
    View,
    names_unsupported,
)
from imexd.peers.own_pod import OwnPod

_LONGEST_PAUSE = 2
_ATTEMPTS_TO_LEAVE = 20
_JOINING = View(wait=Problem("joining", "adding this node's row to the driver's list"))
_ROW_WRONG = Problem("row-wrong", "this node's row was removed or changed, and is being put back")


class RowMembership:
    def __init__(
        self,
        api: Api,
        settings: Settings,
        pod: OwnPod,
        runtime: Runtime,
        candidate: Candidate,
        changed: Callable[[], None],
        earlier: Roster | None,
    ) -> None:
        """`earlier` is the last roster of an imexd on this node, in this pod or one before."""
        self._settings, self._runtime, self._candidate = settings, runtime, candidate
        domain = pod.enter(candidate.clique) if settings.may_patch_pod else settings.domain
        labels = {settings.domain_label: domain, CLIQUE_LABEL: candidate.clique}
        self._node, self._address, self._earlier = pod.node, settings.pod_ip, earlier
        self._addressing = IPS if settings.addressing == IPS else NAMES
        self._names = nodes_file.SlotNames(settings, domain, earlier)
        self._pods = PodSurvey(api, runtime, settings, pod, labels)
        self._queue = JoinQueue()
        self._tidy_at = self._reread_at = 0.0
        self._table: Table = (
            DomainTable(api, runtime, settings, changed)
            if settings.rows_in_domain
            else CliqueTable(api, runtime, pod, labels, changed)
        )
        self.mirrors = (self._table.mirror,)

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        resource, clique = self._table.resource(), self._candidate.clique
        if absence := self._table.absence(resource):
            return self._look_for_table(View(held, absence, (absence,) if held else ()))
        if not held and self._addressing == NAMES and self._candidate.names_work is False:
            return Step(View(wait=names_unsupported("NVIDIA's driver addresses nodes by names")))
        listed = self._table.rows_in(resource, clique)
        seen = rows.read(listed, clique, self._settings.slots, self._node, self._table.key)
        row_address = field(self._table.row_of(resource, self._node), "ipAddress", "")
        rival = seen.rival(held.me.slot, self._node) if held and held.addressing == NAMES else None

        settled = row_address == self._address and rival is None and (held or self._pods.has_listed)
        question = None if settled else (row_address, rival)
        survey = functools.partial(
            self._pods.read, question, whole_clique=not held or rival is not None
        )
        if not self._pods.is_answered(question):
            return Step(View(held) if held else _JOINING, survey)

        joining = not held and bool(clique)
        barred = self._pods.ending() or self._pods.overlap(row_address, joining=joining)
        if held:
            step = self._stay(resource, seen, held, running or held, barred, serving)
            if rival is not None:
                step = step._replace(view=step.view._replace(rival=self._pods.rival(rival, held)))
        else:
            step = Step(View(wait=barred)) if barred else self._join(resource, seen)
        if step.write or step.look_again_in is not None:
            return step
        contested = None if rival is None else held
        disputed = bool(contested or (barred and question))
        return self._pods.upkeep(step.view, question, contested, disputed=disputed)

    def pause_after_conflict(self, write_took: float) -> float:
        # All write to one object, so leave room for each of those who may still be trying.
        resource = self._table.resource()
        expected = max(self._settings.slots, field(resource, "spec.numNodes", 0))
        missing = max(expected - len(self._table.rows(resource)), 2)
        return self._runtime.random.uniform(0, min(_LONGEST_PAUSE, 2 * write_took * missing))

    def catch_up(self) -> None:
        self._table.mirror.refresh(self._table.name)

    def leave(self) -> None:
        for attempts_left in reversed(range(_ATTEMPTS_TO_LEAVE)):  # a whole rack leaves at once
            try:
                return self._table.remove(self._node, self._address)
            except ApiError as error:
                if error.status not in (404, 409) or not attempts_left:
                    raise
            self.catch_up()
        return None

    def _look_for_table(self, view: View) -> Step:
        """A proxy's 404 looks like a deletion, and no watch event would ever correct it."""
        if (rest := self._reread_at - self._runtime.now()) > 0:
            return Step(view, look_again_in=rest)

        def reread() -> None:
            self._reread_at = self._runtime.now() + ROUTINE
            self.catch_up()

        return Step(view, reread)

    def _join(self, resource: Json, seen: Rows) -> Step:
        fabric = bool(self._candidate.clique)
        # Nodes without a fabric need no slot, so any number of them fits.
        slots = self._settings.slots if fabric else len(self._table.rows(resource)) + 1
        earlier = self._earlier
        index = rows.choose_index(seen, self._node, slots, earlier.me.slot if earlier else None)
        if index is None:
            return Step(View(wait=rows.no_free_index(seen, slots)))
        lines = self._lines(resource, seen, None) if fabric else nodes_file.Lines(())
        status = "NotReady" if fabric else "Ready"
        if write := self._row_write(resource, index, status, lines.unrecorded, earlier):
            has_row = self._table.row_of(resource, self._node)
            if not has_row and (
                rest := self._queue.wait(self._pods.ahead, seen, self._runtime.now())
            ):
                return Step(_JOINING, look_again_in=rest)
            return Step(_JOINING, write)
        view = View(wait=lines.problem) if lines.problem else _JOINING
        if lines.nodes:
            view = View(self._roster(seen, index, lines.nodes, round(self._runtime.wall(), 3)))
        return Step(view, self._status_write(resource, status))

    def _stay(
        self,
        resource: Json,
        seen: Rows,
        held: Roster,
        running: Roster,
        barred: Problem | None,
        serving: bool | None,
    ) -> Step:
        index, lines = self._index(seen, held), self._lines(resource, seen, running)
        roster = self._roster(seen, index, lines.nodes, held.since)
        warnings = [barred, lines.problem, self._contest(seen, held), *seen.misfits]
        view = View(roster, warnings=tuple(filter(None, warnings)))
        row = self._table.row_of(resource, self._node)
        status = field(row, "status", "NotReady")
        if serving is not None:
            status = "Ready" if serving else "NotReady"
        is_ours = field(row, "ipAddress", "") == self._address
        if barred and not is_ours:
            dropped = Problem(
                "pod-dropped",
                f"peers no longer count this pod: {barred.cause}",
                barred.fix,
                blocks=True,
            )
            return Step(View(roster, barred, (dropped, *view.warnings[1:]), stale=True))
        if not barred and (
            write := self._row_write(resource, index, status, lines.unrecorded, held)
        ):
            intact = is_ours and self._node in seen.holders.get(index, ())
            return Step(view if intact else View(held, warnings=(_ROW_WRONG,)), write)
        if lines.overrules_rows and not barred and self._runtime.now() >= self._tidy_at:
            return Step(view, functools.partial(self._reorder, resource, lines.nodes))
        if held.addressing == NAMES and seen.holders.get(index, [""])[0] != self._node:
            status = "NotReady"  # peers take this slot to be another's
        return Step(view, self._status_write(resource, status))

    def _index(self, seen: Rows, held: Roster) -> int:
        """With addresses an index means nothing to IMEX, so the later of two rows gives way."""
        index = held.me.slot
        if held.addressing == NAMES or seen.holders.get(index, [self._node])[0] == self._node:
            return index
        free = rows.choose_index(seen, self._node, self._settings.slots, None)
        return index if free is None else free

    def _lines(self, resource: Json, seen: Rows, held: Roster | None) -> nodes_file.Lines:
        if self._addressing == IPS:
            return nodes_file.addresses(resource, seen, held, self._address, self._pods.digests)
        return self._names.lines(resource, held, self._pods.digests)

    def _roster(self, seen: Rows, index: int, nodes: tuple[str, ...], since: float) -> Roster:
        me = Member(index, self._node, self._address)
        peers = tuple(
            each
            for _, each in sorted(seen.members.items())
            # A dead node's row may linger with our address. IMEX would take that line for its own.
            if each.slot != index and each.node != me.node and each.address != me.address
            if self._addressing == NAMES or each.address in nodes
        )
        return Roster(self._candidate.clique, self._addressing, nodes, me, peers, since)

    def _contest(self, seen: Rows, held: Roster) -> Problem | None:
        if held.addressing != NAMES or (rival := seen.rival(held.me.slot, self._node)) is None:
            return None
        cause = f"IMEX runs in slot {held.me.slot}, and node {rival}'s row has that index too"
        return Problem("slot-contested", cause, "if it lasts, delete the pod that came later")

    def _row_write(
        self, resource: Json, index: int, status: str, form: str | None, known: Roster | None
    ) -> Callable[[], None] | None:
        """What puts our row right, if it is not. `known` is a roster whose order to restore."""
        table, row = self._table, self._table.row_of(resource, self._node)
        place = {"ipAddress": self._address, "cliqueID": self._candidate.clique, "index": index}
        form = form if self._runtime.now() >= self._tidy_at else None
        if place.items() <= row.items() and table.is_in_order(resource) and not form:
            return None
        nodes = known.nodes if known else ()
        followers = nodes[nodes.index(self._address) :] if self._address in nodes else ()
        ours = {table.key: self._node, **place, "status": status}
        wanted = rows.with_row(table.rows(resource), table.key, ours, followers)

        def write() -> None:
            table.write(resource, wanted, form)
            if form:  # a refused or stripped annotation must not become a stream of writes
                self._tidy_at = self._runtime.now() + ROUTINE

        return write

    def _reorder(self, resource: Json, addresses: tuple[str, ...]) -> None:
        """A node that joins takes the rows' order. NVIDIA's daemon does not restart for it."""
        wanted = rows.in_order(self._table.rows(resource), self._candidate.clique, addresses)
        self._table.write(resource, wanted, None)
        self._tidy_at = self._runtime.now() + ROUTINE

    def _status_write(self, resource: Json, status: str) -> Callable[[], None] | None:
        if field(self._table.row_of(resource, self._node), "status", "NotReady") == status:
            return None
        return functools.partial(self._table.set_status, self._node, self._address, status)
