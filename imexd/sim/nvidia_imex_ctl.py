"""A simulated nvidia-imex-ctl: `-q` and `-N -j`. It really asks the simulated daemons."""

import _socket
import time

from imexd.sim.knobs import Knobs, hang, is_address, read, read_config, read_hosts

_MATRIX_DEADLINE = 1


def _ask(address: str, port: int, timeout: float | None) -> _socket.socket | None:
    link = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    link.settimeout(timeout)
    return link if address and link.connect_ex((address, port)) == 0 else None


def _answer(link: _socket.socket | None, timeout: float | None) -> list[list[str]]:
    """The daemon's state and version, then one line for each of its links."""
    if not link:
        return []
    link.settimeout(timeout)
    data = b""
    try:
        while chunk := link.recv(65536):
            data += chunk
    except OSError:
        return []
    return [line.split() for line in data.decode().splitlines()]


def _matrix(knobs: Knobs, nodes: list[str], port: int) -> str:
    hosts, blocked = read_hosts(), f"{knobs['blocked']} {knobs['blocked-command']}".split()
    addresses = [node if is_address(node) else hosts.get(node, "") for node in nodes]
    asked = [None if at in blocked else _ask(at, port, _MATRIX_DEADLINE) for at in addresses]
    deadline, entries, words = time.monotonic() + _MATRIX_DEADLINE, [], set()
    for node_id, link in enumerate(asked):
        answer = _answer(link, max(0.01, deadline - time.monotonic()))
        (state, version), *row = answer or [["UNAVAILABLE", ""], *([at, "INVALID"] for at in nodes)]
        words |= {word for _, word in row}
        cells = ",".join(
            f'"{n}":{{"host":"{host}","status":"{word}","changed":true}}'
            for n, (host, word) in enumerate(row)
        )
        entries.append(
            f'"{node_id}":{{"status":"{state}","host":"{nodes[node_id]}","connections":{{{cells}}},'
            f'"changed":true,"version":"{version}","hostName":""}}'
        )
    domain = "UP" if words == {"CONNECTED"} else "DEGRADED" if "CONNECTED" in words else "DOWN"
    return f'{{"nodes":{{{",".join(reversed(entries))}}},"status":"{domain}"}}'


def main(knobs: Knobs, arguments: list[str]) -> int:
    if knobs["ctl"] == "hang" or (knobs["ctl"] == "hang-matrix" and "-N" in arguments):
        return hang()
    config = read_config(arguments)
    nodes = read(config.get("IMEX_NODE_CONFIG_FILE", "")).split()
    if not nodes:
        print("Failed to read node configuration file")
        return 255
    port = int(config.get("IMEX_CMD_PORT", "50005"))
    if "-N" in arguments:
        print(_matrix(knobs, nodes, port))
        return 0
    time.sleep(float(knobs["ctl-delay"]))
    if knobs["ctl"].startswith("error-"):
        print(f"Query Status returned error code: {knobs['ctl'].removeprefix('error-')}")
        return 1
    answer = _answer(
        _ask(config.get("IMEX_CMD_BIND_INTERFACE_IP") or "127.0.0.1", port, None), None
    )
    print(answer[0][0] if answer else "Query Status returned error code: 14, connection refused")
    return 0 if answer else 1
