"""The faults that the dry-run plays. Each causes one, and waits for what the supervisors do."""

import signal

from imexd.common.records import field
from imexd.sim.node import SimulatedNode
from imexd.sim.rack import Rack

FABRIC_TRIES = 3  # the dry-run gives up on a pending or failed fabric after this many readings
_OTHER_RACK = "5a1e0000-2222-4222-8333-00000000c0de.32766"


def _code(node: SimulatedNode) -> str:
    return field(node.status, "reason.code", "")


def _has_lost_api(node: SimulatedNode) -> bool:
    return any(each["code"].startswith("api-") for each in node.status.get("warnings", []))


def _is_healthy(rack: Rack) -> bool:
    statuses = [node.status for node in rack.nodes]
    for node, status in zip(rack.nodes, statuses, strict=True):
        if not status or not node.ready or _has_lost_api(node):
            return False
        mates = [
            n
            for n, s in zip(rack.nodes, statuses, strict=True)
            if s.get("clique") == status["clique"]
        ]
        linked = {(peer["address"], peer["link"]) for peer in status["peers"]}
        wanted = {(mate.address, "connected") for mate in mates if mate is not node}
        if status["clique"] and linked != wanted:
            return False
    return True


def _await_health(rack: Rack) -> None:
    rack.until("every node is ready and linked", lambda: _is_healthy(rack))
    rack.note(
        "every node is ready" + ", and linked to its peers" * any(n.links for n in rack.nodes)
    )


def _form(rack: Rack, **variables: str) -> None:
    rack.start_all(**variables)
    _await_health(rack)


def plain(rack: Rack) -> None:
    def has_given_up(node: SimulatedNode) -> bool:
        tries = len(node.machine.journal("smi"))
        return tries >= FABRIC_TRIES and node.status.get("phase") == "waiting-for-fabric"

    def cannot_start(node: SimulatedNode) -> bool:
        ended = node.process and node.process.poll() is not None
        return bool(ended) or _code(node) in ("names-unsupported", "address-not-local")

    rack.start_all()
    rack.until(
        "every node is ready and linked",
        lambda: _is_healthy(rack) or all(has_given_up(n) or cannot_start(n) for n in rack.nodes),
    )
    if _is_healthy(rack):
        _await_health(rack)
    elif has_given_up(rack.nodes[0]):
        rack.note(f"giving up after {FABRIC_TRIES} readings; `imexd run` would keep trying")


def no_fabric(rack: Rack) -> None:
    for node in rack.nodes:
        node.machine.set(smi="no-fabric")
    _form(rack)


def slow_fabric(rack: Rack) -> None:
    *others, slow = rack.nodes
    slow.machine.set(smi="in-progress")
    rack.start_all()
    rack.until("the others are ready", lambda: all(node.ready for node in others))
    rack.until("the slow node says why it waits", lambda: _code(slow) == "fabric-pending")
    rack.note(f"{slow.name} finishes its fabric registration")
    slow.machine.set(smi="fabric")
    _await_health(rack)


def crash(rack: Rack) -> None:
    _form(rack)
    _signal_until_replaced(rack, signal.SIGKILL)


def hang(rack: Rack) -> None:
    rack.note("IMEXD_HANG_TIMEOUT is 8 s")
    _form(rack, IMEXD_HANG_TIMEOUT="8")
    _signal_until_replaced(rack, signal.SIGSTOP)


def _signal_until_replaced(rack: Rack, number: signal.Signals) -> None:
    victim = rack.nodes[-1]
    starts = victim.starts
    rack.note(f"{number.name} to the IMEX of {victim.name}")
    victim.signal_daemon(number)
    rack.until("it is started again", lambda: victim.starts > starts)
    _await_health(rack)


def replace_node(rack: Rack) -> None:
    _form(rack)
    victim = rack.nodes[-1]
    rack.note(f"the pod of {victim.name} is deleted")
    rack.delete_pod(victim)
    victim.address = rack.new_address()
    rack.note(f"{victim.name} gets a new pod, at {victim.address}")
    rack.start_pod(victim)
    _await_health(rack)


def partition(rack: Rack) -> None:
    _form(rack)
    one, other = rack.nodes[0], rack.nodes[-1]
    rack.note(f"the network between {one.name} and {other.name} is cut")
    one.machine.set(blocked=other.address)
    other.machine.set(blocked=one.address)

    def reports_of_the_cut() -> int:
        nodes = [node for clique in rack.survey()["cliques"] for node in clique["nodes"]]
        return sum("unreachable" in node["links"].values() for node in nodes)

    rack.until("both report it", lambda: reports_of_the_cut() == 2)
    for problem in rack.survey()["problems"]:
        rack.note(f"`imexd domain` says: {problem['cause']}")
    rack.note("the network is repaired")
    one.machine.set(blocked="")
    other.machine.set(blocked="")
    _await_health(rack)


def two_racks(rack: Rack) -> None:
    half = len(rack.nodes) // 2
    for tray, node in enumerate(rack.nodes[half:]):
        node.machine.set(clique=_OTHER_RACK, tray=tray)
    _form(rack)


def api_outage(rack: Rack) -> None:
    _form(rack)
    rack.note("the API server goes down")
    rack.api.set_down(True)
    rack.until("every node notices", lambda: all(_has_lost_api(node) for node in rack.nodes))
    victim = rack.nodes[-1]
    rack.note(f"the container of {victim.name} is killed and restarted")
    victim.stop(signal.SIGKILL)
    victim.start()
    rack.until("it starts from its saved map", lambda: victim.ready)
    rack.note("the API server is back")
    rack.api.set_down(False)
    _await_health(rack)


SCENARIOS = {
    "no-fabric": (no_fabric, "the GPUs have no multi-node NVLink, so nothing is started"),
    "slow-fabric": (slow_fabric, "one node's fabric stays In Progress for a while"),
    "crash": (crash, "one IMEX is killed"),
    "hang": (hang, "one IMEX freezes"),
    "replace-node": (replace_node, "one pod is replaced, and comes back with a new address"),
    "partition": (partition, "two nodes lose the network between them, and get it back"),
    "two-racks": (two_racks, "two cliques share one domain"),
    "api-outage": (api_outage, "the API server goes away, and a container restarts meanwhile"),
}
