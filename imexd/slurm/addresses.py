"""Turn Slurm's NodeAddr into the addresses that every node of a job comes to."""

import contextlib
import socket
from collections.abc import Mapping

from imexd.common.problem import ImexdError
from imexd.common.text import listed
from imexd.peers.model import clean_address, is_loopback
from imexd.status.waiting import resolve


def of_nodes(hosts: Mapping[str, str], own: str) -> dict[str, str]:
    """`hosts` has each node's NodeAddr. Addresses work with every version of IMEX."""
    found = resolve([host for host in hosts.values() if not clean_address(host)])
    addresses = {}
    for node, host in hosts.items():
        usable = [at for at in found.get(host, ()) if at and not is_loopback(at)]
        # Resolvers order their answers to suit the node that asks.
        lowest = min(usable, key=lambda at: (":" in at, at), default="")
        addresses[node] = clean_address(host) or lowest
    if own in addresses and not addresses[own]:
        # Debian's /etc/hosts has `127.0.1.1 HOSTNAME`. If peers know better, no link comes up.
        peers = list(filter(None, addresses.values()))
        addresses[own] = _source_towards(peers[0]) if peers else "127.0.0.1"
    if unknown := [f"{node} ({hosts[node]})" for node in hosts if not addresses[node]]:
        cause = f"no address that other nodes can reach is known for {listed(unknown)}"
        raise ImexdError("bad-nodes-file", cause, "set NodeAddr to an address in slurm.conf")
    return addresses


def require_local(address: str) -> None:
    try:
        with _socket_for(address) as link:
            link.bind((address, 0))
    except OSError:
        cause = f"Slurm's address for this node, {address}, is on none of its interfaces"
        raise ImexdError("bad-nodes-file", cause, "correct its NodeAddr in slurm.conf") from None


def _socket_for(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def _source_towards(peer: str) -> str:
    with contextlib.suppress(OSError), _socket_for(peer) as link:
        link.connect((peer, 9))  # sends nothing
        return str(link.getsockname()[0])
    return ""
