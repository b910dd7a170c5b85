"""What is so in the models, whatever imexd believes. Nothing here asks imexd."""

import itertools

from tests.simulation.clock import STEP

SPARE_LINE = "127.9.250.1"  # a node that never comes


def share_nvlink(nodes):
    return len({node.clique for node in nodes}) == 1 and not any(n.gpu_fault for n in nodes)


def can_run(nodes):
    daemons = [node.imex for node in nodes]
    return (
        share_nvlink(nodes)
        and all(imex and imex.serves for imex in daemons)
        and all(one.is_linked_to(other) for one, other in itertools.permutations(daemons, 2))
    )


def troubles(pod):
    """Why a job on this pod's node would fail, or lose its IMEX."""
    node, imex = pod.node, pod.imex
    if node.gpu_fault:
        yield "sick GPU"
    if not imex or imex.state != "READY" or imex.told_to_stop:
        yield "no IMEX"
        return
    if not imex.answers:
        yield "silent IMEX"
    if has_other_file(imex):
        yield "other nodes file"
        if not pod.rack.scheduler.jobs_on(node):
            yield "idle with an old file"
    peers = [each for each in pod.rack.daemons() if each is not imex and each.serves]
    if node.given is not None:
        # Only ctl can tell such a node of its peers. behaviour.md states that limit.
        peers = [each for each in peers if each.address in imex.nodes and imex.can_reach(each)]
    mates = [each for each in peers if each.node.clique == node.clique]
    for each in peers:
        if each not in mates and imex.is_linked_to(each):
            yield f"linked across cliques: {each.node.name}"  # each such link has its own age
    if 2 * sum(map(imex.is_linked_to, mates)) < len(mates):
        yield "too few links"
    if pod.rack.by_address and any(each.address not in imex.nodes for each in mates):
        yield "new peer address"


def pair_trouble(one, other):
    """Why a job on these two would fail, for a reason that is not in the first's own troubles."""
    if not other.imex or (one.imex and not one.imex.is_linked_to(other.imex)):
        return "no link"
    if not other.imex.answers:  # its connections stay open, and nobody can learn its state
        return "silent peer" if one.given is None else ""  # behaviour.md: it passes as unchecked
    return "" if other.imex.state == "READY" else "no link"


def has_other_file(imex):
    given = imex.node.given
    return bool(given) and given != tuple(line for line in imex.nodes if line != SPARE_LINE)


def blind_spots(pod):
    """What keeps even a faultless imexd from knowing, or from telling."""
    node, rack = pod.node, pod.rack
    if not (pod.supervisor and pod.supervisor.runs) or pod.holder.frozen:
        yield "asleep"
    if node.smi_shows or node.smi_delay > 1 or rack.clock.now < node.smi_slow_until:
        yield "nvidia-smi"
    if node.given == ():
        yield "nodes file"
    if node.api_fault or node.watch_lag > STEP or rack.server.has_silent_watch(node):
        yield "API"
    if (
        not pod.holder.alive
        or pod.ending
        or pod.stuck
        or node.ctl_says
        or node.ctl_hangs_on == "-c"
    ):
        yield "unwell"
    if node.imex_delay or node.disk_fault or len(node.pods) > 1:
        yield "unwell"
