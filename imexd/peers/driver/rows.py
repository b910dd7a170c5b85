"""The rows that NVIDIA's daemons keep, one a node: who is in them, and which index is free."""

from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.records import Json, field
from imexd.common.text import listed, one_line
from imexd.peers.model import Member, clean_address, misfit


class Rows(NamedTuple):
    members: dict[int, Member]
    nodes_at: dict[int, list[str]]  # index -> the nodes whose rows have it, in list order
    addresses: tuple[str, ...]  # in list order; "" for one that is unusable
    misfits: tuple[Problem, ...]

    def rival(self, index: int, own_node: str) -> str | None:
        """Another node whose row has this index."""
        return next((node for node in self.nodes_at.get(index, ()) if node != own_node), None)


class Lines(NamedTuple):
    """The nodes file that follows from the rows."""

    nodes: tuple[str, ...]  # empty if IMEX must wait
    problem: Problem | None = None  # why it must, or how what runs differs from the rows
    form_to_record: str | None = None  # of the slot names
    reorder_rows: bool = False  # most members run these addresses, and in another order


def read(rows: list[Json], clique: str, slots: int, own_node: str, key: str = "nodeName") -> Rows:
    """`key` is the field that names a row's node."""
    members: dict[int, Member] = {}
    nodes_at: dict[int, list[str]] = {}
    addresses, misfits = [], []
    for row in rows:
        node, index = one_line(field(row, key, "")), field(row, "index", 0)
        addresses.append(address := clean_address(field(row, "ipAddress", "")))
        nodes_at.setdefault(index, []).append(node)
        if not 0 <= index < slots:
            why = f"its index {index} is outside the {slots} slots"
        elif len(nodes_at[index]) > 1:
            why = f"it has index {index}, which {nodes_at[index][0]} holds"
        elif field(row, "cliqueID", "") != clique:
            why = f"its row is for clique {field(row, 'cliqueID', '')!r}"
        elif not address:
            why = f"its address {field(row, 'ipAddress', '')!r} is unusable"
        else:
            members[index] = Member(index, node, address, field(row, "status", "") == "Ready")
            continue
        if node != own_node:
            fix = "delete its daemon pod, so that it writes its row again"
            misfits.append(misfit(node, why, fix))
    return Rows(members, nodes_at, tuple(addresses), tuple(misfits))


def choose_index(rows: Rows, own_node: str, slots: int, earlier: int | None) -> int | None:
    """For a node with no IMEX yet: its row's index, else its last pod's, else the lowest free."""
    in_row = [index for index, nodes in rows.nodes_at.items() if own_node in nodes]
    for index in (*in_row, earlier, *range(slots)):
        if index is not None and 0 <= index < slots and rows.rival(index, own_node) is None:
            return index
    return None


def with_row(rows: list[Json], key: str, ours: Json, followers: tuple[str, ...]) -> list[Json]:
    """The list with our row in it, and every field that imexd does not know as it was.

    Order has two meanings. Of two rows with one index, the first counts. With addresses, it is
    the order of the nodes file, in which `followers` come after ours.
    """
    others = [row for row in rows if field(row, key, "") != ours[key]]
    old = next((n for n, row in enumerate(rows) if field(row, key, "") == ours[key]), None)
    before = [
        position
        for position, row in enumerate(others)
        if field(row, "cliqueID", "") == ours["cliqueID"]
        and (field(row, "index", 0) == ours["index"] or field(row, "ipAddress", "") in followers)
    ]
    position = min([len(others) if old is None else old, *before])
    return [*others[:position], ({} if old is None else rows[old]) | ours, *others[position:]]


def in_order(rows: list[Json], clique: str, addresses: tuple[str, ...]) -> list[Json]:
    """The list with a clique's rows in the order of its addresses. Other rows stay put."""
    by_address = {
        clean_address(field(row, "ipAddress", "")): row
        for row in rows
        if field(row, "cliqueID", "") == clique
    }
    ordered = (by_address[address] for address in addresses)
    return [next(ordered) if field(row, "cliqueID", "") == clique else row for row in rows]


def no_free_index(rows: Rows, slots: int) -> Problem:
    idle = [each for each in rows.members.values() if not each.serving] or rows.members.values()
    named = listed([f"{each.node} holds slot {each.slot}" for each in idle])
    return Problem(
        "no-free-slot",
        f"all {slots} slots are taken: {named}",
        "if that node is gone, delete its daemon pod, and NVIDIA's controller prunes its row",
    )
