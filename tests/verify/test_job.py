import pytest

from imexd.common.problem import SettingError
from imexd.verify.job import Job, find

TORCH = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "w-0.job", "MASTER_PORT": "23456"}
SLURM = {"SLURM_PROCID": "2", "SLURM_NTASKS": "18", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


def job(environ, **flags):
    return find(dict.fromkeys(["rank", "size", "leader"]) | flags, {"NODE_NAME": "n", **environ})


def test_flags_beat_pytorchs_variables_which_beat_slurms():
    assert job({}) == Job("n")
    assert job(SLURM | TORCH) == Job("n", 1, 4, "w-0.job", 23456, "7.0")
    assert job(TORCH, rank="0", size="2", leader="[fd00::1]:9") == Job("n", 0, 2, "fd00::1", 9)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gb-[007-018,021],x", "gb-007"), ("r[2-3]-n[07,09]-ib", "r2-n07-ib")],
)
def test_slurms_ranks_meet_on_the_steps_first_node(nodes, first):
    assert job(SLURM | {"SLURM_STEP_NODELIST": nodes, "SLURM_JOB_NODELIST": "z"}).host == first


def test_a_world_size_that_is_meant_for_another_step_is_ignored():
    assert job(SLURM | TORCH | {"RANK": "", "WORLD_SIZE": "72"}).size == 18


def test_each_slurm_step_has_a_port_of_its_own():
    steps = [SLURM | {"SLURM_NODELIST": "a", "SLURM_STEP_ID": str(step)} for step in range(5)]
    assert len({job(step).port for step in steps}) == 5


@pytest.mark.parametrize(
    ("environ", "flags", "words"),
    [
        ({"RANK": "1"}, {}, "WORLD_SIZE. is not given"),
        ({}, {"leader": "a:1"}, "WORLD_SIZE. is not given"),
        ({"WORLD_SIZE": "2"}, {}, "RANK. is not given"),
        (TORCH, {"rank": "4"}, "from 0 to 3"),
        (TORCH, {"size": "1025"}, "from 1 to 1024"),
        (TORCH, {"leader": "host"}, "HOST:PORT"),
        (TORCH | {"MASTER_PORT": "70000"}, {}, "from 1 to 65535"),
        (TORCH | {"MASTER_ADDR": ""}, {}, "host of rank 0 is not given"),
    ],
)
def test_half_a_job_is_refused_and_never_tried_alone(environ, flags, words):
    with pytest.raises(SettingError, match=words):
        job(environ, **flags)
