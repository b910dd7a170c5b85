"""Explain what the ranks found, by as few nodes as possible. No I/O."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.common.text import listed


class Fault(NamedTuple):
    call: str
    error: str  # CUDA's number and name, such as "800 NOT_PERMITTED", or a key of _MEANINGS


@dataclass
class Findings:
    """What one rank found in one attempt."""

    rank: int
    node: str
    clique: str | None = None
    has_no_fabric: bool = False
    channels: str = ""
    fabric_problem: Problem | None = None  # from nvidia-smi
    fault: Fault | None = None  # while it exported or released its own buffers
    imports: dict[int, Fault] = field(default_factory=dict)  # failures, by the exporter's rank
    left: bool = False  # it stopped answering


class _Failure(NamedTuple):
    importer: Findings
    exporter: Findings
    fault: Fault

    @property
    def nodes(self) -> set[str]:
        return {self.importer.node, self.exporter.node}


_WRONG_BYTES = Fault("cuMemcpyDtoH", "wrong-bytes")
_CHANNEL_FIX = (
    "give every rank the same IMEX channel: on bare metal set IMEXD_CHANNELS=0; in a pod use a "
    "ComputeDomain's claim or the device plugin's imex.channelIDs (docs/running-jobs.md)"
)
_BUSY = (
    "gpu-busy",
    "a GPU is full or taken by another process, which is no fault of the rack",
    "see who uses it with `nvidia-smi`, and run one rank a node, before the job's own processes",
)
_UNREGISTERED = (
    "fabric-pending",
    "the GPUs are not registered with the NVLink fabric",
    "run `imexd fabric` there; if this lasts, check the fabric manager (on NVL72: NMX-C)",
)
_NO_GPU_FIX = "run it with the job's GPUs: a nvidia.com/gpu limit in a pod, or --gpus under Slurm"
_XID_FIX = "look for Xid errors in dmesg, and run `imexd status` there"
# By the first word of an error: the code, what it means, and the fix.
_MEANINGS = {
    "no-bindings": (
        "cuda-missing",
        "NVIDIA's cuda-bindings are not installed",
        "install the extra: pip install 'imexd[cuda]'. The image and the packages have it",
    ),
    "no-driver": ("cuda-missing", "NVIDIA's driver library libcuda.so.1 is not there", _NO_GPU_FIX),
    "100": ("cuda-missing", "CUDA sees no GPU", _NO_GPU_FIX),
    "2": _BUSY,
    "46": _BUSY,
    "800": ("channel-missing", "the job has no IMEX channel that it may use", _CHANNEL_FIX),
    "801": (
        "imex-not-running",
        "no IMEX is ready, or the GPUs cannot share memory between nodes",
        "run `imexd status` there, or `imexd observe --once` if something else runs IMEX",
    ),
    "802": _UNREGISTERED,
    "919": _UNREGISTERED,
    "hang": ("cuda-hang", "CUDA did not answer in time", _XID_FIX),
    "wrong-bytes": (
        "wrong-bytes",
        "shared memory does not hold the bytes that were written to it",
        "drain the node, look for Xid and NVLink errors in dmesg, and report it to your vendor",
    ),
}
_IMPORT_MEANINGS = _MEANINGS | {
    "400": (
        "import-failed",
        "memory cannot be shared, most likely because IMEX has no link",
        "run `imexd domain` to see the links, or `imexd observe --once` on the node",
    ),
    "800": ("channel-differs", "the ranks do not have the same IMEX channel", _CHANNEL_FIX),
}
_OTHER = ("cuda-failed", "CUDA failed", _XID_FIX)
# Waiting cures none of these, or they must not be forgotten if the next attempt passes.
FINAL = {
    "cuda-missing",
    "channel-missing",
    "channel-differs",
    "clique-split",
    "no-fabric",
    "wrong-bytes",
    "cuda-hang",
}


def never_came(ranks: list[int], why: str = "never came") -> Problem:
    names = [f"rank {rank}" for rank in ranks]
    fix = (
        "start `imexd verify` on every node of the job, as srun does; check that each can reach "
        "rank 0, or name its address with --leader; or raise --timeout"
    )
    return Problem("rank-missing", f"{listed(names)} {why}", fix, tuple(names))


def explain(ranks: list[Findings], size: int) -> list[Problem]:
    absent = sorted(set(range(size)) - {each.rank for each in ranks})
    own = {each.rank: problem for each in ranks if (problem := _own_problem(each))}
    rest = {each.rank: each for each in ranks if each.rank not in own}
    outsiders = _outside_the_clique([each for each in ranks if each.clique])
    rest = {rank: each for rank, each in rest.items() if rank not in outsiders}
    found = [*own.values(), *outsiders.values(), *_import_problems(rest)]
    return [never_came(absent)] * bool(absent) + _merged(found)


def _own_problem(rank: Findings) -> Problem | None:
    """A problem that needs no other rank to explain it."""
    if rank.left:
        problem = never_came([rank.rank], "stopped answering")
    elif rank.fabric_problem:
        problem = rank.fabric_problem
    elif rank.fault:
        problem = _problem_of(rank.fault, _MEANINGS)
        if problem.code == "channel-missing":
            there = f"/dev/nvidia-caps-imex-channels has {rank.channels or 'none'}"
            problem = replace(problem, cause=f"{problem.cause}; {there}")
    elif rank.has_no_fabric and any(f.error.startswith("400") for f in rank.imports.values()):
        cause = "the GPUs are in no NVLink clique, so they cannot share memory between nodes"
        problem = Problem("no-fabric", cause, "run `imexd fabric` there")
    else:
        return None
    return replace(problem, nodes=(rank.node,))


def _outside_the_clique(ranks: list[Findings]) -> dict[int, Problem]:
    usual = next(iter(Counter(each.clique for each in ranks).most_common(1)), (None,))[0]
    fix = "keep a job in one clique: select on nvidia.com/gpu.clique, or use Slurm's topology/block"
    return {
        each.rank: Problem(
            "clique-split",
            f"the GPUs are in clique {each.clique}, but the rest of the job is in {usual}",
            fix,
            (each.node,),
        )
        for each in ranks
        if each.clique != usual
    }


def _import_problems(ranks: dict[int, Findings]) -> list[Problem]:
    """Blame the nodes that fail with the most others, until every failure has been explained."""
    failures = [
        _Failure(importer, ranks[exporter], fault)
        for importer in ranks.values()
        for exporter, fault in importer.imports.items()
        if exporter in ranks
    ]
    problems = []
    while failures:
        involving = defaultdict(list)
        for failure in failures:
            for node in failure.nodes:
                involving[node].append(failure)
        scores = {node: _suspicion(node, its) for node, its in involving.items()}
        most = max(scores.values())
        blamed = [node for node in sorted(scores) if scores[node] == most]
        examples: dict[Fault, _Failure] = {}  # so that nodes with the same fault share a line
        for node in blamed:
            counts = Counter(failure.fault for failure in involving[node])
            # A commoner fault must not hide wrong bytes.
            worst = max(involving[node], key=lambda f: (f.fault == _WRONG_BYTES, counts[f.fault]))
            problem = _describe(examples.setdefault(worst.fault, worst))
            problems.append(replace(problem, nodes=(node,)))
        failures = [failure for failure in failures if failure.nodes.isdisjoint(blamed)]
    return problems


def _suspicion(node: str, failures: list[_Failure]) -> tuple[int, bool]:
    """How many nodes it fails with. In a tie, the side on which CUDA hangs is the likelier one."""
    partners = {other for failure in failures for other in failure.nodes} - {node}
    return len(partners), any(f.importer.node == node and f.fault.error == "hang" for f in failures)


def _describe(failure: _Failure) -> Problem:
    importer, exporter, fault = failure
    problem = _problem_of(fault, _IMPORT_MEANINGS)
    cause = f"{problem.cause}, as when {importer.node} read from {exporter.node}"
    if problem.code == "channel-differs":
        cause += f": they have {importer.channels or 'none'} and {exporter.channels or 'none'}"
    return replace(problem, cause=cause)


def _problem_of(fault: Fault, meanings: dict[str, tuple[str, str, str]]) -> Problem:
    word = fault.error.partition(" ")[0]
    code, meaning, fix = meanings.get(word, _OTHER)
    is_ours = word in meanings and not word.isdecimal() and word != "hang"
    return Problem(code, meaning if is_ours else f"{meaning} ({fault.call}: {fault.error})", fix)


def _merged(problems: list[Problem]) -> list[Problem]:
    nodes: dict[Problem, dict[str, None]] = defaultdict(dict)
    for problem in problems:
        nodes[replace(problem, nodes=(), blocks=True)] |= dict.fromkeys(problem.nodes)
    return [replace(problem, nodes=tuple(names)) for problem, names in nodes.items()]
