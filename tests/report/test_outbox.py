import json

import pytest

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.kube.mirror import Mirror
from imexd.peers.own_pod import OwnPod
from imexd.report.outbox import Outbox
from tests.support.stepped import MemoryApi, SteppedRuntime

READY, UNREADY = {"ready": True, "daemon": "READY"}, {"ready": False, "daemon": ""}
FAULT = Problem("imex-crashed", "it crashed")


class Scene:
    def __init__(self, watched=True, peers="pods"):
        self.runtime = SteppedRuntime()
        self.api, self.run, self.troubles = MemoryApi(self.runtime), self.runtime.run, [None]
        uid = self.api.put("pods", "pod")["metadata"]["uid"]
        self.api.put("nodes", "node", metadata={"labels": {"theirs": "1"}})
        settings = Settings("node", "pod", "ns", uid, peers=peers)
        pod = OwnPod(self.api, settings)
        self.outbox = Outbox(self.api, pod, self.runtime, self.troubles.append, label_node=True)
        if watched:
            Mirror(self.api, self.runtime, "/api/v1/pods", {}, pod.saw, lambda: None)

    @property
    def shown(self):
        text = self.api.store.get("pods", "pod")["metadata"].get("annotations", {})
        report = json.loads(text.get("imexd/status", "{}"))
        return {key: value for key, value in report.items() if key not in ("v", "at")}

    @property
    def labels(self):
        return self.api.store.get("nodes", "node")["metadata"]["labels"]

    def publish(self, report, then=4):
        self.outbox.publish(report)
        self.run(then)

    def set_usable(self, usable, then=1):
        self.outbox.set_usable(usable)
        self.run(then)
        return "imexd/ready" in self.labels

    def tamper(self, text):
        self.api.put("pods", "pod", metadata={"annotations": {"imexd/status": text}})


@pytest.fixture
def scene():
    return Scene()


def test_a_burst_is_one_write_and_then_it_is_quiet(scene):
    for step in range(5):
        scene.publish({**READY, "step": step}, then=0.5)
    scene.run(3600)
    assert (scene.shown["step"], scene.api.count("PATCH", "pods")) == (4, 1)


def test_a_flapping_link_is_rationed_and_the_loss_of_readiness_is_not(scene):
    for step in range(720):
        scene.publish({**READY, "flaps": step}, then=5)
    assert 60 <= scene.api.count("PATCH", "pods") <= 70

    scene.publish(UNREADY, then=0.4)
    assert scene.shown == UNREADY
    scene.publish(READY)
    assert scene.shown == READY


def test_history_causes_no_write_and_goes_along_with_the_next(scene):
    for step in range(10):
        scene.publish({**READY, "history": step})
    assert scene.api.count("PATCH", "pods") == 1
    scene.publish({**UNREADY, "history": 9})
    assert scene.shown["history"] == 9


def test_flapping_readiness_is_bounded_and_ends_true(scene):
    for step in range(720):
        scene.publish(UNREADY if step % 2 else READY, then=5)
        assert not (step % 2 and scene.shown["ready"])
    assert scene.api.count("PATCH", "pods") <= 2 * (240 + 10)


@pytest.mark.parametrize("text", [None, "{}", '{"v":2}'])
@pytest.mark.parametrize(("watched", "within"), [(True, 4), (False, 304)])
def test_an_edited_report_is_put_back(text, watched, within):
    scene = Scene(watched)
    scene.publish(READY)
    scene.tamper(text)
    scene.run(within)
    assert scene.shown == READY


def test_nothing_is_written_before_the_supervisor_has_something_to_say(scene):
    scene.tamper('{"v":1,"ready":true}')
    scene.api.put("nodes", "node", metadata={"labels": {"imexd/ready": "true"}})
    scene.run(600)
    assert {method for method, _ in scene.api.calls} == {"GET", "WATCH"}

    scene.publish(UNREADY, then=0.4)
    assert scene.shown == UNREADY


def test_a_pod_that_may_not_be_patched_is_left_alone():
    scene = Scene(watched=False, peers="clique")
    scene.outbox.announce(FAULT, warning=True)
    scene.publish(READY, then=60)
    scene.outbox.detach(1)
    assert scene.api.calls == []


@pytest.mark.parametrize("status", [403, 404, 500])
def test_no_refusal_is_final(scene, status):
    scene.publish(READY)
    scene.api.fault = lambda *_: status
    scene.publish(UNREADY, then=60)
    assert scene.api.count("PATCH", "pods") < 12
    assert bool(scene.troubles[-1]) == (status != 404)  # a deleted pod has a warning of its own

    scene.api.fault = lambda *_: None
    scene.run(31)
    assert (scene.shown, scene.troubles[-1]) == (UNREADY, None)


def test_a_stuck_event_holds_up_neither_the_report_nor_the_label(scene):
    scene.outbox.announce(FAULT, warning=True)
    next(each for each in scene.runtime.workers if "Events" in each.job).blocked = True
    scene.publish(READY)
    assert scene.shown == READY
    assert scene.set_usable(True)


def test_events_are_rationed_and_rest_after_a_403(scene):
    for _ in range(20):
        scene.outbox.announce(FAULT, warning=True)
        scene.run(1)
    assert [each["reason"] for each in scene.api.store.select("events")] == ["ImexCrashed"] * 5

    scene.api.fault = lambda _, kind: 403 if kind == "events" else None
    for _ in range(20):
        scene.run(120)
        scene.outbox.announce(FAULT, warning=True)
    assert (scene.api.count("POST", "events"), scene.troubles[-1]) == (6, None)


def test_the_nodes_label_follows_and_is_put_back_either_way(scene):
    for usable, wrong in ((True, None), (False, "true")):
        assert scene.set_usable(usable) == usable
        scene.api.put("nodes", "node", metadata={"labels": {"imexd/ready": wrong}})
        assert scene.set_usable(usable) == usable
    scene.run(3600)
    assert (scene.labels, scene.api.count("PATCH", "nodes")) == ({"theirs": "1"}, 4)


def test_a_label_that_cannot_be_removed_is_a_warning_until_it_is(scene):
    scene.set_usable(True)
    scene.api.fault = lambda *_: 503
    scene.api.cut()
    assert scene.set_usable(False, then=100)
    assert scene.troubles[-1].code == "node-label"

    scene.api.fault = lambda *_: None
    assert not scene.set_usable(False, then=31)
    assert scene.troubles[-1] is None


@pytest.mark.parametrize(
    ("ending", "deleted", "stays"),
    [("close", False, False), ("detach", False, True), ("detach", True, False)],
)
def test_the_label_outlasts_only_an_upgrade(scene, ending, deleted, stays):
    scene.set_usable(True)
    if deleted:  # and the watch has not told yet
        scene.api.put("pods", "pod", metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})
    getattr(scene.outbox, ending)(1)
    assert ("imexd/ready" in scene.labels) == stays


@pytest.mark.parametrize("refusals", [0, 2])
def test_a_node_that_turns_unusable_as_the_supervisor_ends_loses_its_label(scene, refusals):
    scene.set_usable(True)
    scene.publish(READY)
    answers = iter([503] * refusals)
    scene.api.fault = lambda _, kind: next(answers, None) if kind == "nodes" else None
    scene.outbox.set_usable(False)
    scene.outbox.publish(UNREADY)
    scene.outbox.detach(1)
    assert (scene.labels, scene.shown) == ({"theirs": "1"}, UNREADY)


def test_an_earlier_supervisors_label_goes_even_if_the_node_cannot_be_watched(scene):
    scene.api.put("nodes", "node", metadata={"labels": {"imexd/ready": "true"}})
    scene.api.fault = lambda method, _: None if method == "PATCH" else 429
    assert not scene.set_usable(False)
    scene.run(600)
    assert (scene.api.count("PATCH", "nodes"), scene.troubles[-1].code) == (1, "node-label")


def test_the_loss_of_usability_is_written_at_once_whatever_came_before(scene):
    for step in range(30):
        scene.publish({**READY, "usable": True, "flaps": step})
    scene.publish({**READY, "usable": False}, then=0.4)
    assert not scene.shown["usable"]
