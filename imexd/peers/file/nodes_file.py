"""Read a nodes file that somebody else wrote, and find this node in it."""

import contextlib
import re
import socket
from pathlib import Path

from imexd.common import files
from imexd.common.problem import ImexdError
from imexd.common.settings import MAX_SLOTS
from imexd.common.text import content_lines, decode, listed, one_line
from imexd.peers.model import clean_address, is_loopback

LIMIT = files.MIB
WITHDRAWN = "no-nodes-file"  # emptied or deleted, which is how a scheduler ends a job
_HOST_NAME = re.compile(r"(?=.{1,253}$)(\w[\w-]{0,62}\.)*(?!\d+\.?$)\w[\w-]{0,62}\.?", re.ASCII)


def _bad(path: Path, cause: str, fix: str) -> ImexdError:
    return ImexdError("bad-nodes-file", f"nodes file {path}: {cause}", fix)


def _withdrawn(path: Path, cause: str) -> ImexdError:
    fix = (
        "nothing, if a scheduler writes it for each job and this node is idle; "
        "otherwise list the clique's nodes there, one address a line, or set IMEXD_NODES_FILE"
    )
    return ImexdError(WITHDRAWN, f"nodes file {path}: {cause}", fix)


def read(path: Path) -> bytes:
    fix = "make it a readable file with one address a line, or set IMEXD_NODES_FILE"
    try:
        return files.read_limited(path, LIMIT, "nodes file", fix)
    except ImexdError as error:
        if isinstance(error.__context__, FileNotFoundError):
            raise _withdrawn(path, "there is no such file") from None
        raise ImexdError("bad-nodes-file", error.problem.cause, fix) from None


def parse(data: bytes, path: Path) -> dict[str, int]:
    """Each node, in order and in its clean spelling, with its line number."""
    nodes: dict[str, int] = {}
    for number, line in content_lines(decode(data)):
        node = clean_address(line) or (line.lower() if _HOST_NAME.fullmatch(line) else "")
        if not node:
            cause = f"line {number}, {one_line(line, 80)!r}, is not a usable address or host name"
            raise _bad(path, cause, "write one IP address or host name a line")
        if node in nodes:
            raise _bad(path, f"line {number} repeats {node} of line {nodes[node]}", "remove one")
        if len(nodes) == MAX_SLOTS:
            cause = f"line {number} is past the limit of {MAX_SLOTS} nodes"
            raise _bad(path, cause, "list only the nodes of this NVLink clique")
        nodes[node] = number
    if not nodes:
        raise _withdrawn(path, "it lists no node")
    return nodes


def find_self(nodes: dict[str, int], path: Path, pod_ip: str, hosts_file: Path) -> tuple[str, str]:
    """This node's entry and its address."""
    hosts = _read_hosts(hosts_file)
    addresses = {node: hosts.get(node) or _resolve(node) for node in nodes}
    local = [(node, at) for node in nodes for at in addresses[node] if can_bind(at)]
    # All of 127.0.0.0/8 can be bound, and so can any address under ip_nonlocal_bind.
    found = dict(
        [entry for entry in local if entry[1] == pod_ip]
        or [entry for entry in local if _is_interface_address(entry[1])]
        or ([] if pod_ip else local)
    )
    if len(found) > 1:
        lines = listed([str(nodes[node]) for node in found])
        raise _bad(path, f"lines {lines} are all this node", "keep one, or set POD_IP")
    if not found:
        numbers = list(nodes.values())
        cause = f"this node ({pod_ip or socket.gethostname()}) is on none of its lines, "
        cause += f"{numbers[0]} to {numbers[-1]}"
        if unknown := [f"{node} (line {nodes[node]})" for node in nodes if not addresses[node]]:
            cause += f"; no address is known for {listed(unknown)}"
        raise _bad(path, cause, "add a line with this node's address")
    _refuse_loopback(nodes, addresses, path)
    return found.popitem()


def _refuse_loopback(nodes: dict[str, int], addresses: dict[str, list[str]], path: Path) -> None:
    """A file that is all loopback describes one machine, as in the dry-run, and is let through."""
    first = {node: found[0] for node, found in addresses.items() if found}
    looped = [node for node, address in first.items() if is_loopback(address)]
    for node in looped:
        # A name that does not resolve counts as remote, unless this line is a literal address.
        if len(looped) < len(first if node == first[node] else nodes):
            cause = f"line {nodes[node]}, {node}, stands for the loopback address {first[node]}"
            fix = "list an address that they can reach, or correct that name in /etc/hosts"
            raise _bad(path, f"{cause}, which other nodes cannot reach", fix)


def _read_hosts(path: Path) -> dict[str, list[str]]:
    hosts: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for _, line in content_lines(decode(path.read_bytes())):
            address, *names = line.lower().split()
            for name in names if clean_address(address) else []:
                hosts.setdefault(name, []).append(clean_address(address))
    return hosts


def _resolve(node: str) -> list[str]:
    if clean_address(node):
        return [node]
    try:
        return [
            str(found[4][0]) for found in socket.getaddrinfo(node, None, type=socket.SOCK_DGRAM)
        ]
    except (OSError, UnicodeError):
        return []


def _datagram_socket(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def can_bind(address: str) -> bool:
    with contextlib.suppress(OSError), _datagram_socket(address) as probe:
        probe.bind((address, 0))
        return True
    return False


def _is_interface_address(address: str) -> bool:
    with contextlib.suppress(OSError), _datagram_socket(address) as probe:
        probe.connect((address, 9))  # sends nothing: it only picks a source address
        return bool(probe.getsockname()[0] == address)
    return False
