"""Faults that imexd has had, each in a few steps. The oracle judges all that happens meanwhile."""

import itertools

import pytest

from tests.simulation import healing, product
from tests.simulation.episode import inflict, within
from tests.simulation.node import WRONG_CLIQUE


def start_job(rack, nodes=None):
    job = rack.scheduler.submit(nodes or rack.nodes, 3600)
    rack.clock.run(3)
    assert runs(rack, job)
    return job


def runs(rack, job):
    return job in rack.scheduler.jobs_on(job.nodes[0])


def test_a_reload_after_the_config_names_another_nodes_file_spares_the_job(formed):
    rack = formed("file")
    job, node = start_job(rack), rack.nodes[0]

    inflict(rack, "config_names_another_file", node)
    rack.clock.run(5)
    inflict(rack, "supervisor_reloaded", node)
    rack.clock.run(60)
    assert runs(rack, job)


def test_imex_comes_back_from_a_crash_after_the_config_names_another_nodes_file(formed):
    rack = formed("file")

    inflict(rack, "config_names_a_copy", rack.nodes[0])
    inflict(rack, "imex_crashes", rack.nodes[0])
    within(rack, 20, healing.job_cannot_run)


def test_two_wrong_cliques_with_failed_readings_between_them_are_no_move(formed):
    rack = formed()
    job, node = start_job(rack), rack.nodes[0]

    def show_a_wrong_clique_once():
        node.smi_shows = WRONG_CLIQUE
        while not node.smi_last_lied:
            rack.clock.run(0.1)

    show_a_wrong_clique_once()
    node.smi_shows = "error"
    rack.clock.run(65)
    show_a_wrong_clique_once()
    node.smi_shows = ""
    rack.clock.run(130)
    assert runs(rack, job)


def test_a_prolog_that_comes_late_spares_the_job_that_was_let_in_before_it(formed):
    rack = formed("file")
    shared, second, third = rack.nodes
    six = 6, 50, rack.nodes[::-1]
    product.run_prolog(shared, six, running=[six])
    rack.give_files(six[2])
    rack.clock.run(20)

    seven, eight = (7, 100, [shared, second]), (8, 100, [shared, third])
    product.run_prolog(shared, eight, running=[seven, eight])
    job = start_job(rack, eight[2])

    product.run_prolog(shared, seven, running=[seven, eight])
    rack.clock.run(30)
    assert runs(rack, job)


def test_readiness_by_peers_does_not_rest_on_an_old_matrix(formed):
    rack = formed(ready_when="peers")
    node = rack.nodes[0]

    inflict(rack, "matrix_hangs", node)
    inflict(rack, "partition", node)
    rack.clock.run(70)
    assert not node.pods[0].holder.probe("readiness")


def test_the_label_goes_when_the_holder_dies_and_the_supervisor_lives(formed):
    rack = formed(two_containers=True, label_node=True)
    node = rack.nodes[0]

    node.pods[0].holder_ended(back_in=40)
    rack.clock.run(20)
    assert not rack.is_labelled(node)
    within(rack, 90, healing.not_all_green)


@pytest.mark.parametrize("after", [0.01, 0.3, 0.8, 2])
@pytest.mark.parametrize("over_http", [True, False])
def test_wait_lets_no_job_in_just_before_a_restart(formed, over_http, after):
    rack = formed("file")
    pair = rack.nodes[:2]
    old = rack.daemons()[0]

    rack.give_files(pair)
    rack.clock.run(after)
    job = rack.scheduler.submit(pair, 60, over_http=over_http)
    rack.clock.run(30)
    assert not old.alive
    assert job.started_at is None or runs(rack, job)


def test_a_paused_holder_does_not_believe_a_frozen_supervisor_for_longer(formed):
    rack = formed()
    node = rack.nodes[0]

    inflict(rack, "supervisor_frozen", node)
    inflict(rack, "imex_hangs", node)
    rack.clock.run(12)
    resume = inflict(rack, "holder_paused", node)
    rack.clock.run(7)
    resume()
    rack.clock.run(10)
    assert not node.pods[0].holder.probe("readiness")


@pytest.mark.parametrize("stall", ["history_stalls", "status_file_stalls"])
@pytest.mark.parametrize("then", ["imex_crashes", "pod_killed"])
def test_a_stalled_report_file_does_not_keep_imex_down(formed, stall, then):
    rack = formed()
    node = rack.nodes[0]

    inflict(rack, stall, node)
    for _ in range(3):
        inflict(rack, then, node)
        within(rack, 15, healing.job_cannot_run)


@pytest.mark.parametrize("source", ["file", "pods-ips"])
def test_a_restart_waits_for_the_job_and_follows_within_20_s(formed, source):
    rack = formed(source, restart="when-idle")
    *pair, third = rack.nodes
    job, old = start_job(rack, pair), pair[0].imex

    if source == "file":
        rack.give_files(pair)
    else:
        third.address = rack.new_address()
        rack.delete_pod(third.pods[0])
    rack.clock.run(150)
    assert runs(rack, job)
    assert pair[0].pods[0].holder.status()["restart_waiting_since"]

    job.ends_at = rack.clock.now
    within(rack, 20, lambda _: old.alive and "IMEX has not been restarted")


@pytest.mark.parametrize("how", [["supervisor_killed", "imex_crashes"], ["pod_killed"]])
def test_a_new_supervisor_does_not_start_imex_on_one_wrong_clique(formed, how):
    rack = formed("file")
    node = rack.nodes[0]

    node.smi_shows = WRONG_CLIQUE
    for kind in how:
        inflict(rack, kind, node)
    rack.clock.run(5)
    node.smi_shows = ""
    within(rack, 20, healing.job_cannot_run)
    rack.clock.run(5)
    job = start_job(rack)
    rack.clock.run(140)
    assert runs(rack, job)


def test_time_in_which_only_ctl_hung_does_not_count_against_imex(formed):
    rack = formed()
    job, node = start_job(rack), rack.nodes[0]

    inflict(rack, "ctl_hangs", node)
    rack.clock.run(12)
    node.imex.hang("stopped")
    rack.clock.run(25)
    node.imex.unhang()
    rack.clock.run(20)
    assert runs(rack, job)


def test_a_node_without_any_link_is_not_usable_for_a_peer_that_has_just_come_back(formed):
    rack = formed("file")
    node, other, returning = rack.nodes
    rack.cut_links += [{node, other}, {node, returning}]
    end_partition = inflict(rack, "partition", returning)
    rack.clock.run(60)

    end_partition()
    for _ in range(20):
        rack.clock.run(0.5)
        assert not node.pods[0].holder.status()["usable"]


def test_a_check_of_the_devices_that_takes_time_does_not_put_the_next_off(formed, monkeypatch):
    rack, times = formed(size=1), []
    runtime = rack.nodes[0].pods[0].supervisor.core._world.runtime
    # A real thread wakes a little late, and not always by the same.
    calls = itertools.count()
    monkeypatch.setattr(runtime, "now", lambda: rack.clock.now + next(calls) % 7 * 1e-4)
    monkeypatch.setattr(
        product.Machine, "ensure_devices", lambda _: times.append(rack.clock.now) or []
    )

    rack.clock.run(120)
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 10.1
