"""A simulated nvidia-imex-ctl: `-q`, `-N` and `-N -j`. It really asks the simulated daemons.

Only the start of its line for an unreachable daemon is published. Its other errors are guesses.
"""

import _socket
import time

from imexd.sim.knobs import Knobs, hang, is_address, read, read_config, read_hosts

_MATRIX_DEADLINE = 1
_MARKS = {"VERSION_MISMATCH": "!V!", "MAP_MISMATCH": "!M!", "AUTHENTICATION_ERROR": "!A!"}
# A daemon's state and version, then the host and the state of each of its links.
Answer = list[list[str]]


def _ask(address: str, port: int, timeout: float | None) -> _socket.socket | None:
    link = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
    link.settimeout(timeout)
    return link if address and link.connect_ex((address, port)) == 0 else None


def _ask_socket(path: str) -> _socket.socket | None:
    link = _socket.socket(_socket.AF_UNIX)
    try:
        link.connect(path)
    except OSError:
        return None
    return link


def _answer(link: _socket.socket | None, timeout: float | None) -> Answer:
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


def _ask_all(knobs: Knobs, nodes: list[str], port: int) -> list[Answer]:
    hosts, blocked = read_hosts(), f"{knobs['blocked']} {knobs['blocked-command']}".split()
    addresses = [node if is_address(node) else hosts.get(node, "") for node in nodes]
    asked = [None if at in blocked else _ask(at, port, _MATRIX_DEADLINE) for at in addresses]
    deadline = time.monotonic() + _MATRIX_DEADLINE
    silence = [["UNAVAILABLE", ""], *([at, "INVALID"] for at in nodes)]
    return [_answer(link, max(0.01, deadline - time.monotonic())) or silence for link in asked]


def _domain(answers: list[Answer]) -> str:
    words = {word for answer in answers for _, word in answer[1:]}
    return "UP" if words == {"CONNECTED"} else "DEGRADED" if "CONNECTED" in words else "DOWN"


def _json(nodes: list[str], answers: list[Answer]) -> str:
    entries = []
    for node_id, ((state, version), *row) in enumerate(answers):
        cells = ",".join(
            f'"{n}":{{"host":"{host}","status":"{word}","changed":true}}'
            for n, (host, word) in enumerate(row)
        )
        entries.append(
            f'"{node_id}":{{"status":"{state}","host":"{nodes[node_id]}","connections":{{{cells}}},'
            f'"changed":true,"version":"{version}","hostName":""}}'
        )
    return f'{{"nodes":{{{",".join(reversed(entries))}}},"status":"{_domain(answers)}"}}'


def _table(nodes: list[str], answers: list[Answer]) -> str:
    lines = [time.strftime("%-m/%-d/%Y %T.000"), "Nodes:"]
    for n, ((state, version), *_) in enumerate(answers):
        lines.append(f"Node #{n:<3} - {nodes[n]:15} - {state:20} - Version: {version}")
    lines += ["", " Nodes From\\To " + " ".join(f"{n:^3}" for n in range(len(nodes)))]
    for n, (_, *row) in enumerate(answers):
        lines.append(f"{n:8}       " + " ".join(f"{_MARKS.get(w, w[0]):^3}" for _, w in row))
    return "\n".join([*lines, f"Domain State: {_domain(answers)}"])


def _query(knobs: Knobs, host: str, port: int, path: str) -> int:
    time.sleep(float(knobs["ctl-delay"]))
    if knobs["ctl"].startswith("error-"):
        print(f"Query Status returned error code: {knobs['ctl'].removeprefix('error-')}")
        return 1
    answer = _answer(_ask_socket(path) if path else _ask(host, port, None), None)
    print(answer[0][0] if answer else "Query Status returned error code: 14, connection refused")
    return 0 if answer else 1


def main(knobs: Knobs, arguments: list[str]) -> int:
    if knobs["ctl"] == "hang" or (knobs["ctl"] == "hang-matrix" and "-N" in arguments):
        return hang()
    if paths := [word.removeprefix("--u=") for word in arguments if word.startswith("--u=")]:
        return _query(knobs, "", 0, paths[-1])
    if "-i" in arguments:
        if int(knobs["version"].partition(".")[0]) >= 580:
            print("Unknown option: -i")
            return 255
        return _query(knobs, arguments[-2], int(arguments[-1]), "")
    config = read_config(knobs, arguments)
    nodes = read(config.get("IMEX_NODE_CONFIG_FILE", "")).split()
    if not nodes:
        print("Failed to read node configuration file")
        return 255
    port = int(config.get("IMEX_CMD_PORT", "50005"))
    if "-N" in arguments:
        print((_json if "-j" in arguments else _table)(nodes, _ask_all(knobs, nodes, port)))
        return 0
    # A guess: where a config has both, the socket is taken.
    host = config.get("IMEX_CMD_BIND_INTERFACE_IP") or "127.0.0.1"
    return _query(knobs, host, port, config.get("IMEX_CMD_UNIX_DOMAIN_PATH", ""))
