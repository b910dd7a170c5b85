"""Today's version and the released one in one rack, against a real API server."""

import json
import subprocess

import pytest

from tests.support import released
from tests.support.nodes import is_linked
from tests.support.rack import agree, slots_of
from tests.support.waiting import until


def released_view_is_whole(rack):
    command = released.command("domain", "-n", rack.namespace, "--json")
    environment = {"KUBECONFIG": str(rack.cluster.kubeconfig)}
    survey = json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)
    phases = [node["phase"] for clique in survey["cliques"] for node in clique["nodes"]]
    return phases == ["ready"] * 3 and not survey["problems"]


@pytest.mark.parametrize("addressing", ["names", "ips"])
def test_a_node_is_upgraded_and_rolled_back_and_its_peers_never_restart(rack, addressing):
    rack.variables |= {"IMEXD_ADDRESSING": addressing, "IMEXD_EXPECT_NODES": "3"}
    nodes = [rack.schedule(rack.fleet.machine(kind=released.EitherNode)) for _ in range(3)]
    old, new, moving = nodes
    old.released = moving.released = True
    for node in nodes:
        node.start()
    until(lambda: agree(nodes))
    slots = slots_of(nodes)

    rack.remove(moving)
    moving.released = False
    rack.schedule(moving).start()
    until(lambda: agree(nodes) and is_linked(nodes))
    if addressing == "names":
        until(lambda: released_view_is_whole(rack))

    moving.stop()  # the same pod, and what today's version left in its state folder
    moving.released = True
    moving.start()
    until(lambda: moving.starts == 3 and agree(nodes))
    assert (slots_of(nodes), old.starts, new.starts) == (slots, 1, 1)
