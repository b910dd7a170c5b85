"""The nodes file with addresses. As for NVIDIA's daemon, it has them in the order of the rows."""

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.peers.driver.rows import Lines, Rows
from imexd.peers.model import Roster, digest_of

_MOST_TO_REORDER = 72  # the search grows with the cube


def lines(
    resource: Json, rows: Rows, current: Roster | None, own: str, digests: list[str]
) -> Lines:
    """Nothing starts or changes unless the rows of all cliques number exactly `numNodes`.

    `digests` are of the files that the other members run.
    """
    found = rows.addresses
    there, wanted = len(field(resource, "status.nodes", [])), field(resource, "spec.numNodes", 0)
    if there != wanted or own not in found or not all(found) or len(set(found)) < len(found):
        return Lines(current.nodes if current else (), _incomplete(there, wanted))
    if not current or set(found) != set(current.nodes):
        return Lines(_majority_order(found, digests))
    digests = [*digests, current.digest]
    # On a tie the rows decide, or neither side would move.
    nodes = max(
        found, _majority_order(current.nodes, digests), key=lambda o: digests.count(digest_of(o))
    )
    if nodes == found:
        return Lines(nodes)
    cause = "the rows are no longer in the order of this node's nodes file"
    fix = "a node that joins now may be refused; when no job runs, delete the clique's pods"
    most = digests.count(digest_of(nodes)) > len(nodes) / 2
    return Lines(nodes, Problem("rows-reordered", cause, fix), reorder_rows=most)


def _majority_order(nodes: tuple[str, ...], digests: list[str]) -> tuple[str, ...]:
    """The order that most members run, with one address moved: a pruned row comes back last."""
    if set(digests) <= {digest_of(nodes)} or len(nodes) > _MOST_TO_REORDER:
        return nodes
    orders = [nodes]
    for moved in nodes:
        others = tuple(address for address in nodes if address != moved)
        orders += [(*others[:n], moved, *others[n:]) for n in range(len(nodes))]
    return max(orders, key=lambda order: digests.count(digest_of(order)))


def _incomplete(there: int, wanted: int) -> Problem:
    cause = f"the ComputeDomain has {there} rows, and with addresses IMEX needs exactly {wanted}"
    fix = "make spec.numNodes the number of nodes that the workload runs on"
    if there == wanted:
        cause = "the rows do not give each node of the clique a usable address of its own"
        fix = "look at the ComputeDomain's status.nodes, and delete the daemon pod of the odd one"
    return Problem("too-few-nodes", cause, fix)
