"""The dry-run's rack: simulated nodes around an embedded API server. It acts as their kubelet."""

import random
import shutil
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from imexd.common.problem import ImexdError
from imexd.common.records import Json, field
from imexd.common.settings import Settings
from imexd.report import domain
from imexd.sim.apiserver import EmbeddedApi
from imexd.sim.node import SimulatedNode, wait_for

_NAMESPACE = _DOMAIN = "dry-run"
_FIRST_HOST = 11
MOST_NODES = 72


class Moment(NamedTuple):
    at: float
    node: str
    what: str


class Rack:
    def __init__(self, folder: Path, size: int, variables: Mapping[str, str]) -> None:
        self.api = EmbeddedApi()
        self.api.write_kubeconfig(folder / "kubeconfig")
        self.timeline: list[Moment] = []
        self.on_tick: Callable[[], None] = lambda: None
        # Addresses and ports of its own keep it clear of another dry-run, and of a real IMEX.
        self._subnet = f"127.{random.randint(1, 254)}.{random.randint(1, 254)}"
        port = random.randrange(20000, 30000, 2)
        self._variables = {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "POD_NAMESPACE": _NAMESPACE,
            "MAX_NODES_PER_IMEX_DOMAIN": str(size),
            "IMEXD_PEERS": "pods",
            "IMEXD_SET_SERVER_PORT": str(port),
            "IMEXD_SET_IMEX_CMD_PORT": str(port + 1),
            **variables,
        }
        self._addresses = self._pods = 0
        self._began = time.monotonic()
        self._seen: dict[str, set[str]] = {}
        names = [f"node-{number:02d}" for number in range(1, size + 1)]
        self.nodes = [
            SimulatedNode(folder / name, name, self.new_address(), tray=tray)
            for tray, name in enumerate(names)
        ]

    def new_address(self) -> str:
        self._addresses += 1
        return f"{self._subnet}.{_FIRST_HOST + self._addresses - 1}"

    def start_pod(self, node: SimulatedNode, **variables: str) -> None:
        self._pods += 1
        name = f"imexd-{self._pods:03d}"
        metadata = {
            "name": name,
            "namespace": _NAMESPACE,
            "labels": {Settings.domain_label: _DOMAIN},
        }
        spec = {"spec": {"nodeName": node.name}, "status": {"podIP": node.address}}
        pod = self.api.store.put("pods", {"metadata": metadata, **spec})
        identity = {"POD_NAME": name, "POD_UID": pod["metadata"]["uid"]}
        node.start(**self._variables | identity | variables)

    def start_all(self, **variables: str) -> None:
        for node in self.nodes:
            self.start_pod(node, **variables)

    def delete_pod(self, node: SimulatedNode) -> None:
        node.stop()
        self.api.store.delete("pods", node.variables["POD_NAME"])
        shutil.rmtree(node.state_dir)

    def note(self, what: str, node: str = "") -> None:
        self.timeline.append(Moment(time.monotonic() - self._began, node, what))

    def until(self, what: str, condition: Callable[[], object]) -> None:
        def tick() -> object:
            self._observe()
            self.on_tick()
            return condition()

        within = 60 + 2 * len(self.nodes)
        if not wait_for(tick, within, poll=0.1):
            raise ImexdError(
                "dry-run-stuck",
                f"the dry-run waited {within} s in vain until {what}",
                "see each node's reason above; on a busy machine, try fewer --nodes",
            )
        self._observe()

    def survey(self) -> Json:
        pods = self.api.store.select("pods")
        return domain.survey([domain.read_pod(pod, Settings.domain_label) for pod in pods])

    def close(self) -> None:
        for node in self.nodes:
            node.send(signal.SIGTERM)
        for node in self.nodes:
            node.stop()
        self.api.shutdown()
        self.api.server_close()

    def _observe(self) -> None:
        for node in self.nodes:
            if not (status := node.status):
                continue
            facts = []
            if pid := field(status, "daemon.pid", 0):
                facts.append(f"nvidia-imex runs as pid {pid}")
            if status["reason"]["code"] not in ("fabric-unread", "joining", "imex-starting"):
                facts.append(f"{status['phase']}: {status['reason']['cause']}")
            facts += [f"warning: {warning['cause']}" for warning in status["warnings"]]
            for fact in facts:
                if fact not in self._seen.get(node.name, ()):
                    self.note(fact, node.name)
            self._seen[node.name] = set(facts)
