"""Today's version beside the released ones: in one rack, and in one pod."""

import json
import signal
import subprocess

import pytest

from tests.support import released
from tests.support.nodes import is_linked
from tests.support.rack import agree, slots_of
from tests.support.released import TODAY, AnyRelease
from tests.support.waiting import until


def is_whole_as_seen_by(release, rack, count):
    command = released.command("domain", "-n", rack.namespace, "--json", release=release)
    environment = {"KUBECONFIG": str(rack.cluster.kubeconfig)}
    survey = json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)
    phases = [node["phase"] for clique in survey["cliques"] for node in clique["nodes"]]
    return phases == ["ready"] * count and not survey["problems"]


@pytest.mark.parametrize("addressing", ["names", "ips"])
def test_a_node_is_upgraded_and_rolled_back_and_its_peers_never_restart(rack, addressing):
    rack.variables |= {"IMEXD_ADDRESSING": addressing, "IMEXD_EXPECT_NODES": "4"}
    nodes = [rack.schedule(rack.fleet.machine(kind=AnyRelease)) for _ in range(4)]
    *peers, moving = nodes
    for node, release in zip(nodes, ["0.1", "0.2", TODAY, "0.1"], strict=True):
        node.release = release
        node.start()
    until(lambda: agree(nodes))
    slots = slots_of(nodes)

    rack.remove(moving)
    moving.release = TODAY
    rack.schedule(moving).start()
    until(lambda: agree(nodes) and is_linked(nodes))
    for release in [*released.COMMITS, TODAY] * (addressing == "names"):
        until(lambda release=release: is_whole_as_seen_by(release, rack, len(nodes)))

    # The same pod, so each finds what the other left in the state folder.
    for starts, release in enumerate(["0.2", TODAY, "0.1"], 3):
        moving.stop()
        moving.release = release
        moving.start()
        until(lambda starts=starts: moving.starts == starts and agree(nodes))
    assert (slots_of(nodes), [peer.starts for peer in peers]) == (slots, [1, 1, 1])


@pytest.mark.parametrize("holder_release", ["0.2", TODAY])
def test_supervisors_of_either_version_take_turns_at_one_imex(fleet, holder_release):
    """As `kubectl set image` does, forward and back. Each version's commands read the other."""
    node, peer = fleet.with_given_file(2, kind=AnyRelease)
    peer.start()
    node.variables["IMEXD_HOLDER"] = str(node.state_dir / "holder.sock")
    hold = released.command("hold", release=holder_release)
    with subprocess.Popen(hold, env=node.environment) as holder:
        try:
            node.release = "0.2"
            node.start()
            until(lambda: node.ready)
            node.signal_daemon(signal.SIGKILL)  # so that there is a history to hand on
            until(lambda: node.starts == 2 and is_linked([node, peer]))

            for release, reader in (TODAY, "0.2"), ("0.2", TODAY):
                hands_over(node, peer, release, reader)

            node.signal_daemon(signal.SIGKILL)
            until(lambda: node.starts == 3 and node.ready)
        finally:
            holder.terminate()


def hands_over(node, peer, release, reader):
    before = node.status
    assert node.stop() == 0
    node.release = release
    node.start()
    until(lambda: is_linked([node, peer]))

    after = json.loads(node.ask(reader, "status", "--json").stdout)
    assert after["supervisor"]["restarts"] == before["supervisor"]["restarts"] + 1
    assert after["daemon"].items() >= {k: before["daemon"][k] for k in ("pid", "restarts")}.items()
    assert "imex-exited" in [incident["code"] for incident in after["incidents"]]
    for arguments in ["probe"], ["probe", "liveness"], ["status"], ["wait", "--timeout", "30"]:
        done = node.ask(reader, *arguments)
        assert done.returncode == 0, (reader, arguments, done.stdout, done.stderr)
