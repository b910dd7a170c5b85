"""Turn Slurm's NodeAddr into IP addresses, such that all nodes of a job pick the same."""

import contextlib
import socket
import time
from collections.abc import Mapping

from imexd.common.problem import ImexdError
from imexd.common.text import listed
from imexd.peers.file.nodes_file import can_bind
from imexd.peers.model import clean_address, is_loopback
from imexd.status.waiting import resolve

_RETRY = 0.25


def of_nodes(hosts: Mapping[str, str], own: str, deadline: float) -> dict[str, str]:
    """`hosts` has each node's NodeAddr. Unlike names, addresses work with every version of IMEX."""
    found = _look_up([host for host in hosts.values() if not clean_address(host)], deadline)
    addresses = {}
    for node, host in hosts.items():
        usable = [at for at in found.get(host, ()) if at and not is_loopback(at)]
        # Resolvers order their answers to suit the node that asks.
        lowest = min(usable, key=lambda at: (":" in at, at), default="")
        addresses[node] = clean_address(host) or lowest
    if own in addresses and not addresses[own]:
        # Debian's /etc/hosts has `127.0.1.1 HOSTNAME`. Guess what the peers have for us.
        peers = list(filter(None, addresses.values()))
        addresses[own] = _source_towards(peers[0]) if peers else "127.0.0.1"
    if unknown := [f"{node} ({hosts[node]})" for node in hosts if not addresses[node]]:
        cause = f"no address that other nodes can reach is known for {listed(unknown)}"
        raise ImexdError("bad-nodes-file", cause, "set NodeAddr to an address in slurm.conf")
    return addresses


def _look_up(names: list[str], deadline: float) -> dict[str, list[str]]:
    found = resolve(names, deadline)
    while silent := [name for name in names if name not in found]:
        if time.monotonic() >= deadline:
            cause = f"no name server answered in time for {listed(silent)}"
            fix = "check the name servers, or set NodeAddr to an address in slurm.conf"
            raise ImexdError("bad-nodes-file", cause, fix)
        time.sleep(_RETRY)
        found |= resolve(silent, deadline)
    return found


def require_local(address: str) -> None:
    if not can_bind(address):
        cause = f"Slurm's address for this node, {address}, is on none of its interfaces"
        raise ImexdError("bad-nodes-file", cause, "correct its NodeAddr in slurm.conf")


def _source_towards(peer: str) -> str:
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as link:
        link.connect((peer, 9))  # sends nothing: it only picks a source address
        return str(link.getsockname()[0])
    return ""
