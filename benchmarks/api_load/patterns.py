"""The requests of one imexd and of one Go daemon, in a start without conflicts."""

import asyncio
import json
import time

from benchmarks.api_load.client import Client
from benchmarks.scale import report
from imexd.kube.api import path_of
from imexd.kube.mirror import WATCH_SECONDS, from_cache, named, with_labels
from imexd.peers.model import CLIQUE_LABEL
from imexd.peers.pods import objects
from tests.support.rack import DOMAIN, DOMAIN_LABEL


class Clique:
    """What a real node would learn from its watches, which the stand-ins do not read."""

    def __init__(self, number):
        self.name, self.stored, self.turn = f"5a1e0000-{number:04d}.32766", None, asyncio.Lock()
        self.labels = {DOMAIN_LABEL: DOMAIN, CLIQUE_LABEL: self.name}


class StandIn:
    def __init__(self, rack, traffic, clique, slot, address):
        self.rack, self.traffic, self.clique = rack, traffic, clique
        self.slot, self.address, self.node = slot, address, f"node-{address.replace('.', '-')}"
        self.client = Client(traffic, rack.token)
        self.pods = path_of("pods", rack.namespace)

    async def schedule(self, kubelet):
        metadata = {"generateName": "imexd-", "labels": {DOMAIN_LABEL: DOMAIN}}
        spec = {"nodeName": self.node, "serviceAccountName": self.rack.account}
        spec["containers"] = [{"name": "imexd", "image": "imexd"}]
        created = await kubelet.call("POST", self.pods, {"metadata": metadata, "spec": spec})
        self.pod = json.loads(created)["metadata"]
        self.path = f"{self.pods}/{self.pod['name']}"

    async def patch(self, **metadata):
        return await self.client.call("PATCH", self.path, {"metadata": metadata})

    async def start(self, kubelet):
        await self.patch(labels={CLIQUE_LABEL: self.clique.name})
        await self.follow()
        await self.join()
        ready = {"podIP": self.address, "conditions": [{"type": "Ready", "status": "True"}]}
        await kubelet.call("PATCH", f"{self.path}/status", {"status": ready})
        await self.say_ready()

    async def replace(self, kubelet):
        await self.leave()
        self.client.close()
        await kubelet.call("DELETE", self.path, {"gracePeriodSeconds": 0})
        await self.schedule(kubelet)
        await self.start(kubelet)


class Imexd(StandIn):
    lease_version = ""

    async def follow(self, share=1):
        selector = with_labels(self.clique.labels)
        for path in (self.pods, path_of("leases", self.rack.namespace)):
            version = await self.client.list(path, **selector, **from_cache(0))
            await self.client.watch(path, WATCH_SECONDS, share, **selector, resourceVersion=version)

    async def join(self):
        name = objects.slot_name(objects.slot_name_prefix(DOMAIN, self.clique.name), self.slot)
        held = self.node, self.address, self.pod["uid"], time.time(), self.lease_version
        metadata = {"name": name, "labels": self.clique.labels}
        body = objects.lease_body(objects.Lease(self.slot, *held), metadata)
        method, target = ("PUT", name) if self.lease_version else ("POST", "")
        stored = await self.client.call(
            method, path_of("leases", self.rack.namespace, target), body
        )
        self.lease_version = json.loads(stored)["metadata"]["resourceVersion"]
        claim = objects.Claim(self.slot, 18, "names", time.time()).annotation(self.clique.name)
        await self.patch(annotations={objects.SLOT_ANNOTATION: claim})

    async def say_ready(self):
        await self.patch(annotations=report(self.slot))

    async def leave(self):
        await self.patch(annotations=report(self.slot, ready=False))


class GoDaemon(StandIn):
    """Its nodes take turns, where real ones conflict and retry. So this is its least cost."""

    WATCH_SECONDS = 300, 600

    async def follow(self, share=1):
        for path, name in ((self.cliques, self.clique_name), (self.pods, self.pod["name"])):
            # It first asks for a streamed list, which the server refuses with this etcd.
            streamed = {"sendInitialEvents": "true", "resourceVersionMatch": "NotOlderThan"}
            streamed |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": 1}
            await self.client.call("GET", path, **named(name), **streamed)
            version = await self.client.list(path, **named(name), limit=500, resourceVersion=0)
            query = {**named(name), "resourceVersion": version}
            await self.client.watch(path, self.WATCH_SECONDS, share, **query)

    @property
    def cliques(self):
        return path_of("computedomaincliques", self.rack.namespace)

    @property
    def clique_name(self):
        return f"{DOMAIN}.{self.clique.name}"

    async def join(self):
        await self._write_row("NotReady")

    async def say_ready(self):
        await self._write_row("Ready")

    async def leave(self):
        await self._write_row(None)

    async def _write_row(self, status):
        clique = self.clique
        async with clique.turn:
            if not clique.stored:
                body = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomainClique"}
                body["metadata"] = {"name": self.clique_name, "labels": clique.labels}
                clique.stored = await self.client.call("POST", self.cliques, body)
            body = json.loads(clique.stored)
            rows = [row for row in body.get("daemons", []) if row["nodeName"] != self.node]
            owners = body["metadata"].get("ownerReferences", [])
            owners = [owner for owner in owners if owner["uid"] != self.pod["uid"]]
            if status:
                row = {"nodeName": self.node, "ipAddress": self.address, "cliqueID": clique.name}
                rows.append(row | {"index": self.slot, "status": status})
                identity = {key: self.pod[key] for key in ("name", "uid")}
                owners.append({"apiVersion": "v1", "kind": "Pod", **identity})
            body["daemons"], body["metadata"]["ownerReferences"] = rows, owners
            clique.stored = await self.client.call(
                "PUT", f"{self.cliques}/{self.clique_name}", body
            )
