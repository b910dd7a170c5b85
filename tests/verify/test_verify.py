"""Real processes and NVIDIA's real bindings, over the stand-in libcuda."""

import contextlib
import json
import signal
import socket
import sys
from pathlib import Path

import pytest

from imexd.sim.knobs import DEFAULTS
from tests.support.waiting import is_alive, until
from tests.verify import stand_in
from tests.verify.stand_in import Ranks, agreed

OTHER_CLIQUE = "0badcafe-0001-4002-8003-00000000beef.32766"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def unlinked(fleet, library):
    with Ranks(fleet.with_given_file(3, retry=0.1), library) as ranks:
        yield ranks


@pytest.fixture
def job(unlinked):
    unlinked.start_imex(*unlinked.nodes)
    unlinked.wait_for_links()
    return unlinked


def blamed(result):
    return [(problem["code"], *problem["nodes"]) for problem in result["problems"]]


def patched(statement):
    return sys.executable, "-P", "-c", f"{statement}\nfrom imexd.entry import imexd\nimexd()"


def children_of(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def cuda_child(process):
    for pid in children_of(process):
        try:
            if "libcuda.so.1" in Path(f"/proc/{pid}/maps").read_text():
                return pid
        except OSError:
            continue
    return None


def dial(address):
    try:
        return socket.create_connection(address)
    except ConnectionRefusedError:
        return None


def test_a_sound_job_passes_whatever_else_comes_to_the_leaders_port(job):
    leader = job.start(0, "--json")
    hello = {"imexd-verify": 1, "job": "", "size": 3, "node": "stranger"}
    strays = (
        {"rank": 0},
        {"rank": 3},
        {"rank": "1"},
        {"rank": 1, "size": 4},
        {"rank": 1, "job": "7"},
    )
    lines = [json.dumps(hello | stray).encode() + b"\n" for stray in strays]
    for said in (b"", b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 300_000, b"[" * 9000 + b"\n", *lines):
        with contextlib.suppress(ConnectionError):
            job.enter_context(until(lambda: dial(job.leader))).sendall(said)

    assert agreed([leader, job.start(1, "--json"), job.start(2, "--json")]) == {
        "passed": True,
        "nodes": [
            {"rank": n, "node": f"node-0{n}", "clique": DEFAULTS["clique"]} for n in range(3)
        ],
        "problems": [],
    }


@pytest.mark.parametrize(
    ("knobs", "code", "words"),
    [
        ({"channels": ""}, "channel-missing", "800 NOT_PERMITTED"),
        ({"channels": "3"}, "channel-differs", "channel3"),
        ({"clique": OTHER_CLIQUE}, "clique-split", OTHER_CLIQUE),
        ({"smi": "no-fabric"}, "no-fabric", "no NVLink clique"),
    ],
)
def test_what_waiting_cannot_cure_fails_at_once_and_names_one_node(job, knobs, code, words):
    job.nodes[1].machine.set(**knobs)
    result = agreed(job.start_all("--timeout", "200"))

    assert blamed(result) == [(code, "node-01")]
    assert words in result["problems"][0]["cause"]


@pytest.mark.parametrize(
    ("fault", "code"),
    [("wrong-bytes", "wrong-bytes"), ("hang-import", "cuda-hang"), ("hang-release", "cuda-hang")],
)
def test_wrong_bytes_and_hangs_are_pinned_on_their_node(job, fault, code):
    job.command = patched("from imexd.verify import meeting\nmeeting.LONGEST_STEP = 6")
    assert blamed(agreed(job.start_all(faults={2: fault}))) == [(code, "node-02")]


def test_it_retries_through_each_fault_that_passes(unlinked):
    first, second, third = unlinked.nodes
    second.machine.set(smi="in-progress")
    first.machine.set(blocked=second.address)
    unlinked.start_imex(first, second)
    processes = unlinked.start_all("--timeout", "200")

    assert "node-01: fabric registration is 'In Progress'" in processes[0].stderr.readline()
    assert "node-02: no IMEX is ready" in processes[0].stderr.readline()
    unlinked.start_imex(third)
    second.machine.set(smi="")
    until(lambda: "node-00 and node-01: memory cannot be" in processes[0].stderr.readline())
    first.machine.set(blocked="")
    assert agreed(processes)["passed"]


def test_a_rank_that_never_came_is_named_beside_a_busy_gpu(job):
    follower = job.start(1, "--json", STAND_IN_FAULT="busy")
    result = agreed([job.start(0, "--json", "--timeout", "4"), follower])

    assert blamed(result) == [("rank-missing", "rank 2"), ("gpu-busy", "node-01")]
    assert "no fault of the rack" in result["problems"][1]["cause"]


def test_a_rank_that_is_ended_leaves_no_context_and_may_come_back(job):
    doomed = job.start(2, STAND_IN_FAULT="hang-init")
    others = [job.start(rank, "--json", "--timeout", "200") for rank in (0, 1)]
    child = until(lambda: cuda_child(doomed))
    doomed.send_signal(signal.SIGKILL)

    until(lambda: not is_alive(child))
    assert agreed([*others, job.start(2, "--json")])["passed"]


@pytest.mark.isolated  # so that no name server is asked, and rank 0 may listen on every interface
def test_under_slurm_the_ranks_find_a_leader_whose_name_does_not_resolve(fleet, library, tmp_path):
    with Ranks(fleet.with_given_file(2, retry=0.1), library) as job:
        job.start_imex(*job.nodes)
        answers = (
            f"case $2 in hostnames) echo $3;; *) echo NodeName=$3 NodeAddr={job.leader[0]};; esac"
        )
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{answers}\n")
        (tmp_path / "scontrol").chmod(0o755)
        step = dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"], "") | {
            "SLURM_JOB_ID": "7",
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_NODELIST": "no-such-gpu[01-02]",
            "PATH": f"{tmp_path}:/usr/bin:/bin",
        }
        processes = [job.start(n, "--json", SLURM_PROCID=str(n), **step) for n in range(2)]
        assert agreed(processes)["passed"]


def test_without_a_leader_or_its_port_it_says_so(unlinked):
    result = agreed([unlinked.start(rank, "--json", "--timeout", "0") for rank in (1, 2)])
    assert blamed(result) == [("rank-missing", "rank 0")]

    with socket.create_server(unlinked.leader):
        assert "Address already in use. Fix: " in unlinked.start(0).communicate()[1]


def test_alone_it_says_that_no_other_node_was_tried(job):
    alone = {"RANK": "", "WORLD_SIZE": ""}
    assert "No other node was tried" in job.start(0, "--timeout", "0", **alone).communicate()[0]

    for fault, words in {"full": "2 OUT_OF_MEMORY", "crash": "killed by SIGSEGV"}.items():
        result = agreed([job.start(0, "--json", "--timeout", "0", STAND_IN_FAULT=fault, **alone)])
        assert words in result["problems"][0]["cause"]


def test_it_says_plainly_what_of_cuda_is_missing(unlinked, tmp_path):
    (tmp_path / "cuda.py").touch()  # hides NVIDIA's package
    (tmp_path / "libcuda.so.1").touch()  # hides a real driver, and does not load
    for variables, words in [
        ({"PYTHONPATH": str(tmp_path)}, "pip install 'imexd[cuda]'"),
        ({"LD_LIBRARY_PATH": str(tmp_path)}, "libcuda.so.1 is not there"),
        ({"STAND_IN_GPUS": "0"}, "CUDA sees no GPU"),
    ]:
        process = unlinked.start(0, WORLD_SIZE="1", **variables)
        printed, errors = process.communicate()
        assert (process.returncode, words in printed, errors) == (1, True, ""), printed
