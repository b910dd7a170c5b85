"""What every peer source gives the supervisor, and takes from it."""

import functools
import ipaddress
import zlib
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from imexd.common.problem import Problem

CLIQUE_LABEL = "resource.nvidia.com/computeDomain.cliqueID"
# Where unused slots point. IMEX would keep asking cluster DNS for a name with no address,
# and 127.0.0.1 is an interface address, so IMEX would take that line for its own.
NOWHERE = "127.0.0.2"
NAMES, IPS, GIVEN = "names", "ips", "given"  # addressing; GIVEN is somebody else's nodes file


class Member(NamedTuple):
    slot: int
    node: str
    address: str
    # What the member says of itself, where the source can tell.
    serving: bool | None = None  # its daemon answers READY
    version: str = ""
    nodes_digest: str = ""


@dataclass(frozen=True)
class Roster:
    """This node's place in a clique: all that IMEX needs to start."""

    clique: str
    addressing: str
    nodes: tuple[str, ...]  # the lines of the nodes file
    me: Member
    peers: tuple[Member, ...]
    since: float = 0  # when the slot was claimed

    @property
    def members(self) -> list[Member]:
        return sorted([self.me, *self.peers])

    @functools.cached_property
    def hosts(self) -> dict[str, str]:
        if self.addressing != NAMES:
            return {}
        addresses = {member.slot: member.address for member in self.members}
        return {name: addresses.get(slot, NOWHERE) for slot, name in enumerate(self.nodes)}

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.nodes)

    def node_id(self, member: Member) -> int | None:
        """The member's line in the nodes file, which is how IMEX refers to it."""
        if self.addressing != IPS:
            return member.slot if member.slot < len(self.nodes) else None
        return self.nodes.index(member.address) if member.address in self.nodes else None


def digest_of(nodes: tuple[str, ...]) -> str:
    return f"{zlib.crc32(' '.join(nodes).encode()):08x}"


class Rival(NamedTuple):
    """Another node that claims this node's slot.

    A backup can bring back a dead node's claim, so it counts only once that node has answered
    ours: by taking the Lease back, or, under NVIDIA's driver, by quoting our claim in its own.
    """

    node: str
    since: float  # from when it says that it has had the slot, on the wall clock
    answered: bool

    def outranks(self, own: Roster) -> bool:
        """Of two live claims to one slot the older wins. The names break a tie."""
        return self.answered and (self.since, self.node) < (own.since, own.me.node)


class View(NamedTuple):
    """What a source has seen. Without a roster no IMEX can start, and `wait` says why."""

    roster: Roster | None = None
    wait: Problem = Problem("joining", "looking for this node's peers")
    warnings: tuple[Problem, ...] = ()
    given_signature: str = ""  # of the given nodes file, as last read
    stale: bool = False  # IMEX may run on, but must not start with this roster; `wait` says why
    absent: tuple[Member, ...] = ()  # nodes that a slot is kept for, and that have no pod here
    rival: Rival | None = None
    outvoted: Problem | None = None  # most members have another layout; our IMEX has never served
    listed_at: float | None = None  # when the members were last listed anew, on Runtime.now()


class Candidate(NamedTuple):
    """This node, as nvidia-smi and nvidia-imex describe it."""

    clique: str
    tray: int | None  # its place in the rack, and the slot that it tries first
    names_work: bool | None  # whether this IMEX takes host names; None if its version is unknown


class PeerSource(Protocol):
    """No method but `close` blocks. A source hands each new view to its `changed` callback.

    If IMEX already runs, the source is made with that roster, as if it had been told to `keep` it.
    """

    def prepare(self, *, has_fabric: bool) -> None:
        """Whether nvidia-smi has found a fabric. Without one, no `join` follows."""

    def join(self, candidate: Candidate) -> None:
        """Enter a clique, and leave any other."""

    def keep(self, running: Roster | None) -> None:
        """What IMEX runs with, or None. The source gives up that slot only once told None."""

    def set_serving(self, serving: bool) -> None:
        """Whether peers may count on this node's IMEX. Until told, a source changes nothing."""

    def close(self, within: float) -> None:
        """Leave for good. A supervisor that is only replaced does not call this."""


@functools.lru_cache(maxsize=4096)
def clean_address(text: str) -> str:
    """The one spelling of an address that a peer can have, or "" if it is none."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return ""
    unusable = address.is_unspecified or address.is_multicast or "%" in text
    return "" if unusable or str(address) == NOWHERE else str(address)


def is_loopback(address: str) -> bool:
    return address.startswith(("127.", "::ffff:127.", "::ffff:7f")) or address == "::1"


def misfit(node: str, why: str, fix: str) -> Problem:
    return Problem("misfit", f"node {node} is left out: {why}", fix, (node,))


def names_unsupported(why: str) -> Problem:
    return Problem(
        "names-unsupported",
        f"{why}, but this node's IMEX is older than 570.158.01 and takes only addresses",
        "upgrade the driver and IMEX, or set IMEXD_ADDRESSING=ips on the whole clique",
    )
