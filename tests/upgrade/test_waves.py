"""`imexd upgrade` on the stand-in kubelet's clock, with reports that the stand-in writes."""

import pytest

from imexd.cli.main import main
from imexd.kube.api import path_of
from imexd.upgrade import pods, wave
from tests.support.chart import STRICT_APPLY, render
from tests.upgrade.conftest import NODES

ALL_OLD = dict.fromkeys(NODES, "1")


@pytest.fixture
def fleet(kubelet, monkeypatch):
    monkeypatch.setattr(wave, "time", kubelet)
    monkeypatch.setattr(wave, "POLL", 5)
    kubelet.install()
    return kubelet


def rest_of(fleet):
    """All of each pod's spec and annotations, but for the supervisor's image and its report."""
    found = fleet.pods()
    for pod in found.values():
        del pod["spec"]["containers"][0]["image"], pod["metadata"]["annotations"]["imexd/status"]
    return {name: (pod["spec"], pod["metadata"]["annotations"]) for name, pod in found.items()}


def test_the_hooks_command_rolls_out_the_daemonsets_image_in_growing_waves(fleet, capsys):
    before = rest_of(fleet)
    fleet.apply("2")
    fleet.cluster.run(*STRICT_APPLY, text=render(fleet.cluster, fleet.values, fleet.namespace))
    arguments = fleet.job["containers"][0]["args"]

    assert (fleet.upgrade(*arguments, "--dry-run"), fleet.tags()) == (0, ALL_OLD)
    assert "Wave 4 of 4, 1 pod" in capsys.readouterr().out
    assert fleet.upgrade(*arguments) == 0

    assert [len(nodes) for nodes in fleet.started] == [1, 2, 3, 1]
    assert [{name[0] for name in nodes} for nodes in fleet.started] == [
        *map(set, ["a", "a", "bc", "d"])
    ]
    assert (set(fleet.tags().values()), rest_of(fleet)) == ({"2"}, before)
    assert "new pod" not in capsys.readouterr().out
    assert (fleet.upgrade(), len(fleet.started)) == (0, 4)


def test_a_bad_image_reaches_one_pod_which_is_put_back(fleet, capsys):
    before = rest_of(fleet)
    for tag, why, within in [
        ("mistyped", "the image cannot be pulled: not found", 20),
        ("crashes", "the new supervisor exited: cannot start", 20),
        ("crashes-later", "the new supervisor exited", 30),
        ("restarts-imex", "IMEX was restarted", 20),
        ("unready", "after 15 s, IMEX does not answer", 40),
        ("mute", "after 15 s, its supervisor has not reported", 40),
    ]:
        fleet.now, fleet.started = 0, []
        assert fleet.upgrade(f"--image=imexd:{tag}", "--timeout=15") == 1

        said = capsys.readouterr()
        assert (why in said.err, "earlier image and health back" in said.err) == (True, True), said
        assert "New pods will still get imexd:1" in said.out
        (one,), (same,) = fleet.started
        assert (one, fleet.tags(), rest_of(fleet), fleet.now < within) == (
            same,
            ALL_OLD,
            before,
            True,
        )


def test_a_later_wave_is_put_back_whole_and_the_earlier_ones_stay(fleet, capsys):
    assert fleet.upgrade("--image=imexd:bad-on-c0", "--timeout=10") == 1

    assert fleet.tags() == ALL_OLD | dict.fromkeys(NODES[:3], "bad-on-c0")
    assert f"wave 3 failed: {fleet.pods()['c0']['metadata']['name']}:" in capsys.readouterr().err


def test_after_an_interruption_the_next_run_judges_that_wave_first(fleet, capsys):
    def interrupted(tag):
        def interrupt():
            fleet.on_step = lambda: None
            fleet.step()
            raise KeyboardInterrupt

        fleet.on_step = interrupt
        assert fleet.upgrade(f"--image=imexd:{tag}") == 130
        assert list(fleet.tags().values()).count(tag) == 1

    before = rest_of(fleet)
    interrupted("unready")
    assert (fleet.upgrade("--image=imexd:unready", "--timeout=10"), fleet.tags()) == (1, ALL_OLD)
    interrupted("mistyped")
    assert (fleet.upgrade("--image=imexd:unready", "--timeout=10"), fleet.tags()) == (1, ALL_OLD)
    interrupted("mistyped")
    assert (fleet.upgrade(), fleet.tags()) == (0, ALL_OLD)
    interrupted("2")
    assert (fleet.upgrade("--image=imexd:2"), set(fleet.tags().values())) == (0, {"2"})
    assert rest_of(fleet) == before


def test_it_mends_a_fleet_whose_supervisors_are_all_down_and_skips_a_dead_node(fleet, capsys):
    dead = fleet.pods()["d0"]
    fleet.dead.add("d0")
    fleet.patch(dead, {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}, "/status")
    fleet.cluster.run(
        "kubectl", "-n", fleet.namespace, "set", "image", "pods", "--all", "imexd=imexd:mistyped"
    )
    fleet.step()

    assert (fleet.upgrade(), fleet.tags()) == (0, ALL_OLD | {"d0": "mistyped"})
    assert f"not running: {dead['metadata']['name']}\n" in capsys.readouterr().out


def test_one_rack_and_what_needs_a_new_pod(fleet, capsys):
    fleet.apply("2", logLevel="debug")
    assert fleet.upgrade("--clique=rack-b.1") == 0

    assert fleet.tags() == ALL_OLD | {"b0": "2", "b1": "2"}
    (command,) = (line for line in capsys.readouterr().out.splitlines() if "delete pod" in line)
    names = {fleet.pods()[node]["metadata"]["name"] for node in ("b0", "b1")}
    assert set(command.partition("#")[0].split()[5:]) == names
    assert fleet.upgrade("--clique=rack-z.1") == 2


def test_a_pod_that_goes_during_its_wave_stops_the_upgrade(fleet, capsys):
    def delete():
        for pod in fleet.pods().values():
            if pods.ANNOTATION in pod["metadata"]["annotations"]:
                path = path_of("pods", fleet.namespace, pod["metadata"]["name"])
                fleet.cluster.call("DELETE", path, {"gracePeriodSeconds": 0})

    fleet.on_step = delete
    assert fleet.upgrade("--image=imexd:2") == 1
    assert "is gone" in capsys.readouterr().err
    assert set(fleet.tags().values()) == {"1"}


def test_pods_without_a_holder_are_listed_and_never_touched(kubelet, capsys):
    kubelet.install("0.1.0", nvidia={"mode": "hostRoot"})
    kubelet.apply("2")

    assert (kubelet.upgrade(), set(kubelet.tags().values())) == (0, {"0.1.0"})
    assert capsys.readouterr().out.count("delete pod") == 4


def test_the_way_back_to_a_release_without_a_holder_needs_new_pods(fleet, capsys):
    fleet.apply("0.1.0")

    assert (fleet.upgrade(), fleet.tags()) == (0, ALL_OLD)
    assert capsys.readouterr().out.count("delete pod") == 4


def test_it_says_what_is_wrong_with_its_input(fleet, capsys):
    admin = "upgrade", f"--kubeconfig={fleet.cluster.kubeconfig}"
    assert main([*admin, "-n", "nowhere"]) == 1
    assert "found no DaemonSet" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([*admin, "--image", "imexd=imexd:2"])

    second = {
        "fullnameOverride": "second",
        "nameOverride": "second",
        "nodeSelector": {"no": "node"},
    }
    fleet.cluster.run(
        "kubectl", "apply", "-f", "-", text=render(fleet.cluster, second, fleet.namespace)
    )
    assert fleet.upgrade() == 2
    assert "several installs" in capsys.readouterr().err
    assert fleet.upgrade("--daemonset=imexd") == 0


def test_waves_double_over_50_racks_and_begin_with_a_healthy_pod():
    fleet = [
        pods.Pod(
            {"metadata": {"name": f"{rack:02}-{tray:02}"}, "spec": {"containers": []}},
            f"rack-{rack:02}",
            "",
            {"usable": rack > 0 and tray > 0},
            {},
        )
        for rack in range(50)
        for tray in range(18)
    ]
    plan = list(pods.waves(fleet))
    assert [len(each) for each in plan] == [1, 17, 36, 72, 144, 288, 342]
    assert plan[0][0].name == "01-01"
