"""A real API server that fails in every way: IMEX and the probes must not notice."""

import itertools
import json
import shutil
import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.nodes import start_ready, tuned
from tests.support.rack import PodRack, agree
from tests.support.waiting import log_of, says, until


def has_peer(node, pod):
    return pod["status"]["podIP"] in [address for _, address in node.lines]


def published(rack, node):
    pod = rack.call("GET", "pods", node.variables["POD_NAME"])
    return json.loads(pod["metadata"].get("annotations", {}).get("imexd/status", "{}"))


def assert_untouched(node):
    assert node.starts == 1
    assert [node.command("probe", kind).returncode for kind in ("readiness", "liveness")] == [0, 0]
    phases = [entry["phase"] for entry in log_of(node) if "phase" in entry]
    assert phases[phases.index("ready") :] == ["ready"]


@pytest.mark.parametrize(("fault", "code"), [("down", "api-unreachable"), (429, "api-error")])
def test_an_outage_leaves_imex_alone_and_the_map_catches_up(rack, proxy, fault, code):
    node = start_ready(rack.add(tray=0))
    proxy.fail(fault)
    says(node, code)
    peer = rack.stand_in("late", 1)
    until(lambda: len(proxy.refused_at) >= 6)
    assert not has_peer(node, peer)
    # Three threads retry. Without backoff they would have made hundreds of tries by now.
    assert len(proxy.refused_at) < 15
    assert len({round(b - a, 2) for a, b in itertools.pairwise(proxy.refused_at)}) > 1

    proxy.fail(None)
    until(
        lambda: (
            has_peer(node, peer) and not any("api" in w["code"] for w in node.status["warnings"])
        )
    )
    assert_untouched(node)


def test_a_peer_that_joins_after_etcd_is_restored_is_seen(fleet, tmp_path):
    def restart(change):
        etcd = cluster._processes["etcd"].args[1:]
        cluster.stop("kube-apiserver", "etcd")
        change()
        cluster._spawn("etcd", *etcd)
        cluster.start_apiserver()

    data, backup = tmp_path / "etcd", tmp_path / "backup"
    with Cluster(tmp_path) as cluster:
        rack = PodRack(cluster, fleet)
        node = rack.add(tray=0)
        restart(lambda: shutil.copytree(data, backup))
        start_ready(node)
        for number in range(300):  # more than the restored server will write by itself
            rack.annotate(node, churn=str(number))
        lost = rack.stand_in("lost", 1)
        until(lambda: has_peer(node, lost))

        restart(lambda: (shutil.rmtree(data), backup.rename(data)))
        peer = rack.stand_in("late", 2)
        assert int(peer["metadata"]["resourceVersion"]) < int(lost["metadata"]["resourceVersion"])
        until(lambda: has_peer(node, peer) and not has_peer(node, lost), within=120)
        until(lambda: rack.items("leases") and published(rack, node).get("ready"))
        assert_untouched(node)


def test_a_proxys_404_is_not_taken_for_the_end_of_the_pod(rack, proxy):
    node = start_ready(rack.add(tray=0))
    until(lambda: published(rack, node).get("ready"))
    proxy.fail(404)
    node.signal_daemon(signal.SIGKILL)
    assert "in front of the API server" in says(node, "api-error")
    until(lambda: len(proxy.refused_at) >= 6)

    proxy.fail(None)
    until(lambda: published(rack, node)["restarts"] == 1)
    assert not any(entry.get("code") == "pod-dropped" for entry in log_of(node))


def test_a_connection_gone_silent_is_noticed(rack, proxy):
    node = start_ready(
        rack.add(tray=0), tuned(kube__api__LONGEST_SILENCE=4, kube__mirror___LIST_GAP=1)
    )
    proxy.silence()
    peer = rack.stand_in("late", 1)

    until(lambda: has_peer(node, peer))
    assert_untouched(node)


def test_a_rotated_token_is_picked_up(rack, cluster, proxy):
    node = rack.add(tray=0)
    secret = rack.call("POST", "secrets", body={"metadata": {"name": "anchor"}})
    token = node.folder / "token"
    token.write_text(cluster.token(rack.namespace, rack.account, bound_to=secret))
    cluster.write_kubeconfig(node.folder / "kubeconfig", {"tokenFile": str(token)}, proxy.url)
    start_ready(
        node, tuned(**{f"kube__mirror__{each}WATCH_SECONDS": (1, 2) for each in ("", "SHORT_")})
    )

    rack.call("DELETE", "secrets", "anchor")  # which revokes the token
    assert "401" in says(node, "api-credentials")
    token.write_text(rack.token)
    peer = rack.stand_in("late", 1)
    until(lambda: has_peer(node, peer))
    assert_untouched(node)


def test_a_container_restarted_in_an_outage_starts_from_its_saved_map(rack, proxy):
    node, peer = rack.form(2)
    proxy.fail("down")
    node.stop(signal.SIGKILL)
    node.hosts_file.write_text("127.0.0.1 localhost\n")
    node.start()

    until(lambda: agree([node, peer]))
    says(node, "api-unreachable")
    rack.remove(peer)
    proxy.fail(None)
    until(lambda: agree([node]))
    assert node.starts == 2


def test_a_new_pod_in_an_outage_waits_and_stays_alive(rack, proxy):
    proxy.fail("down")
    node = rack.add()
    node.start()

    assert "cannot reach the API server" in says(node, "api-unreachable")
    assert [node.command("probe", kind).returncode for kind in ("readiness", "liveness")] == [1, 0]
    proxy.fail(None)
    until(lambda: node.ready)


def test_a_403_gives_one_message_and_heals_when_the_verb_is_granted(rack):
    rack.revoke("create", "leases")
    node = rack.add()
    node.start()

    assert 'cannot create resource "leases"' in says(node, "api-forbidden")
    until(lambda: len(rack.forbidden()) >= 3)
    assert sum(entry.get("code") == "api-forbidden" for entry in log_of(node)) == 1
    rack.put_role(list(rack.rbac())[1])
    until(lambda: node.ready)
    assert "Traceback" not in node.log_file.read_text()
