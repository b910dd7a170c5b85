"""Check a stand-in's start against a real supervisor's, in the API server's audit log."""

import asyncio
import contextlib
import time
from collections import Counter
from urllib.parse import parse_qsl, urlsplit

from benchmarks.api_load.client import Client, Traffic
from benchmarks.api_load.patterns import Clique
from benchmarks.contenders import Image
from benchmarks.meters import wait
from tests.support.nodes import Fleet

_SETTLE = 15  # longer than a report may wait


def _shapes(rack):
    def shape(request):
        keys = sorted(dict(parse_qsl(urlsplit(request["requestURI"]).query)).keys() - {"timeout"})
        return f"{request['verb']} {request['objectRef']['resource']} {','.join(keys)}".strip()

    return Counter(map(shape, rack.requests()))


async def _start_one(pattern, rack):
    traffic = Traffic(rack.cluster)
    kubelet = Client(traffic, rack.cluster.admin_token)
    node = pattern(rack, traffic, Clique(0), 0, "127.9.0.1")
    await node.schedule(kubelet)
    await node.start(kubelet)
    node.client.close()
    kubelet.close()


def compare(pattern, contender, cluster, folder):
    folder.mkdir()
    with contextlib.closing(Fleet(folder)) as fleet:
        real, modelled = contender.rack(cluster, fleet), contender.rack(cluster, fleet)
        asyncio.run(_start_one(pattern, modelled))
        node = contender.add(real, Image(folder))
        node.start(contender.run)
        wait(lambda: node.machine.journal("ready"))
        ready = [{"type": "Ready", "status": "True"}]
        real.set_status(node.variables["POD_NAME"], conditions=ready)
        time.sleep(_SETTLE)
        theirs, ours = _shapes(real), _shapes(modelled)
        node.stop()
    if theirs == ours:
        return f"the stand-in starts with the same {ours.total()} requests as a real one"
    return f"the stand-in DIFFERS: it lacks {dict(theirs - ours)} and adds {dict(ours - theirs)}"
