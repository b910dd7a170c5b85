"""What the prolog does about a verdict, with no supervisor and stand-ins for Slurm's commands."""

import contextlib
from types import SimpleNamespace

import pytest

from imexd.common.problem import ImexdError, Problem
from imexd.slurm import hooks
from imexd.slurm.controller import Controller, Job
from imexd.status import waiting
from imexd.status.gate import Verdict
from tests.support.slurm import Slurm

OWN, PEER, FAR = "127.0.0.10", "127.0.0.11", "127.0.0.12"
DOWN = Verdict(missing={PEER: Problem("peer-down", "no IMEX there")})
HELD = ["scontrol requeuehold 7"]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "_TIME_FOR_SLURMD_TO_HEAR", 0)
    slurm = Slurm(tmp_path / "slurm")
    slurm.allocate(OWN, PEER)
    return slurm


@pytest.fixture
def prolog(slurm, tmp_path, monkeypatch):
    """Runs it, and returns whether it wrote the nodes file."""

    def run(verdict, scope="auto", **changes):
        judge = verdict if callable(verdict) else lambda _: verdict
        monkeypatch.setattr(waiting, "look", lambda _ask, names, _since: judge(names))
        node = SimpleNamespace(
            settings=SimpleNamespace(state_dir=tmp_path),
            has_fabric=lambda _: True,
            nodes_file=lambda: tmp_path / "nodes",
            locked=contextlib.nullcontext,
        )
        allocation = hooks.Allocation("7", "", "gpu[0-1]", "gpu0", False)._replace(**changes)
        hooks.Prolog(allocation, node, Controller(slurm.environment, 0), scope).run()
        return (tmp_path / "nodes").exists()

    return run


@pytest.mark.parametrize(
    ("job", "scheduler", "leader", "order"),
    [
        ({}, "(null)", "", "scontrol requeuehold 7"),
        ({}, "bf_continue,nohold_on_prolog_fail", "", "scontrol requeue 7"),
        ({"batch": 0}, "(null)", "", "scancel 7"),
        ({"name": "7_99"}, "(null)", "", "scontrol requeuehold 7_99"),
        ({"name": "6+1"}, "(null)", "6", "scontrol requeuehold 6"),
    ],
)
def test_a_healthy_node_stops_just_that_job(slurm, prolog, job, scheduler, leader, order):
    slurm.configure(scheduler=scheduler)
    slurm.allocate(OWN, PEER, **job)
    prolog(DOWN, leader=leader)

    assert slurm.orders == [order]
    assert "AdminComment=imexd on gpu0: gpu1: [peer-down] no IMEX there" in slurm.updates


def test_a_job_that_another_node_has_stopped_is_left_as_it_is(slurm, prolog):
    prolog(DOWN)
    prolog(DOWN)

    assert slurm.orders == HELD


@pytest.mark.parametrize("trouble", ["deaf", "down"])
def test_a_job_that_cannot_be_stopped_fails_the_prolog(slurm, prolog, monkeypatch, trouble):
    monkeypatch.setattr(hooks, "_TIME_TO_STOP_JOB", 0.1)
    (slurm.prefix / trouble).touch()

    with pytest.raises(ImexdError) as raised:
        prolog(DOWN)
    assert raised.value.problem.code == "slurm-failed"


@pytest.mark.parametrize(
    ("code", "scope", "drains"),
    [
        ("imex-exited", "job", True),
        ("not-running", "job", True),
        ("bad-nodes-file", "rack", True),
        ("bad-nodes-file", "job", False),
        ("imex-recovering", "rack", False),
        ("too-few-links", "job", False),
    ],
)
def test_only_a_nodes_own_fault_drains_it(slurm, prolog, code, scope, drains):
    with pytest.raises(ImexdError, match="why") if drains else contextlib.nullcontext():
        prolog(Verdict(Problem(code, "why")), scope)

    assert slurm.orders == ([] if drains else HELD)


def test_a_reload_at_the_deadline_does_not_drain_a_node_that_waits_for_a_peer(
    slurm, prolog, monkeypatch
):
    monkeypatch.setattr(waiting, "verdicts", lambda *_: [DOWN, Verdict(Problem("not-running", ""))])
    prolog(DOWN)

    assert slurm.orders == HELD


@pytest.mark.parametrize(
    ("beside", "nodes", "gpus", "writes", "orders"),
    [
        ("RUNNING", [OWN], True, False, []),
        ("SUSPENDED", [OWN, PEER], False, False, []),
        ("RUNNING", [OWN, PEER], True, False, HELD),
        ("COMPLETING", [OWN, PEER], False, True, HELD),
    ],
)
def test_an_older_job_keeps_its_imex(slurm, prolog, beside, nodes, gpus, writes, orders):
    slurm.allocate(*nodes, beside=beside)

    assert (prolog(DOWN, has_gpus=gpus), slurm.orders) == (writes, orders)


def test_of_jobs_that_start_together_exactly_one_gets_imex():
    starts = {"10": 5, "9": 5, "2": 6}
    jobs = [Job(number, number, "RUNNING", at, True) for number, at in starts.items()]

    assert [number for number in starts if not hooks.older_than(number, jobs)] == ["9"]


@pytest.mark.parametrize(
    ("members", "down", "orders"),
    [
        ([OWN, PEER, "idle"], ["idle"], []),
        ([OWN, PEER], [PEER], HELD),
        (["gpu0", "gpu1", "idle"], ["idle"], []),
        (["gpu0", "gpu1"], ["gpu1"], HELD),
        (["gpu0", "nv1", "idle"], ["idle"], HELD),
    ],
)
def test_under_the_switch_plugin_it_waits_for_the_jobs_nodes_in_this_rack(
    slurm, prolog, members, down, orders
):
    def judge(names):
        codes = {name: "not-a-member" for name in names if name not in members}
        codes |= {name: "peer-down" for name in names or members if name in down}
        return Verdict(missing={name: Problem(code, "") for name, code in codes.items()})

    slurm.configure(switch="switch/nvidia_imex")
    slurm.allocate(OWN, PEER, FAR)

    assert (prolog(judge), slurm.orders) == (False, orders)
