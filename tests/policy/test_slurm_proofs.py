"""When Slurm's hooks may take IMEX from the jobs on a node."""

import pytest

from imexd.policy.slurm import (
    InUse,
    Job,
    NoImex,
    NoOtherJob,
    may_replace_nodes,
    may_stop_imex,
    no_imex,
)


def job(number, started=100, state="RUNNING"):
    return Job(str(number), str(number), state, started, True, 0)


def test_no_imex_needs_the_holders_word_and_an_empty_file():
    cases = ("", " \n"), ("", "a\n"), ("7", ""), (None, "")
    assert [no_imex(*case) for case in cases] == [NoImex(), None, None, None]


@pytest.mark.parametrize(
    ("other", "admitted", "yields"),
    [
        (job(10), (), True),
        (job(8), (), False),
        (job(8, started=101), (), True),
        (job(10, started=99), (), False),
        (job(10), ("10",), False),
        (job(10), None, False),
        (job(8, state="COMPLETED"), None, True),
    ],
)
def test_only_a_younger_job_that_has_not_been_let_in_yields(other, admitted, yields):
    answer = may_replace_nodes("9", [other, job(9)], admitted)
    assert answer == (NoOtherJob("9") if yields else InUse((other,)))


def test_a_job_that_slurm_does_not_list_takes_imex_from_nobody():
    assert may_replace_nodes("9", [job(10)], ()) == InUse((job(10),))


def test_an_epilog_leaves_imex_for_a_job_in_any_doubtful_state_and_for_an_unlisted_one():
    ending, new = job(1, state="COMPLETING"), job(2, state="NEW_STATE")
    assert may_stop_imex("9", [ending, new, job(9)], False) == InUse((ending, new))
    assert may_stop_imex("9", [job(9)], True) == InUse(())
    assert may_stop_imex("9", [job(9), job(3, state="PENDING")], False) == NoOtherJob("9")
