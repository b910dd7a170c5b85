import copy

import pytest

from imexd.kube.api import ApiError
from imexd.kube.mirror import Mirror, with_labels
from imexd.sim.store import Store
from tests.support.stepped import MemoryApi, SteppedRuntime

LABELS = {"clique": "a"}


class Scene:
    def __init__(self):
        self.runtime = SteppedRuntime()
        self.api, self.wakes = MemoryApi(self.runtime), []
        self.put("first")
        path, selector = "/api/v1/namespaces/ns/pods", with_labels(LABELS)
        self.mirror = Mirror(
            self.api, self.runtime, path, selector, self.parse, lambda: self.wakes.append(1)
        )
        self.runtime.run()

    def parse(self, pod):
        return pod["metadata"]["name"] + pod["note"]

    def put(self, name, note="", labels=LABELS, **more):
        return self.api.put("pods", name, metadata={"labels": labels}, note=note, **more)

    def after(self, seconds):
        self.runtime.run(seconds)
        return sorted(self.mirror.items())


@pytest.fixture
def scene():
    return Scene()


def test_it_follows_changes_and_reports_only_those_that_it_keeps(scene):
    scene.put("second")
    scene.put("foreign", labels={"clique": "b"})
    assert scene.after(1) == ["first", "second"]
    scene.wakes.clear()
    scene.put("second", ignored=1)
    assert (scene.after(1), scene.wakes) == (["first", "second"], [])
    scene.api.delete("pods", "first")
    assert (scene.after(1), scene.wakes) == (["second"], [1])


def test_an_idle_hour_costs_a_few_watches_while_the_server_sends_bookmarks(scene):
    for step in range(120):
        scene.put("foreign", str(step), labels={"clique": "b"})
        scene.after(30)
    assert scene.api.count("GET", "pods") == 1
    assert 3 <= scene.api.count("WATCH", "pods") <= 7


def test_without_bookmarks_watches_are_short_and_silence_is_no_fault(scene):
    scene.wakes.clear()
    scene.after(3600)
    assert (scene.api.count("GET", "pods"), len(scene.wakes)) == (2, 1)
    assert 40 <= scene.api.count("WATCH", "pods") <= 48


@pytest.mark.parametrize("idle_for", range(0, 1300, 130))
@pytest.mark.parametrize("bookmarks", [True, False])
def test_a_silent_connection_is_found_within_95_s(scene, idle_for, bookmarks):
    for step in range(idle_for // 10):
        if bookmarks:
            scene.put("foreign", str(step), labels={"clique": "b"})
        scene.after(10)
    scene.api.cut("silently")
    scene.put("second")
    assert scene.after(95) == ["first", "second"]


def test_an_outage_keeps_the_copy_and_is_retried_ever_more_slowly(scene):
    scene.api.fault = lambda *_: 503
    scene.api.cut()
    scene.put("late")
    assert scene.after(300) == ["first"]
    assert scene.mirror.problem.code == "api-error"
    assert 10 < len(scene.api.calls) < 30

    scene.api.fault = lambda *_: None
    assert (scene.after(31), scene.mirror.problem) == (["first", "late"], None)


@pytest.mark.parametrize("writes_since", [0, 50], ids=["behind", "has overtaken"])
@pytest.mark.parametrize(("how", "within"), [("abruptly", 10), ("cleanly", 70), ("silently", 95)])
def test_a_restored_server_is_read_anew_whatever_its_version(scene, writes_since, how, within):
    backup = copy.deepcopy(scene.api.store.history)
    for number in range(10):
        scene.put("lost", str(number))
    assert scene.after(1) == ["first", "lost9"]

    scene.api.cut(how)
    scene.api.store = Store()
    for kind, _, resource in backup:
        scene.api.store.put(kind, resource)
    scene.put("new")
    for number in range(writes_since):
        scene.api.put("events", str(number))
    assert scene.after(within) == ["first", "new"]


def test_a_server_that_keeps_ending_watches_gets_one_list_a_minute(scene):
    for _ in range(50):
        scene.api.cut("cleanly")
        scene.after(12)
    scene.put("second")
    assert scene.after(1) == ["first", "second"]
    assert 8 <= scene.api.count("GET", "pods") <= 11


def test_our_own_write_shows_at_once_and_never_undoes_a_later_one(scene):
    scene.mirror.store(written := scene.put("first", "-ours"))
    assert scene.mirror.items() == ["first-ours"]
    scene.api.delete("pods", "first")
    scene.after(1)
    scene.mirror.store(written)
    assert scene.mirror.items() == []


def test_an_answer_that_is_no_list_does_not_empty_the_copy(scene):
    scene.api.request = lambda *_, **__: {}
    scene.api.cut()
    assert (scene.after(10), scene.mirror.problem.code) == (["first"], "api-error")


def test_a_bug_in_the_watch_is_shown_and_no_event_is_lost(scene):
    scene.runtime.expects_bugs = True
    scene.put("second", note=5)
    scene.after(1)
    assert "watching pods failed: TypeError" in scene.mirror.problem.cause
    assert scene.after(20) == ["first"]

    scene.put("second")
    assert (scene.after(40), scene.mirror.problem) == (["first", "second"], None)


def test_a_stopped_mirror_asks_nothing_more(scene):
    scene.mirror.stop()
    scene.api.calls.clear()
    scene.after(300)
    assert (scene.api.calls, scene.api.watches) == ([], {})


def test_a_conflict_reads_the_object_again_without_waiting_for_the_watch(scene):
    stale = scene.put("first")
    scene.api.cut("silently")
    scene.put("first", "-theirs")
    with pytest.raises(ApiError, match="409"):
        scene.mirror.write("PUT", "first", stale)
    assert scene.mirror.items() == ["first-theirs"]

    scene.api.delete("pods", "first")
    with pytest.raises(ApiError, match="404"):
        scene.mirror.write("PUT", "first", stale)
    assert scene.mirror.items() == []
