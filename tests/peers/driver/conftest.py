"""Memberships stepped by hand against a real API server: no thread, no process and no waiting."""

import itertools
from unittest import mock

import pytest

from imexd.cli import driver
from imexd.common.runtime import Runtime
from imexd.kube.api import Api
from imexd.peers.driver.membership import join
from imexd.peers.membership import Context
from imexd.peers.model import Candidate, View
from imexd.peers.own_pod import OwnPod
from tests.support.driver import DriverRack, OldRack


class ManualRuntime(Runtime):
    time = 1000.0

    def now(self):
        return self.time

    def wall(self):
        self.time += 0.001
        return self.time

    def worker(self, *_):
        return mock.Mock()


class Source:
    """One pod's membership, and what the supervisor would hold of it."""

    def __init__(self, runtime, variables):
        self.runtime, self.variables = runtime, variables
        self.name, self.address = variables["NODE_NAME"], variables["POD_IP"]
        self.view, self.serving = View(), False
        self.restarts = 0
        self.restart_supervisor()

    def restart_supervisor(self, earlier=None):
        settings, self.api = driver.load(self.variables), Api()
        self.pod = OwnPod(self.api, settings)
        candidate = Candidate(settings.clique, None, True)
        self.membership = join(
            Context(self.api, settings, self.pod, self.runtime, lambda: None), candidate, earlier
        )

    @property
    def roster(self):
        return self.view.roster

    @property
    def codes(self):
        return [each.code for each in self.view.warnings] if self.roster else [self.view.wait.code]

    def step(self):
        """Whether it has more to do now."""
        held = self.roster
        for mirror in self.membership.mirrors:  # in place of its watch
            mirror._newest_seen = None
            mirror._list()
        step = self.membership.step(held, held, serving=self.serving)
        if step.view.rival and step.view.rival.outranks(held):
            step = self.membership.step(None, None, serving=self.serving)
        self.view = step.view
        if held and not (
            self.roster and (held.me, held.nodes) == (self.roster.me, self.roster.nodes)
        ):
            self.restarts += 1
        if step.request:
            step.request()
        return bool(step.request)


class Sources:
    def __init__(self, rack, folder):
        self.rack, self.folder, self.runtime, self.all = rack, folder, ManualRuntime(), []
        self._numbers = itertools.count()

    def add(self, name=None, left_behind="", **variables):
        number = next(self._numbers)
        (nodes_file := self.folder / f"nodes-{number}.cfg").write_text(left_behind)
        given = self.rack.pod_variables(name or f"node-{number}", self.rack.fleet.new_address())
        source = Source(self.runtime, given | {"IMEXD_NODES_FILE": str(nodes_file)} | variables)
        self.all.append(source)
        return source

    def join(self, *arguments, **variables):
        source = self.add(*arguments, **variables)
        self.settle()
        source.serving = bool(source.roster)
        self.settle()
        return source

    def leave(self, source):
        self.all.remove(source)
        source.membership.leave()
        self.rack.delete_pod(source)

    def settle(self, *only, after=0):
        """Step them until all are at rest, which they are not if two fight."""
        self.runtime.time += after
        for _ in range(20):
            if not sum(source.step() for source in only or self.all):
                return
        pytest.fail("the writes do not end")


@pytest.fixture
def make_sources(cluster, fleet, tmp_path, monkeypatch):
    def make(kind, **options):
        rack = kind(cluster, fleet, **options)
        kubeconfig = cluster.write_kubeconfig(tmp_path / "kubeconfig", {"token": rack.token})
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        # The client reads that variable only when it is imported.
        default = "kubernetes.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION"
        monkeypatch.setattr(default, str(kubeconfig))
        return Sources(rack, tmp_path)

    return make


@pytest.fixture(params=[DriverRack, OldRack])
def sources(request, make_sources):
    return make_sources(request.param)


@pytest.fixture
def rack(sources):
    return sources.rack
