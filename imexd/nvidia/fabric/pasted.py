"""Judge what people paste: part of a report, or the output of many hosts at once."""

import re
from collections import defaultdict
from dataclasses import replace

from imexd.common.problem import ImexdError, Problem
from imexd.common.settings import MAX_SLOTS
from imexd.common.text import counted, listed, one_line
from imexd.nvidia.fabric import excerpt
from imexd.nvidia.fabric.parse import TOOL_ERRORS, lines_of, parse, too_large
from imexd.nvidia.fabric.verdict import UUID, Reading, Verdict, failed, judge_report

_HOST = r"[\w.@-]{1,253}"
_PREFIXED = re.compile(rf"({_HOST}):(?:\s+(.*))?")  # pdsh, clush and `srun --label`
_COMPLAINT = re.compile(rf"(?:pdsh@{_HOST}|clush|srun: error): ({_HOST}): (.*)")
_ANSIBLE_HEADING = re.compile(rf"({_HOST}) \| (?:CHANGED|SUCCESS|FAILED|UNREACHABLE)\b.*")
_RULE = re.compile("-{10,}")  # above and below the hosts, from dshbak and `clush -b`
_LINE_NUMBER = re.compile(r"(\d{1,7})[:-]\s")  # from `grep -n`
_NOT_HOSTS = (*excerpt.KEYS, "warning", "error")
_FROM_SMI = re.compile(
    rf"(fabric|cliqueid|clusteruuid|state)\b|<fabric>|[\w\[/\] ,]{{0,60}}{UUID.pattern}"
    rf"|(Completed|In Progress|\[N/A\]) *,|{'|'.join(TOOL_ERRORS)}",
    re.IGNORECASE,
)
_CTL_NODE = re.compile(r"Node #\d+ +[-*] +(\S{1,253})[ *]+- ([A-Z_]{1,40})")
_SPLIT = Problem(
    "fabric-split",
    "these hosts are not all in one clique",
    "run a job only on hosts of one clique, or put them in one NVLink partition",
)
_WORST_FIRST = (Verdict.ERROR, Verdict.PENDING, Verdict.FABRIC, Verdict.NO_FABRIC)


def judge_hosts(data: bytes) -> dict[str, Reading]:
    """A reading for each host, or one under "" if none is named."""
    try:
        lines = _without_line_numbers(lines_of(data))
        hosts = _by_heading(lines) or _by_prefix(lines)
    except ImexdError as error:
        return {"": failed(error.problem)}
    one_gpu = any(re.search(r"nvidia-smi .{0,80}(-i ?\d|--id=)", line) for line in lines[:5])
    return {one_line(host, 253): _judge(said, one_gpu) for host, said in sorted(hosts.items())} or {
        "": _judge(lines, one_gpu)
    }


def overall(hosts: dict[str, Reading]) -> Reading:
    """The worst verdict, and the clique if every host is in it."""
    if len(hosts) == 1:
        return next(iter(hosts.values()))
    worst = min(hosts.values(), key=lambda reading: _WORST_FIRST.index(reading.verdict))
    groups = defaultdict(list)
    for host, reading in hosts.items():
        groups[f"in clique {reading.clique}" if reading.clique else reading.verdict].append(host)
    cause = "; ".join(
        f"{listed(names) if groups.keys() - {what} else counted(len(names), 'host')}: {what}"
        for what, names in sorted(groups.items(), key=lambda group: len(group[1]))
    )
    return Reading(
        worst.verdict,
        replace(worst.finding, cause=cause),
        worst.clique if len(groups) == 1 else None,
        tuple({**gpu, "host": host} for host, reading in hosts.items() for gpu in reading.gpus),
        warning=_SPLIT if worst.clique and len(groups) > 1 else None,
    )


def _judge(lines: list[str], one_gpu: bool) -> Reading:
    if one_gpu:  # its header still counts all of the node's GPUs
        lines = [line for line in lines if not line.startswith("Attached GPUs")]
    try:
        try:
            return judge_report(parse(lines))
        except ImexdError as error:
            if error.problem.code == "smi-output" and (reading := excerpt.judge(lines)):
                return reading
            raise
    except ImexdError as error:
        return failed(_explain_ctl_table(lines) or error.problem)


def _explain_ctl_table(lines: list[str]) -> Problem | None:
    states = [found.groups() for line in lines if (found := _CTL_NODE.match(line))]
    if not states:
        return None
    unready = [f"{address} is {state}" for address, state in states if state != "READY"]
    return Problem(
        "smi-output",
        "this is the table of `nvidia-imex-ctl -N`, which shows IMEX's links but not the GPUs' "
        f"fabric. In it, {listed(unready) or 'every node is READY'}",
        "run `imexd observe --once` on that node, which explains both; or paste `nvidia-smi -q`",
    )


def _without_line_numbers(lines: list[str]) -> list[str]:
    numbers = [
        found[1] for line in lines if (found := _LINE_NUMBER.match(line)) and "," not in line
    ]
    if len(numbers) < 2 or len(set(numbers)) < len(numbers):  # those are srun's task numbers
        return lines
    return [_LINE_NUMBER.sub("", line, 1).lstrip() if line[0].isdigit() else line for line in lines]


def _lines_for(host: str, hosts: dict[str, list[str]]) -> list[str]:
    if host not in hosts and len(hosts) == MAX_SLOTS:
        raise too_large(f"{MAX_SLOTS} hosts")
    return hosts.setdefault(host, [])


def _by_heading(lines: list[str]) -> dict[str, list[str]]:
    hosts: dict[str, list[str]] = {}
    current: list[str] = []
    ruled = [False, *(bool(_RULE.fullmatch(line)) for line in lines), False]
    named_at = -3
    for n, line in enumerate(lines):
        if heading := _ANSIBLE_HEADING.fullmatch(line):
            current = _lines_for(heading[1], hosts)
        elif ruled[n] and ruled[n + 2] and n > named_at + 2:
            current, named_at = _lines_for(line, hosts), n
        elif complaint := _COMPLAINT.fullmatch(line):
            _lines_for(complaint[1], hosts).append(complaint[2])
        elif not ruled[n + 1]:
            current.append(line)
    headed = named_at >= 0 or any(map(_ANSIBLE_HEADING.fullmatch, lines))
    return hosts if headed else {}


def _by_prefix(lines: list[str]) -> dict[str, list[str]]:
    matches = (_COMPLAINT.fullmatch(line) or _PREFIXED.fullmatch(line) for line in lines)
    pairs = [(m[1], m[2]) for m in matches if m and m[2] and m[1].lower() not in _NOT_HOSTS]
    hosts: dict[str, list[str]] = {}
    # "Summary: Healthy" looks like a host's line too.
    if any(_FROM_SMI.match(rest) for _, rest in pairs):
        for host, rest in pairs:
            _lines_for(host, hosts).append(rest)
    return hosts
