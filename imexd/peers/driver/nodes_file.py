"""The lines of the nodes file, which must be those of NVIDIA's daemon on the other nodes."""

import contextlib
from typing import NamedTuple

from imexd.common import files
from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json, field
from imexd.common.settings import Settings
from imexd.common.text import decode
from imexd.peers.driver import names
from imexd.peers.driver.rows import Rows
from imexd.peers.driver.tables import FORM_ANNOTATION
from imexd.peers.model import Roster, digest_of
from imexd.peers.pods.objects import annotation

_MOST_TO_REORDER = 72  # the search grows with the cube


class Lines(NamedTuple):
    nodes: tuple[str, ...]  # empty if IMEX must wait
    problem: Problem | None = None  # why it must, or how what runs differs from the record
    unrecorded: str | None = None  # the form of the names, if it should be recorded
    overrules_rows: bool = False  # most members run these addresses, and in another order


class SlotNames:
    """A running IMEX keeps its names whatever is written. One that joins adapts."""

    def __init__(self, settings: Settings, domain: str, earlier: Roster | None) -> None:
        self._settings, self._domain = settings, domain
        first_lines = [_left_behind(settings), earlier.nodes[0] if earlier else ""]
        self._hints = [names.form_of(line, domain) for line in first_lines]

    def lines(self, resource: Json, held: Roster | None, running: list[str]) -> Lines:
        """`running` has the digests of the other members' files."""
        domain, slots = self._domain, self._settings.slots
        recorded = annotation(resource, FORM_ANNOTATION)
        if held:
            form = names.form_of(held.nodes[0], domain)
        elif (form := self._settings.slot_names) == "auto":
            form = names.choose([recorded, *self._hints], running, domain, slots)
        nodes = held.nodes if held else names.slot_names(form or names.PLAIN, domain, slots)
        if not recorded:
            # A released imexd restarts to follow the record, so it must not contradict one.
            agreed = form and set(running) <= {names.digest(form, domain, slots)}
            return Lines(nodes, unrecorded=form if agreed else None)
        if names.is_form(recorded) and names.slot_names(recorded, domain, 1) == nodes[:1]:
            return Lines(nodes)
        cause = f"IMEX runs with {form} slot names, but {FORM_ANNOTATION} says {recorded!r}"
        fix = "correct the annotation; or, when no job runs, delete together the pods that say this"
        return Lines(nodes, Problem("slot-names-differ", cause, fix))


def addresses(
    resource: Json, rows: Rows, held: Roster | None, own: str, running: list[str]
) -> Lines:
    """Nothing starts or changes unless the rows of all cliques number exactly `numNodes`."""
    found = rows.addresses
    there, wanted = len(field(resource, "status.nodes", [])), field(resource, "spec.numNodes", 0)
    if there != wanted or own not in found or not all(found) or len(set(found)) < len(found):
        return Lines(held.nodes if held else (), _incomplete(there, wanted))
    if not held or set(found) != set(held.nodes):
        return Lines(_as_most_run(found, running))
    running = [*running, held.digest]
    # On a tie the rows decide, or neither side would move.
    nodes = max(found, _as_most_run(held.nodes, running), key=lambda o: running.count(digest_of(o)))
    if nodes == found:
        return Lines(nodes)
    cause = "the rows are no longer in the order of this node's nodes file"
    fix = "a node that joins now may be refused; when no job runs, delete the clique's pods"
    most = running.count(digest_of(nodes)) > len(nodes) / 2
    return Lines(nodes, Problem("rows-reordered", cause, fix), overrules_rows=most)


def _as_most_run(nodes: tuple[str, ...], running: list[str]) -> tuple[str, ...]:
    """A row that was pruned comes back last, and the others still have it in its old place."""
    if set(running) <= {digest_of(nodes)} or len(nodes) > _MOST_TO_REORDER:
        return nodes
    orders = [nodes]
    for moved in nodes:
        others = tuple(address for address in nodes if address != moved)
        orders += [(*others[:n], moved, *others[n:]) for n in range(len(nodes))]
    return max(orders, key=lambda order: running.count(digest_of(order)))


def _incomplete(there: int, wanted: int) -> Problem:
    cause = f"the ComputeDomain has {there} rows, and with addresses IMEX needs exactly {wanted}"
    fix = "make spec.numNodes the number of nodes that the workload runs on"
    if there == wanted:
        cause = "the rows do not give each node of the clique a usable address of its own"
        fix = "look at the ComputeDomain's status.nodes, and delete the daemon pod of the odd one"
    return Problem("too-few-nodes", cause, fix)


def _left_behind(settings: Settings) -> str:
    """The driver's folder for this domain outlives its pods, with their last nodes file."""
    with contextlib.suppress(ImexdError):
        if path := settings.nodes_file:
            text = decode(files.read_limited(path, files.MIB, "nodes file", ""))
            return text.strip().partition("\n")[0].strip()
    return ""
