"""When Slurm's hooks may take IMEX away from the jobs on a node.

Replacing the nodes file restarts IMEX, and the epilog stops it. Both end every job that uses it,
so the code that does either takes a proof, and only the functions here build one.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A job in any other state, even one that is new to us, may have processes on its nodes.
_OFF_THE_NODES = "PENDING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT"
_ALLOCATED = "RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"


class Job(NamedTuple):
    """A row of squeue."""

    number: str
    name: str  # such as 7_3. Orders go by name, because a task's number may be its whole array's
    state: str
    started: int
    requeueable: bool
    restarts: int

    @property
    def is_allocated(self) -> bool:
        return self.state in _ALLOCATED


@dataclass(frozen=True)
class NoImex:
    """The holder says that no IMEX runs, and the nodes file asks for none."""


@dataclass(frozen=True)
class NoOtherJob:
    """Slurm's list was read whole, and no job on it but `besides` can be using IMEX."""

    besides: str


@dataclass(frozen=True)
class InUse:
    """No proof: IMEX is left alone for these jobs."""

    jobs: tuple[Job, ...]


def no_imex(imex_pid: str | None, nodes: str) -> NoImex | None:
    """`imex_pid` is "" if the holder has no IMEX, and None if the holder did not answer."""
    return NoImex() if imex_pid == "" and not nodes.strip() else None


def may_replace_nodes(
    number: str, jobs: Sequence[Job], admitted: Container[str] | None
) -> NoOtherJob | InUse:
    """For the prolog of job `number`. `jobs` are all that share a node with it.

    Of jobs that start together, the oldest gets IMEX, so that all their nodes agree. But a younger
    one whose prolog ran first keeps it. `admitted` has the jobs that this node's prolog has let
    start. It is None if that is unknown, and then any of them may have started.
    """
    own = next((job for job in jobs if job.number == number), None)

    def yields(job: Job) -> bool:
        if own is None or admitted is None or job.number in admitted:
            return False
        return (job.started, int(job.number)) > (own.started, int(own.number))

    return may_stop_imex(number, [job for job in jobs if not yields(job)], False)


def may_stop_imex(number: str, jobs: Sequence[Job], unlisted_job: bool) -> NoOtherJob | InUse:
    """For the epilog of job `number`. A job that is COMPLETING may still be saving its state.

    `unlisted_job` says that the GPUs may have a user that Slurm does not know.
    """
    others = tuple(job for job in jobs if job.number != number and job.state not in _OFF_THE_NODES)
    return InUse(others) if others or unlisted_job else NoOtherJob(number)
