"""Adds this node's row, puts it back if it is changed, and builds the roster from all rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.kube.api import ApiError
from imexd.kube.mirror import Mirror
from imexd.peers.driver import addresses, rows
from imexd.peers.driver.names import FORM_ANNOTATION, SlotNames
from imexd.peers.driver.peer_pods import PeerPods
from imexd.peers.driver.rows import Lines, Rows
from imexd.peers.driver.tables import CliqueTable, DomainTable
from imexd.peers.membership import Context, Membership, Step
from imexd.peers.model import IPS, NAMES, Candidate, Member, Roster, View, names_unsupported
from imexd.peers.pods.objects import annotation

# Seconds between lists of the clique's pods, while a node needs them.
LIST_EVERY, _LIST_IN_DISPUTE = 60, 5
_OPTIONAL_WRITE_EVERY = 60  # so that one that is refused or undone does not become a stream
_WAIT_FOR_TURN = 0.75  # in a queue that has stalled; a little more for each node ahead
_ATTEMPTS_TO_LEAVE = 20  # a whole rack leaves at once
_JOINING = View(wait=Problem("joining", "adding this node's row to the driver's list"))
_ROW_WRONG = Problem("row-wrong", "this node's row was removed or changed, and is being put back")


def join(context: Context, candidate: Candidate, earlier: Roster | None) -> Membership:
    """`earlier` is the last roster of an imexd on this node, in this pod or one before."""
    pods = PeerPods(context, candidate.clique)
    if not candidate.clique and context.settings.may_patch_pod:
        return _WithoutFabric(pods)
    return RowMembership(context, candidate, pods, earlier)


class _WithoutFabric:
    """From v25.12, the controller keeps the row of a pod whose clique label is empty."""

    def __init__(self, pods: PeerPods) -> None:
        self._pods = pods
        self.mirrors: Sequence[Mirror[Any]] = (pods.mirror,)

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        return Step(View(), self._pods.repair(None))

    def leave(self) -> None:
        """The row goes with the pod."""


class RowMembership:
    def __init__(
        self, context: Context, candidate: Candidate, pods: PeerPods, earlier: Roster | None
    ) -> None:
        self._settings = settings = context.settings
        self._runtime, self._candidate, self._pods = context.runtime, candidate, pods
        self._node, self._address, self._earlier = context.pod.node, settings.pod_ip, earlier
        self._addressing = IPS if settings.addressing == IPS else NAMES
        self._names = SlotNames(settings, pods.labels[settings.domain_label], earlier)
        self._table = (
            DomainTable(context) if settings.rows_in_domain else CliqueTable(context, pods.labels)
        )
        self.mirrors: Sequence[Mirror[Any]] = self._table.mirror, pods.mirror
        self._optional_write_at = self._last_new_row_at = 0.0
        self._rows_seen = -1

    def step(self, held: Roster | None, running: Roster | None, *, serving: bool | None) -> Step:
        table, resource, clique = self._table, self._table.resource(), self._candidate.clique
        if absence := table.absence(resource):
            return Step(View(held, absence, (absence,) if held else ()))
        if not held and self._addressing == NAMES and self._candidate.names_work is False:
            return Step(View(wait=names_unsupported("NVIDIA's driver addresses nodes by names")))
        listed = table.rows_in(resource, clique)
        seen = rows.read(listed, clique, self._settings.slots, self._node, table.key)
        row_address = field(table.row_of(resource, self._node), "ipAddress", "")
        barred = self._pods.why_row_is_not_ours(row_address, joining=not held and bool(clique))
        if held:
            step = self._stay(resource, seen, held, running or held, barred, serving)
        elif barred:
            return Step(View(wait=barred), self._pods.repair(None))
        elif self._runtime.now() >= self._pods.listed_at + LIST_EVERY:
            return Step(_JOINING, self._pods.list_clique)
        else:
            step = self._join(resource, seen)
        return step if step.request or step.look_again_in else self._attend_to_pods(step.view)

    def leave(self) -> None:
        for attempts_left in reversed(range(_ATTEMPTS_TO_LEAVE)):
            try:
                return self._table.remove(self._node, self._address)
            except ApiError as error:
                if not error.is_conflict or not attempts_left:
                    raise
        return None

    def _attend_to_pods(self, view: View) -> Step:
        """The row needs nothing, so repair our own pod, or list the others if they matter."""
        repair = self._pods.repair(view.roster if view.rival else None)
        if repair or (view.roster and self._addressing == NAMES and not view.rival):
            return Step(view, repair)
        due_at = self._pods.listed_at + (_LIST_IN_DISPUTE if view.rival else LIST_EVERY)
        rest = due_at - self._runtime.now()
        return Step(view, look_again_in=rest) if rest > 0 else Step(view, self._pods.list_clique)

    def _join(self, resource: Json, seen: Rows) -> Step:
        fabric, earlier = bool(self._candidate.clique), self._earlier
        # Nodes without a fabric need no slot, so any number of them fits.
        slots = self._settings.slots if fabric else len(self._table.rows(resource)) + 1
        index = rows.choose_index(seen, self._node, slots, earlier.me.slot if earlier else None)
        if index is None:
            return Step(View(wait=rows.no_free_index(seen, slots)))
        lines = self._lines(resource, seen, None) if fabric else Lines(())
        status = "NotReady" if fabric else "Ready"
        if write := self._row_write(resource, index, status, lines.form_to_record, earlier):
            rest = 0 if self._table.row_of(resource, self._node) else self._wait_for_turn(seen)
            return Step(_JOINING, look_again_in=rest) if rest > 0 else Step(_JOINING, write)
        view = View(wait=lines.problem) if lines.problem else _JOINING
        if lines.nodes:
            view = View(self._roster(seen, index, lines.nodes, round(self._runtime.wall(), 3)))
        return Step(view, self._status_write(resource, status))

    def _wait_for_turn(self, seen: Rows) -> float:
        """All rows are in one object, so nodes that start together queue up, to save retries."""
        now, ahead = self._runtime.now(), self._pods.ahead
        if len(seen.addresses) != self._rows_seen:
            self._rows_seen, self._last_new_row_at = len(seen.addresses), now
        with_row = {node for nodes in seen.nodes_at.values() for node in nodes}
        if not ahead or ahead[-1] in with_row:
            return 0
        return self._last_new_row_at + _WAIT_FOR_TURN + len(set(ahead) - with_row) / 4 - now

    def _stay(
        self,
        resource: Json,
        seen: Rows,
        held: Roster,
        current: Roster,
        barred: Problem | None,
        serving: bool | None,
    ) -> Step:
        """`current` has the nodes file to keep if possible."""
        index, lines = self._index(seen, held), self._lines(resource, seen, current)
        rival = contest = None
        if held.addressing == NAMES and (node := seen.rival(index, self._node)) is not None:
            rival = self._pods.rival(node, held)
            cause = f"IMEX runs in slot {index}, and node {node}'s row has that index too"
            contest = Problem(
                "slot-contested", cause, "if it lasts, delete the pod that came later"
            )
        warnings = tuple(filter(None, [barred, lines.problem, contest, *seen.misfits]))
        roster = self._roster(seen, index, lines.nodes, held.since)
        view, row = (
            View(roster, warnings=warnings, rival=rival),
            self._table.row_of(resource, self._node),
        )
        status = field(row, "status", "NotReady")
        if serving is not None:
            status = "Ready" if serving else "NotReady"
        row_is_ours = field(row, "ipAddress", "") == self._address
        if barred and not row_is_ours:
            cause = f"peers no longer count this pod: {barred.cause}"
            dropped = Problem("pod-dropped", cause, barred.fix, blocks=True)
            return Step(view._replace(wait=barred, warnings=(dropped, *warnings[1:]), stale=True))
        if not barred:
            if write := self._row_write(resource, index, status, lines.form_to_record, current):
                is_intact = row_is_ours and self._node in seen.nodes_at.get(index, ())
                return Step(view if is_intact else View(held, warnings=(_ROW_WRONG,)), write)
            if lines.reorder_rows and self._runtime.now() >= self._optional_write_at:
                # A node that joins takes the rows' order. NVIDIA's daemon does not restart for it.
                ordered = rows.in_order(self._table.rows(resource), held.clique, lines.nodes)
                return Step(view, functools.partial(self._write_optional, resource, ordered, None))
        if held.addressing == NAMES and seen.nodes_at.get(index, [""])[0] != self._node:
            status = "NotReady"  # peers take this slot to be the other node's
        return Step(view, self._status_write(resource, status))

    def _index(self, seen: Rows, held: Roster) -> int:
        """With addresses an index means nothing to IMEX, so the later of two rows gives way."""
        index = held.me.slot
        if held.addressing == NAMES or seen.nodes_at.get(index, [self._node])[0] == self._node:
            return index
        free = rows.choose_index(seen, self._node, self._settings.slots, None)
        return index if free is None else free

    def _lines(self, resource: Json, seen: Rows, current: Roster | None) -> Lines:
        if self._addressing == IPS:
            return addresses.lines(resource, seen, current, self._address, self._pods.digests)
        return self._names.lines(annotation(resource, FORM_ANNOTATION), current, self._pods.digests)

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

    def _row_write(
        self, resource: Json, index: int, status: str, form: str | None, known: Roster | None
    ) -> Callable[[], None] | None:
        """The write that our row needs, if any. `known` is a roster whose order to restore."""
        table, row = self._table, self._table.row_of(resource, self._node)
        place = {"ipAddress": self._address, "cliqueID": self._candidate.clique, "index": index}
        form = form if self._runtime.now() >= self._optional_write_at else None
        if place.items() <= row.items() and table.has_our_metadata(resource) and not form:
            return None
        nodes = known.nodes if known else ()
        followers = nodes[nodes.index(self._address) :] if self._address in nodes else ()
        ours = {table.key: self._node, **place, "status": status}
        wanted = rows.with_row(table.rows(resource), table.key, ours, followers)
        return functools.partial(
            self._write_optional if form else table.write, resource, wanted, form
        )

    def _write_optional(self, resource: Json, wanted: list[Json], form: str | None) -> None:
        self._table.write(resource, wanted, form)
        self._optional_write_at = self._runtime.now() + _OPTIONAL_WRITE_EVERY

    def _status_write(self, resource: Json, status: str) -> Callable[[], None] | None:
        if field(self._table.row_of(resource, self._node), "status", "NotReady") == status:
            return None
        return functools.partial(self._table.set_status, self._node, self._address, status)
