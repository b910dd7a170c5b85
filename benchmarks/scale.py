"""One real node among stand-ins: does its cost follow the cluster, or only its clique?"""

import contextlib
import itertools
import json
import random
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from tabulate import tabulate

from benchmarks import meters
from benchmarks.meters import wait
from imexd.peers.model import CLIQUE_LABEL
from imexd.peers.pods import objects
from imexd.sim.node import IMEXD
from tests.support.cluster import Cluster
from tests.support.nodes import Fleet
from tests.support.proxy import FaultProxy
from tests.support.rack import CLIQUE, DOMAIN, DOMAIN_LABEL, PodRack

IDLE = 60


def report(slot, slots=18, **changes):
    status = {"v": 1, "at": int(time.time()), "phase": "ready", "ready": True, "slot": slot}
    status |= {"reason": {"code": "ready", "cause": "IMEX is READY", "fix": ""}, "warnings": []}
    status |= {"daemon": "READY", "version": "580.95.05", "links": {"connected": f"0-{slots - 1}"}}
    return {"imexd/status": json.dumps(status | changes)}


def join(rack, domain, slot, slots):
    """Make the writes that a real member makes."""
    labels, name = {DOMAIN_LABEL: domain, CLIQUE_LABEL: CLIQUE}, f"{domain}-{slot}"
    pod = rack.stand_in(name, slot, labels=labels, slots=slots)
    lease_name = objects.slot_name(objects.slot_name_prefix(domain, CLIQUE), slot)
    lease = objects.Lease(slot, name, pod["status"]["podIP"], pod["metadata"]["uid"])
    rack.call(
        "POST", "leases", body=objects.lease_body(lease, {"name": lease_name, "labels": labels})
    )
    rack.call(
        "PATCH", "pods", pod["metadata"]["name"], {"metadata": {"annotations": report(slot, slots)}}
    )


def node_cost(rack, domain, slots):
    """The node starts, its clique joins one by one, and all stay put for a minute."""
    with contextlib.closing(FaultProxy(rack.cluster)) as proxy:
        rack.url, seen = proxy.url, len(rack.requests())
        node = rack.add(tray=0)
        rack.call(
            "PATCH",
            "pods",
            node.variables["POD_NAME"],
            {"metadata": {"labels": {DOMAIN_LABEL: domain}}},
        )
        node.start(MAX_NODES_PER_IMEX_DOMAIN=str(slots))
        wait(lambda: node.ready)
        pid = meters.supervisor_pid(node)
        started = meters.cpu_seconds(pid)
        for slot in range(1, slots):
            join(rack, domain, slot, slots)
        wait(lambda: len(node.status["peers"]) == slots - 1)
        formed = meters.cpu_seconds(pid)
        time.sleep(IDLE)
        requests = rack.requests()[seen:]
        cost = {
            "CPU to start, ms": started * 1000,
            "CPU while the clique joins, ms": (formed - started) * 1000,
            f"CPU in the {IDLE} s after, ms": (meters.cpu_seconds(pid) - formed) * 1000,
            "memory, MiB": meters.rss_mib(pid),
            "requests other than watches": sum(each["verb"] != "watch" for each in requests),
            "kB received": proxy.bytes_to_clients / 1000,
        }
        node.stop()
    return cost


def crowd(rack, racks, domain_of):
    def create(place):
        number, slot = place
        labels = {DOMAIN_LABEL: domain_of(number), CLIQUE_LABEL: f"rack-{number}.1"}
        notes = report(slot, links={"unreachable": "0-17"}) if place == (77, 5) else report(slot)
        return rack.create_pod(f"rack{number}-tray{slot}", None, labels, notes)["metadata"]["name"]

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(create, itertools.product(racks, range(18))))


@contextlib.contextmanager
def churn(rack, names, per_second=20):
    done, chance = threading.Event(), random.Random(0)

    def keep_changing():
        while not done.wait(1 / per_second):
            touch(rack, chance.choice(names))

    (thread := threading.Thread(target=keep_changing)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def touch(rack, name):
    rack.call("PATCH", "pods", name, {"metadata": {"annotations": {"churn": str(time.time())}}})


def domain_seconds(rack):
    times = []
    for _ in range(3):
        command, began = [*IMEXD, "domain", "-n", rack.namespace], time.monotonic()
        environment = {"KUBECONFIG": str(rack.cluster.kubeconfig)}
        lines = subprocess.run(
            command, env=environment, capture_output=True, text=True
        ).stdout.splitlines()
        times.append(time.monotonic() - began)
        assert lines[0] == "2303 of 2304 nodes can run a job, 1 problem", lines[0]
        assert lines[1].startswith("* rack77-tray5 has no link"), lines[1]
    return median(times)


def measure(cluster, fleet):
    quiet = PodRack(cluster, fleet)
    columns = {
        "clique of 18": node_cost(quiet, "small", 18),
        "clique of 180": node_cost(quiet, "large", 180),
    }
    busy = PodRack(cluster, fleet)
    names = crowd(busy, range(128), lambda _: DOMAIN)
    singles = {"`imexd domain` on 2,304 nodes, s": domain_seconds(busy)}
    names += crowd(busy, range(128, 278), lambda number: f"domain-{number}")
    with churn(busy, names):
        columns[f"18, beside {len(names):,} pods"] = node_cost(busy, DOMAIN, 18)
    return columns, singles


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder)) as cluster,
        contextlib.closing(Fleet(Path(folder, "nodes"))) as fleet,
    ):
        columns, singles = measure(cluster, fleet)
    names = next(iter(columns.values()))
    rows = [[name, *(figures[name] for figures in columns.values())] for name in names]
    print(tabulate(rows, ["", *columns], "github", floatfmt=".1f"), end="\n\n")
    print(tabulate(singles.items(), ["", "measured"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
