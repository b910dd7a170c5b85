import dataclasses
import json
from pathlib import Path

import pytest

from imexd.common.settings import Settings
from imexd.peers.file.source import FilePeers
from imexd.peers.model import Candidate
from imexd.peers.roster_json import roster_from_json, roster_to_json
from tests.support.stepped import SteppedRuntime

FIRST, SECOND = "127.5.0.1\npeer\n", "127.5.0.1\n127.5.0.3\n"


class Scene:
    def __init__(self, folder):
        self.path, self.hosts = folder / "nodes", folder / "hosts"
        self.hosts.write_text("127.5.0.2 peer\n")
        self.path.write_text(FIRST)
        self.start()
        self.runtime.run()

    def start(self, adopted=None):
        self.runtime, self.views = SteppedRuntime(), []
        settings = Settings(pod_ip="127.5.0.1", hosts_file=self.hosts)
        source = FilePeers(settings, self.path, self.runtime, adopted, self.views.append)
        source.join(Candidate("c", None, True))

    def write(self, text, then=1.1):
        self.path.unlink() if text is None else self.path.write_text(text)
        self.runtime.run(then)
        return self.views[-1]


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.mark.parametrize("text", [None, "", "\r\n# no job\n"])
def test_a_withdrawn_file_serves_only_the_imex_that_runs_until_a_good_one_comes(scene, text):
    roster = scene.views[-1].roster
    for view in (scene.write(text), scene.write("not a node\n")):
        assert (view.roster, view.stale, view.warnings) == (roster, True, (view.wait,))
    assert [view.wait.code for view in scene.views[1:]] == ["no-nodes-file", "bad-nodes-file"]
    view = scene.write(FIRST)
    assert (view.roster, view.stale, view.warnings) == (roster, False, ())


@pytest.mark.parametrize("spoil", [Path.mkdir, lambda path: path.write_bytes(b"#" * 2**21)])
def test_a_file_that_cannot_be_read_is_bad_and_not_withdrawn(scene, spoil):
    scene.path.unlink()
    spoil(scene.path)
    scene.runtime.run(1.1)
    view = scene.views[-1]
    assert (view.wait.code, view.wait.blocks, view.stale) == ("bad-nodes-file", False, False)


def test_a_mistake_calls_off_a_change_that_imex_has_not_taken_up(scene):
    running = scene.views[-1].roster
    scene.start(adopted=running)
    assert scene.write(SECOND).roster != running
    assert scene.write("not a node\n").roster == running


def test_a_typing_mistake_is_only_a_warning(scene):
    view = scene.write("127.5.0.1\n127.5.0.300\n")
    assert (view.roster.nodes, view.stale) == (("127.5.0.1", "peer"), False)
    assert "line 2" in view.warnings[0].cause


def test_a_half_written_file_is_not_read_even_by_a_new_supervisor(scene):
    roster = scene.views[-1].roster
    scene.path.write_text("127.5.0.1\n")
    scene.start(adopted=roster_from_json(json.loads(json.dumps(roster_to_json(roster)))))
    scene.runtime.run(0.2)
    scene.write(FIRST)
    assert [view.roster for view in scene.views] == [roster]
    assert scene.write(SECOND).roster.nodes == ("127.5.0.1", "127.5.0.3")


def test_a_name_that_resolves_otherwise_does_not_move_an_adopted_imex(scene):
    roster = scene.views[-1].roster
    moved = dataclasses.replace(roster, me=roster.me._replace(address="127.5.0.9"))
    scene.start(adopted=moved)
    assert scene.write(FIRST).roster == moved


def test_an_adopted_roster_outlives_a_missing_file(scene):
    roster = scene.views[-1].roster
    scene.start(adopted=roster)
    view = scene.write(None)
    assert (view.roster, view.stale) == (roster, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("me\n192.0.2.2\n", "line 1, me, stands for the loopback address 127.5.0.1"),
        ("remote\nme\n", "line 2, me, stands for"),
        ("127.5.0.1\nremote\n", "line 1"),
    ],
)
def test_loopback_beside_a_real_address_is_refused(scene, text, words):
    scene.hosts.write_text("127.5.0.1 me\n192.0.2.3 remote\n")
    scene.path.write_text(text)
    scene.start()
    scene.runtime.run()
    assert scene.views[-1].roster is None
    assert words in scene.views[-1].wait.cause
