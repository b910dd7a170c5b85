"""What can go wrong. Each fault takes a rack and a node; one that lasts returns its undoing."""

import json
import signal

from tests.simulation.clock import release
from tests.simulation.node import (
    CLIQUE,
    HISTORY,
    HOSTS,
    OTHER_CLIQUE,
    STATE,
    STATUS,
    WRONG_CLIQUE,
)
from tests.simulation.product import SOURCES
from tests.simulation.truth import SPARE_LINE

FAULTS = {}  # by name
CLUSTERS = tuple(source for source in SOURCES if source != "file")
PODS, DRIVER = CLUSTERS[:2], CLUSTERS[2:]
BRIEF, LONG, VERY_LONG = (0.1, 8), (1, 70), (70, 200)
# These last until the other faults have ended. With the second kind, the rack must even heal.
TO_THE_END, BEARABLE = "to the end", "bearable"


def fault(lasts=BRIEF, sources=tuple(SOURCES)):
    def register(function):
        function.lasts, function.sources = lasts, sources
        FAULTS[function.__name__] = function
        return function

    return register


def setting(name, attribute, values, usual, lasts=LONG, sources=tuple(SOURCES)):
    def change(rack, node):
        setattr(node, attribute, value := rack.chance.choice(values))
        rack.note(f"  {attribute} = {value!r}")
        return lambda: setattr(node, attribute, usual)

    change.__name__ = name
    fault(lasts, sources)(change)


setting("slow_imex", "imex_delay", (3.5, 12, 25), 0)
setting("ctl_hangs", "ctl_hangs_on", ("-c",), "")
setting("matrix_hangs", "ctl_hangs_on", ("-N",), "", VERY_LONG)
setting("sick_gpu", "gpu_fault", ("lost", "unhealthy"), "", VERY_LONG)
setting("config_names_a_copy", "nodes_file_name", ("copy",), "given", BEARABLE, ("file",))
setting("broken_ctl", "ctl_says", (b"Query Status returned error code: 12", b"Segfault"), b"")
setting("command_port_blocked", "ctl_says", (b"Query Status returned error code: 14",), b"")
setting("slow_smi", "smi_delay", (5, 24, 59), 0.1)
setting("broken_smi", "smi_shows", ("error", "none"), "")
setting("crash_loop", "crashes", (True,), False)
setting("lost_importers", "lost_importers", (True,), False)
setting("bad_disk", "disk_fault", ("full", "read-only"), "")
setting("spoilt_config", "log_level", ("spoilt",), "4", BRIEF)
setting("changed_config", "log_level", ("2", "3"), "4", TO_THE_END)
setting("clock_step", "skew", (-3600, -45, -2, 2, 45, 3600), 0)
setting("late_events", "watch_lag", (0.5, 5, 20), 0.001, LONG, CLUSTERS)
setting("repeated_events", "repeats_events", (True,), False, LONG, CLUSTERS)
setting("api_refuses", "api_fault", (403, 404, 429, 500, "unanswered"), None, BRIEF, CLUSTERS)


def some_pod(rack, node):
    return rack.chance.choice(node.pods) if node.pods else None


@fault()
def imex_crashes(rack, node):
    if node.imex:
        node.imex.end(-signal.SIGKILL)


@fault(LONG)
def imex_hangs(rack, node):
    if imex := node.imex:
        imex.hang(rack.chance.choice(("stuck", "stuck", "stopped")))
        return imex.unhang
    return None


@fault(LONG)
def imex_gets_no_cpu(rack, node):
    if imex := node.imex:
        imex.starve()
        return imex.feed
    return None


@fault(LONG)
def partition(rack, node):
    def set_to(cut_off):
        node.cut_off = cut_off
        rack.links_changed()

    set_to(True)
    return lambda: set_to(False)


@fault(VERY_LONG)
def link_cut(rack, node):
    pair = {node, other := rack.chance.choice([each for each in rack.nodes if each is not node])}
    rack.note(f"  to {other}")
    rack.cut_links.append(pair)
    rack.links_changed()
    return lambda: (rack.cut_links.remove(pair), rack.links_changed())


@fault(VERY_LONG, PODS + DRIVER[:2])
def clique_moves(rack, node):
    def move_to(clique):
        if node.clique != clique:
            node.clique = clique
            rack.oracle.moved(node)

    move_to(OTHER_CLIQUE)
    return lambda: move_to(CLIQUE)


@fault((2.5, 30))
def clique_blip(rack, node):
    """nvidia-smi says something else between two blips. Nobody could tell a longer from a move."""
    if node.smi_shows == WRONG_CLIQUE or node.smi_last_lied:
        return None
    node.smi_shows = WRONG_CLIQUE
    return lambda: node.smi_shows == WRONG_CLIQUE and setattr(node, "smi_shows", "")


@fault(LONG, ("file",))
def config_names_another_file(rack, node):
    def undo():
        node.nodes_file_name = "given"
        # An edit of the config takes effect at IMEX's next start, so the operator makes one.
        rack.clock.after(
            5, lambda: node.imex and SPARE_LINE in node.imex.nodes and node.imex.end(1)
        )

    node.nodes_file_name = "longer"
    return undo


def stall(node, path):
    node.stalled.setdefault(path, [])
    return lambda: release(node.stalled.pop(path, ()))


@fault(BEARABLE)
def history_stalls(rack, node):
    return stall(node, HISTORY)


@fault(BEARABLE)
def status_file_stalls(rack, node):
    return stall(node, STATUS)


@fault()
def supervisor_killed(rack, node):
    if (pod := some_pod(rack, node)) and pod.supervisor:
        pod.supervisor.end(-signal.SIGKILL)


@fault()
def supervisor_killed_mid_restart(rack, node):
    imex_crashes(rack, node)
    rack.clock.after(rack.chance.uniform(0, 0.012), lambda: supervisor_killed(rack, node))


@fault()
def supervisor_reloaded(rack, node):
    if pod := some_pod(rack, node):
        pod.reload()


@fault((1, 40))
def supervisor_frozen(rack, node):
    if (pod := some_pod(rack, node)) and (supervisor := pod.supervisor):
        supervisor.frozen = True
        return supervisor.thaw
    return None


@fault((1, 12))
def holder_paused(rack, node):
    if (pod := some_pod(rack, node)) and not (holder := pod.holder).frozen:
        holder.frozen = True
        return holder.thaw
    return None


@fault()
def holder_killed(rack, node):
    if pod := some_pod(rack, node):
        pod.holder_ended(back_in=rack.chance.choice((2, 10, 40)))  # the kubelet backs off


@fault((1, 50))
def pod_frozen(rack, node):
    if not (pod := some_pod(rack, node)) or pod.holder.frozen:
        return None
    processes = list(filter(None, (pod.holder, pod.supervisor, pod.imex)))
    for process in processes:
        process.frozen = True
    return lambda: [process.thaw() for process in processes]


@fault((36, 50))
def pod_frozen_in_a_late_query(rack, node):
    """IMEX is healthy again long before the pod thaws."""
    if not (imex := node.imex) or imex.hung:
        return None
    imex.hang()
    thaws = []
    rack.clock.after(8, lambda: (thaws.append(pod_frozen(rack, node)), imex.unhang()))
    return lambda: rack.clock.after(9, lambda: thaws[0] and thaws[0]())


@fault()
def pod_killed(rack, node):
    if pod := some_pod(rack, node):
        pod.kill()


@fault()
def files_wiped(rack, node):
    if pod := some_pod(rack, node):
        doomed = rack.chance.choice((HOSTS, STATE))
        pod.disk.files = {k: v for k, v in pod.disk.files.items() if not k.startswith(doomed)}


@fault()
def pod_replaced(rack, node):
    if pod := some_pod(rack, node):
        rack.delete_pod(pod)


@fault(LONG, CLUSTERS)
def node_away(rack, node):
    node.absent = True
    pod_replaced(rack, node)
    return lambda: setattr(node, "absent", False)


@fault(TO_THE_END, CLUSTERS)
def pod_stuck_in_terminating(rack, node):
    if (pod := some_pod(rack, node)) and not pod.ending:
        rack.delete_pod(pod, stuck=True)
        return lambda: rack.delete_pod(pod)
    return None


@fault(LONG, CLUSTERS)
def pods_overlap(rack, node):
    if len(node.pods) != 1:
        return None
    rack.add_pod(node, rack.new_address())
    doomed = rack.chance.choice(node.pods)
    return lambda: rack.delete_pod(doomed)


@fault(LONG, CLUSTERS)
def api_outage(rack, _):
    for node in rack.nodes:
        node.api_fault = 503
    for watch in rack.server.watches:
        watch.break_off()
    return lambda: [setattr(node, "api_fault", None) for node in rack.nodes]


@fault(sources=CLUSTERS)
def watches_go_silent(rack, node):
    for watch in rack.server.watches:
        watch.silent |= watch.node is node


@fault((5, 60), CLUSTERS)
def etcd_restored(rack, _):
    backup = rack.server.backup()
    return lambda: (rack.oracle.tampered(), rack.server.restore(backup))


def garbage(rack, text):
    future = text.replace('"v":1', '"v":2')
    return rack.chance.choice((None, "{", "\x1b[2J", future))


@fault(sources=CLUSTERS)
def pod_edited(rack, node):
    if not (pod := some_pod(rack, node)) or not (resource := rack.server.get("pods", pod.name)):
        return
    part, key = rack.chance.choice(
        [
            ("labels", "resource.nvidia.com/computeDomain.cliqueID"),
            ("annotations", "imexd/status"),
            ("annotations", "imexd/slot"),
        ]
    )
    value = (
        garbage(rack, resource["metadata"].get(part, {}).get(key, "")) if part != "labels" else None
    )
    rack.oracle.tampered()
    rack.note(f"  {pod} {key} = {value!r}")
    rack.server.patch("pods", pod.name, {"metadata": {part: {key: value}}})


@fault(sources=PODS)
def label_edited(rack, node):
    if rack.setup.label_node:
        rack.oracle.tampered()
        labels = {"imexd/ready": rack.chance.choice(("true", None))}
        rack.server.patch("nodes", node.name, {"metadata": {"labels": labels}})


@fault(sources=PODS)
def claim_forged(rack, node):
    if pod := some_pod(rack, node):
        rack.oracle.tampered()
        slots = len(rack.nodes) + rack.setup.spare_slots
        terms = {"slots": slots, "addressing": "ips" if rack.by_address else "names"}
        claim = {"v": 1, "clique": CLIQUE, "slot": rack.chance.randrange(3), **terms, "since_ms": 1}
        rack.note(f"  {pod} {claim}")
        rack.server.patch(
            "pods", pod.name, {"metadata": {"annotations": {"imexd/slot": json.dumps(claim)}}}
        )


@fault(sources=PODS)
def lease_edited(rack, _):
    rack.oracle.tampered()
    if leases := rack.server.all("leases"):
        metadata = rack.chance.choice(leases)["metadata"]
        if rack.chance.random() < 0.3:
            rack.note(f"  {metadata['name']} deleted")
            rack.server.delete("leases", metadata["name"])
        else:
            notes = {
                "imexd/lease": garbage(rack, metadata.get("annotations", {}).get("imexd/lease", ""))
            }
            rack.note(f"  {metadata['name']} {notes}")
            rack.server.patch("leases", metadata["name"], {"metadata": {"annotations": notes}})


@fault(sources=DRIVER)
def row_edited(rack, _):
    rack.oracle.tampered()
    for kind, resource, rows, setting_rows in list(rack.rows())[:1]:
        changes = rack.chance.choice(
            (None, {"index": rack.chance.randrange(3)}, {"status": "NotReady"})
        )
        at = rack.chance.randrange(len(rows) or 1)
        rack.note(f"  row {at} of {len(rows)}: {changes}")
        edited = [
            *rows[:at],
            *[row | changes for row in rows[at : at + 1] if changes],
            *rows[at + 1 :],
        ]
        rack.server.patch(kind, resource["metadata"]["name"], setting_rows(edited))


@fault(sources=DRIVER[:2])
def joiner_has_other_names(rack, node):
    rack.leave_behind(node, "compute-domain-daemon-7555db58d7-0000\n")
    pod_replaced(rack, node)
    return lambda: rack.leave_behind(node, "")


@fault(LONG, ("file",))
def job_changes(rack, _):
    rack.give_files(rack.chance.sample(rack.nodes, rack.chance.randint(1, len(rack.nodes))))
    return lambda: rack.give_files(rack.nodes)


@fault(LONG, ("file",))
def nodes_file_spoilt(rack, node):
    rack.give_files([node], "?\n")
    return lambda: rack.give_files(rack.nodes)


@fault(LONG, ("file",))
def epilog_empties_and_kills(rack, node):
    rack.give_files([node], "")
    imex_crashes(rack, node)
    return lambda: rack.give_files(rack.nodes)
