"""What the prolog does about a verdict, with no supervisor and stand-ins for Slurm's commands."""

import contextlib
from types import SimpleNamespace

import pytest

from imexd.common.problem import ImexdError, Problem
from imexd.policy import slurm as policy
from imexd.slurm import addresses, hooks, job_scope
from imexd.slurm.controller import Allocation, Controller
from imexd.slurm.nodes_file import NodesFile
from imexd.status import waiting
from imexd.status.link_check import Verdict
from tests.support.slurm import Slurm

OWN, PEER, FAR = "127.0.0.10", "127.0.0.11", "127.0.0.12"
BOTH, RACK = f"{OWN}\n{PEER}\n", f"# rack 1\r\n{FAR}\r\n{OWN}\r\n"
DOWN, LINKED = Verdict(missing={PEER: Problem("peer-down", "no IMEX there")}), Verdict()
HELD = ["scontrol requeuehold 7"]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(hooks, "_TIME_FOR_SLURMD_TO_HEAR", 0)
    monkeypatch.setattr(job_scope, "_HEAD_START", 0)
    slurm = Slurm(tmp_path / "slurm")
    slurm.allocate(OWN, PEER)
    return slurm


@pytest.fixture
def file(tmp_path):
    return NodesFile(tmp_path / "nodes")


@pytest.fixture
def node(tmp_path, file):
    """Its IMEX runs whenever its nodes file lists something."""
    return SimpleNamespace(
        settings=SimpleNamespace(state_dir=tmp_path),
        has_fabric=lambda _: True,
        nodes_file=lambda: file,
        locked=contextlib.nullcontext,
        only_observes=lambda: False,
        imex_pid=lambda: "100" if file.text() else "",
        may_have_unlisted_job=lambda: False,
        stop_imex=lambda file, proof: file.replace("", proof),
    )


@pytest.fixture
def prolog(slurm, node, file, monkeypatch):
    """Runs it, and returns whether it changed the nodes file."""

    def run(verdict, scope="auto", **changes):
        judge, before = verdict if callable(verdict) else lambda _: verdict, file.text()
        monkeypatch.setattr(waiting, "look", lambda _ask, names, _since, deadline: judge(names))
        allocation = Allocation("7", "", "gpu[0-1]", "gpu0", False)._replace(**changes)
        hooks.Prolog(allocation, node, Controller(slurm.environment, 0), scope).run()
        return file.text() != before

    return run


@pytest.fixture
def epilog(slurm, node, file):
    def run():
        allocation = Allocation("7", "", "gpu[0-1]", "gpu0", False)
        hooks.epilog(allocation, node, Controller(slurm.environment, 0), "auto")
        return not file.text()

    return run


@pytest.mark.parametrize(
    ("job", "scheduler", "leader", "order"),
    [
        ({}, "(null)", "", "scontrol requeuehold 7"),
        ({}, "bf_continue,nohold_on_prolog_fail", "", "scontrol requeue 7"),
        ({"restarts": 5}, "nohold_on_prolog_fail", "", "scontrol requeuehold 7"),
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
        ("channel-unusable", "rack", True),
        ("fabric-degraded", "rack", True),
        ("clique-split", "rack", False),
        ("links-unknown", "job", False),
        ("nodes-changed", "rack", False),
        ("restart-waiting", "rack", False),
        ("restart-waiting", "job", True),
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


def test_a_warning_is_printed_and_stops_nothing(slurm, prolog, capsys):
    prolog(Verdict(warnings=[Problem("fabric-degraded", "low bandwidth", nodes=("gpu1",))]))

    assert "warning: gpu1: [fabric-degraded] low bandwidth" in capsys.readouterr().err
    assert slurm.orders == []


def only_this_node(names):
    return LINKED if names == [OWN] else DOWN


@pytest.mark.parametrize(
    ("beside", "nodes", "gpus", "orders"),
    [
        ("RUNNING", [OWN], True, []),
        ("SUSPENDED", [OWN, PEER], False, []),
        ("RUNNING", [OWN, PEER], True, HELD),
        ("COMPLETING", [OWN, PEER], True, HELD),
        ("A_NEW_STATE", [OWN, PEER], True, HELD),
    ],
)
def test_an_older_job_keeps_its_imex(slurm, prolog, file, beside, nodes, gpus, orders):
    file.replace(RACK, policy.NoImex())
    slurm.allocate(*nodes, beside=beside)

    assert (prolog(only_this_node, has_gpus=gpus), slurm.orders) == (False, orders)


@pytest.mark.parametrize("left_running", ["", "by us", "by another"])
def test_a_younger_job_whose_prolog_ran_first_keeps_its_imex(slurm, prolog, file, left_running):
    if left_running == "by us":
        file.replace(RACK, policy.NoImex())
    elif left_running:
        file.path.write_text(RACK)
    slurm.allocate(OWN, younger="RUNNING")
    prolog(LINKED, job="8", has_gpus=True)

    slurm.allocate(OWN, PEER, younger="RUNNING")
    assert (prolog(only_this_node, has_gpus=True), slurm.orders) == (False, HELD)


def test_the_oldest_job_takes_imex_from_one_that_still_waits_and_both_start(
    slurm, prolog, file, node
):
    slurm.allocate(OWN, younger="RUNNING")
    allocation = Allocation("8", "", "gpu0", "gpu0", True)
    eight = job_scope.JobScope(
        allocation, {"gpu0": OWN}, node, file, Controller(slurm.environment, 0)
    )
    assert not eight.look(lambda *_: DOWN, 0).passed
    assert file.text() == f"{OWN}\n"

    slurm.allocate(OWN, PEER, younger="RUNNING")
    assert (prolog(LINKED), slurm.orders) == (True, [])

    assert not eight.look(lambda *_: Verdict(Problem("nodes-changed", "")), 0).passed
    assert eight.look(lambda names, _: only_this_node(names), 0).passed
    assert (file.text(), file.admitted()) == (BOTH, ["7", "8"])


def test_late_links_make_a_job_without_gpus_look_for_jobs_on_its_other_nodes(
    slurm, prolog, monkeypatch
):
    monkeypatch.setattr(job_scope, "_LINKS_ARE_LATE", 0)
    slurm.allocate(OWN, PEER, beside="RUNNING")
    prolog(only_this_node)

    assert slurm.orders == []


def test_of_jobs_that_start_together_exactly_one_gets_imex():
    starts = {"10": 5, "9": 5, "2": 6}
    jobs = [policy.Job(number, number, "RUNNING", at, True, 0) for number, at in starts.items()]

    answers = [policy.may_replace_nodes(number, jobs, ()) for number in starts]
    assert [each for each in answers if isinstance(each, policy.NoOtherJob)] == [
        policy.NoOtherJob("9")
    ]


def test_a_holder_that_does_not_answer_proves_nothing():
    assert (policy.no_imex(None, ""), policy.no_imex("", "\n")) == (None, policy.NoImex())


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ("jobs", "JOBID PARTITION NAME\n3 gpu train\n"),
        ("jobs", "3|3|RUNNING|1700000000|1|1|0\n"),
        ("jobs", "7 7 COMPLETING 1700000060 1 1 0\n3 3 RUNN"),
        ("config", ""),
    ],
)
def test_an_answer_that_cannot_be_read_leaves_imex_alone(slurm, prolog, epilog, file, answer, text):
    file.path.write_text(RACK)
    (slurm.prefix / answer).write_text(text)

    for hook in (lambda: prolog(LINKED), epilog):
        with pytest.raises(ImexdError, match="cannot read the output"):
            hook()
    assert file.path.read_bytes() == RACK.encode()


def test_the_epilog_leaves_imex_to_a_gpu_user_that_slurm_does_not_know(prolog, epilog, node):
    prolog(LINKED)
    node.may_have_unlisted_job = lambda: True

    assert not epilog()


def test_an_observed_imex_is_never_touched(prolog, epilog, node, file):
    file.path.write_text(RACK)
    node.only_observes = lambda: True

    assert (prolog(LINKED), epilog()) == (False, False)


def test_a_nodes_file_that_we_did_not_write_is_kept(slurm, prolog, epilog, file):
    file.path.write_text(RACK)
    for _ in range(2):
        assert (prolog(LINKED), epilog()) == (True, True)
    assert file.copy.read_bytes() == RACK.encode()

    for pushed in (f"{FAR}\n", f"{PEER}\n"):
        file.path.write_text(pushed)
        prolog(LINKED)
        assert file.copy.read_text() == pushed
    assert file.copy.with_name("nodes.before-imexd.first").read_bytes() == RACK.encode()


@pytest.mark.parametrize(
    ("new_slurm", "lookup"), [(True, "scontrol getaddrs"), (False, "scontrol show node")]
)
def test_an_idle_node_fetches_no_table_that_it_can_do_without(
    slurm, prolog, file, monkeypatch, new_slurm, lookup
):
    monkeypatch.setattr(addresses, "require_local", lambda _: None)
    rack = [f"192.0.2.{n + 1}" for n in range(17)]
    slurm.allocate(*rack, "2001:db8::1")
    if new_slurm:
        rows = [f"gpu{n}: {address}:6818\n" for n, address in enumerate([*rack, "[2001:db8::1]"])]
        (slurm.prefix / "getaddrs").write_text("".join(reversed(rows)))

    for _ in ("idle", "the same nodes again"):
        prolog(LINKED)

    assert file.text().split() == [*rack, "2001:db8::1"]
    assert slurm.calls == ["scontrol show config", lookup] * 2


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
