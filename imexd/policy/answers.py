"""What IMEX has answered to `nvidia-imex-ctl -q`, and whose fault it is when it does not.

A missing answer can mean a hung IMEX, a broken ctl or a machine that is short of CPU. So while
one is missing, the watcher makes a `SilenceCheck` every few seconds.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from imexd.common.problem import Problem
from imexd.nvidia.imex import ctl
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.policy.seen import Seen


class Inspection(NamedTuple):
    """What the kernel says of IMEX's process."""

    listener: str  # who has the command port: "ours", "another", "nobody" or "unknown"
    stopped: bool  # as by SIGSTOP
    cpu_wait: float | None  # the seconds for which it has wanted a CPU and had none, in all


class SilenceCheck(NamedTuple):
    """Four observations, made in this order."""

    before: Inspection
    closed_port: Answer  # of ctl pointed at a port where nobody listens, to see whether it works
    retry: Answer  # of one more short query
    after: Inspection


@dataclass(eq=False, repr=False)
class Silence:
    """An unbroken time in which IMEX has not answered, and nothing else was to blame."""

    since: float
    until: float  # when a query last ended without an answer, or IMEX was last seen stopped
    first_cpu_wait: Seen[float] | None = None
    blamed_at: float = -math.inf  # when a check last showed that the fault is IMEX's own


@dataclass(eq=False, repr=False)
class Answers:
    """Of one life of IMEX."""

    latest: Seen[str] | None = None  # the state that IMEX gave; None once a query has failed
    last_state: str = ""  # the same, but kept while only ctl is at fault, and across supervisors
    state_since: float = 0
    waiting_since: float | None = None  # when the oldest query without an answer was made
    trouble: Problem | None = None  # why the lack of an answer says nothing about IMEX
    silence: Silence | None = None

    def note_query(self, now: float) -> None:
        if self.waiting_since is None:
            self.waiting_since, self.silence = now, Silence(now, now)

    def take(self, answer: Answer, now: float) -> None:
        """A query has ended."""
        if answer.outcome is Outcome.STATE:
            if answer.state != self.last_state:
                self.last_state, self.state_since = answer.state, now
            self.latest = Seen(answer.state, now)
            self.waiting_since = self.trouble = self.silence = None
            return
        self.latest = None
        if answer.outcome is Outcome.REFUSED:
            self.last_state = ""
            if self.trouble != ctl.SHORT_OF_CPU:  # only a check can tell that this is over
                self.trouble = None
        if answer.problem:
            self.trouble, self.waiting_since, self.silence = answer.problem, None, None
        elif self.silence:
            self.silence.until = now

    def take_check(self, check: SilenceCheck, began_at: float, now: float) -> None:
        if check.retry.outcome is Outcome.STATE:  # only the long query was stuck
            self.take(check.retry, now)
            return
        if not (silence := self.silence) or began_at < silence.since:
            return
        self.latest = None
        if check.before.stopped and check.after.stopped:  # this needs no working ctl
            cannot_ask = _ctl_trouble(check) or check.retry.outcome is Outcome.REFUSED
            if silence.blamed_at == -math.inf and cannot_ask:
                silence.since = began_at  # until now, ctl or a firewall may have been the cause
            self.last_state, self.trouble = "", None
            silence.until = silence.blamed_at = now
            return
        before = None if check.before.cpu_wait is None else Seen(check.before.cpu_wait, began_at)
        silence.first_cpu_wait = silence.first_cpu_wait or before
        starved = _was_starved(silence.first_cpu_wait, check.after.cpu_wait, now)
        ctl_trouble = _ctl_trouble(check)
        self.trouble = ctl_trouble or (ctl.SHORT_OF_CPU if starved else None)
        if not ctl_trouble:
            self.last_state = ""
        # Refused although IMEX listens: something in between, such as a firewall, is at fault.
        turned_away = check.retry.outcome is Outcome.REFUSED and check.after.listener != "nobody"
        if self.trouble or turned_away:
            self.restart_silence(now)
        elif starved is False and _was_starved(before, check.after.cpu_wait, now) is False:
            silence.blamed_at = now

    def restart_silence(self, now: float) -> None:
        """The time so far proves nothing against IMEX."""
        if self.silence:
            self.silence = Silence(now, now)


def _ctl_trouble(check: SilenceCheck) -> Problem | None:
    if problem := check.closed_port.problem or check.retry.problem:
        return problem
    if check.closed_port.outcome is not Outcome.REFUSED:
        return ctl.broken("does not finish in time, even with no daemon to wait for")
    return None


def _was_starved(first: Seen[float] | None, cpu_wait: float | None, now: float) -> bool | None:
    """Whether IMEX has waited for a CPU most of the time since `first`. None if that is unknown."""
    if not first or cpu_wait is None or cpu_wait < first.value:
        return None
    return 2 * (cpu_wait - first.value) > max(now - first.at, 1)
