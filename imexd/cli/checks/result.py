"""The result of one check."""

from typing import NamedTuple

from imexd.common.problem import Problem

PASS, WARN, FAIL = "pass", "warn", "fail"


class Check(NamedTuple):
    name: str
    result: str
    detail: str
    fix: str = ""


def of_problem(name: str, result: str, problem: Problem) -> Check:
    return Check(name, result, problem.cause, problem.fix)
