"""From the GPUs' Fabric blocks to one verdict on the node."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from imexd.common.problem import ImexdError, Problem
from imexd.common.records import Json
from imexd.common.text import counted, decode, describe_exit, listed, one_line
from imexd.nvidia.fabric import health
from imexd.nvidia.fabric.parse import Gpu, Report, is_absent, lines_of, parse, tool_error

OUTPUT_LIMIT = 8 * 2**20

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
ERROR_TEXT = re.compile("lost|error|reset|unknown|fail|insufficient", re.IGNORECASE)
_CORRUPT_INFOROM = 14  # this exit status comes after a complete, valid report
_EXIT_MEANINGS = {6: "No devices", 9: "driver not loaded", 18: "driver/library mismatch"}
_FABRIC_MANAGER = "check the fabric manager (on NVL72: NMX-C on the switch trays)"


class Verdict(StrEnum):
    FABRIC = "fabric"
    NO_FABRIC = "no-fabric"
    PENDING = "pending"
    ERROR = "error"


@dataclass(frozen=True)
class Reading:
    verdict: Verdict
    finding: Problem  # the reason; only a pending or failed reading has a fix
    clique: str | None = None
    gpus: tuple[Json, ...] = ()
    tray: int | None = None
    driver: str = ""
    warning: Problem | None = None  # the gravest fault despite a good verdict; it may block jobs
    in_use: bool | None = None  # whether a job is on the GPUs; None if the report does not say

    def as_json(self) -> Json:
        return {
            "verdict": self.verdict.value,
            "clique": self.clique,
            "reason": self.finding.cause,
            "fix": self.finding.fix,
            "gpus": list(self.gpus),
        }


class _Finding(NamedTuple):
    verdict: Verdict | None  # None: it reports no fabric state, so it is left out
    detail: str  # the clique, or what is wrong


def failed(problem: Problem) -> Reading:
    return Reading(Verdict.ERROR, replace(problem, blocks=True))


def given(clique: str) -> Reading:
    if clique:
        return Reading(Verdict.FABRIC, Problem("fabric", f"CLIQUE_ID is {clique}"), clique)
    return Reading(Verdict.NO_FABRIC, Problem("no-fabric", "CLIQUE_ID is empty"))


def require_fabric(reading: Reading, because: str) -> Reading:
    """For a node that must have a fabric: a reading without one is an error."""
    if reading.verdict is not Verdict.NO_FABRIC:
        return reading
    problem = Problem(
        "fabric-lost",
        f"this node has no fabric ({reading.finding.cause}), but {because}",
        "check the NVLink switches and dmesg, then reset the GPUs",
        blocks=True,
    )
    return replace(reading, verdict=Verdict.ERROR, finding=problem, warning=None)


def as_expected(reading: Reading, expect_fabric: bool) -> Reading:
    return require_fabric(reading, "IMEXD_EXPECT_FABRIC is set") if expect_fabric else reading


def judge(output: bytes) -> Reading:
    try:
        return judge_report(parse(lines_of(output)))
    except ImexdError as error:
        return failed(error.problem)


def judge_call(status: int, output: bytes) -> Reading:
    """Judge a finished call of nvidia-smi by its exit status and output."""
    if status in (0, _CORRUPT_INFOROM):
        return judge(output)
    said = "" if b"<nvidia_smi_log" in output else decode(output).strip().partition("\n")[0]
    detail = said or _EXIT_MEANINGS.get(status, "no message")
    return failed(tool_error(f"{detail} (it {describe_exit(status)})").problem)


def judge_report(report: Report) -> Reading:
    findings = [(gpu, _judge_gpu(gpu)) for gpu in report.gpus]
    verdict, finding, clique = _combine(findings)
    trays = {gpu.tray for gpu in report.gpus}
    tray = trays.pop() if len(trays) == 1 else ""
    is_good = verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)
    return Reading(
        verdict,
        replace(finding, blocks=not is_good),
        clique,
        tuple(_describe(gpu, found) for gpu, found in findings),
        int(tray) if re.fullmatch("[0-9]{1,4}", tray) else None,
        one_line(report.driver, 40).partition(" ")[0],
        health.gravest_problem(report.gpus) if is_good else None,
        health.in_use(report.gpus),
    )


def _judge_gpu(gpu: Gpu) -> _Finding:
    state, status = gpu.fabric.get("state", "N/A"), gpu.fabric.get("status", "")
    clique_id, uuid = gpu.fabric.get("cliqueid"), gpu.fabric.get("clusteruuid")
    if not state or ERROR_TEXT.search(state):
        return _Finding(Verdict.ERROR, f"fabric State {state!r}")
    if uuid is not None and not is_absent(uuid) and not UUID.fullmatch(uuid.lower()):
        return _Finding(Verdict.ERROR, f"ClusterUUID {uuid!r}")
    if state.lower() != "completed":
        if ERROR_TEXT.search(status):
            return _Finding(Verdict.ERROR, f"fabric Status {status!r}")
        return _Finding(None if is_absent(state) else Verdict.PENDING, state)
    if status.lower() != "success":
        return _Finding(Verdict.ERROR, f"fabric Status {status!r}")
    return _judge_ids(clique_id, uuid)


def _judge_ids(clique_id: str | None, uuid: str | None) -> _Finding:
    if uuid is None and clique_id is not None:
        return _Finding(Verdict.ERROR, "a CliqueId but no ClusterUUID")
    if uuid is None or is_absent(uuid) or not uuid.strip("0-"):
        return _Finding(Verdict.NO_FABRIC, "no cluster")
    if not re.fullmatch("[0-9]{1,10}", clique_id or ""):
        return _Finding(Verdict.ERROR, f"CliqueId {clique_id!r}")
    return _Finding(Verdict.FABRIC, f"{uuid.lower()}.{int(clique_id or 0)}")


def _combine(findings: list[tuple[Gpu, _Finding]]) -> tuple[Verdict, Problem, str | None]:
    voting = [(gpu, found) for gpu, found in findings if found.verdict]
    if not voting:
        return Verdict.NO_FABRIC, Problem("no-fabric", "no GPU reports an NVLink fabric"), None
    if broken := [(gpu, found) for gpu, found in voting if found.verdict is Verdict.ERROR]:
        cause = f"GPU {broken[0][0].id} reports {broken[0][1].detail}"
        fix = f"{_FABRIC_MANAGER} and dmesg, then reset the GPU"
        return Verdict.ERROR, Problem("fabric-failed", cause, fix), None
    if pending := [found for _, found in voting if found.verdict is Verdict.PENDING]:
        cause = f"fabric registration is {pending[0].detail!r} on {counted(len(pending), 'GPU')}"
        fix = f"if this lasts over a few minutes, {_FABRIC_MANAGER}"
        return Verdict.PENDING, Problem("fabric-pending", cause, fix), None
    first_in = {found.detail: gpu.id for gpu, found in reversed(voting)}
    if len(first_in) > 1:
        places = [f"{gpu} is in {clique}" for clique, gpu in first_in.items()]
        cause = f"the GPUs disagree: {listed(places)}"
        fix = "put all GPUs of the node in one NVLink partition, then reset them"
        return Verdict.ERROR, Problem("fabric-split", cause, fix), None
    verdict, clique = voting[0][1]
    if verdict is Verdict.NO_FABRIC:
        cause = "the GPUs have no ClusterUUID, so their NVLink ends at this node"
        return verdict, Problem("no-fabric", cause), None
    cause = f"{counted(len(voting), 'GPU')} in clique {clique}"
    return Verdict.FABRIC, Problem("fabric", cause), clique


def _describe(gpu: Gpu, found: _Finding) -> Json:
    return {
        "id": one_line(gpu.id, 40),
        "state": one_line(gpu.fabric.get("state", "N/A"), 60),
        "status": one_line(gpu.fabric.get("status", "N/A"), 60),
        "clique": found.detail if found.verdict is Verdict.FABRIC else None,
        "degraded": bool(health.ailments(gpu)),
    }
