"""Reports grow old while anybody is paused, and a paused holder blames nobody. No processes."""

import signal
from types import SimpleNamespace

import pytest

from imexd.holder import probe
from imexd.holder.child import SupervisorChild
from imexd.holder.holder import Holder

GREEN = {
    "is": "report",
    "public.about": "none",
    "public.ready": "1",
    "public.passing": "liveness startup readiness check",
}


class Rig:
    """A holder on a clock that the test moves. This object is also its folder and supervisor."""

    trusted, unsent, trouble = True, b"", ""

    def __init__(self, *, own_child=False):
        self.now, self.signals, self.ready_for = 1000.0, [], 0
        self.holder = Holder(self, SupervisorChild() if own_child else None)
        if own_child:
            self.holder.child.process = SimpleNamespace(send=self.signals.append, close=lambda: 0)
            self.holder.supervisor, self.holder.heard_at = self, self.now
        self.say({"is": "attach", "ready_file": ""})

    def put_right(self, ready_for):
        self.ready_for = ready_for

    def send(self, message):
        """Nobody reads the holder's answers."""

    def say(self, message):
        self.holder.take(self, message, self.now)
        self.holder.settle(self.now)

    def report(self, valid_for=None):
        """Without `valid_for`, it is a report of imexd 0.2."""
        self.say(GREEN | ({"public.valid_until": str(self.now + valid_for)} if valid_for else {}))

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.holder.settle(self.now) + 0.001)
        self.holder.settle(self.now)

    def passes(self, kind):
        return probe.judge(kind, self.holder._peek(self.now))[0]

    @property
    def green(self):
        self.holder.settle(self.now)
        assert self.passes("readiness") == bool(self.ready_for), "the probe and `ready` disagree"
        return bool(self.ready_for)


def test_a_report_is_green_until_its_time_and_only_a_new_one_extends_that():
    rig = Rig()
    rig.report(valid_for=6)
    rig.run(5)
    rig.say({"is": "beat"})
    assert (rig.green, rig.ready_for) == (True, 1)
    rig.run(1.1)
    assert (rig.green, rig.passes("liveness"), rig.passes("startup")) == (False, True, True)
    assert "out of date" in probe.absence(rig.holder._peek(rig.now))[0]
    rig.report(valid_for=6)
    assert rig.green


@pytest.mark.parametrize(("valid_for", "pause"), [(6, 7), (6, 3600), (None, 18)])
def test_a_pause_of_the_holder_ages_the_report_and_is_not_held_against_the_supervisor(
    valid_for, pause
):
    rig = Rig(own_child=True)
    rig.report(valid_for)
    rig.now += pause
    assert not rig.green
    rig.run(16)
    assert (rig.green, rig.signals) == (False, [])
    rig.run(2)
    assert signal.SIGKILL in rig.signals


def test_a_pause_of_a_holder_of_its_own_does_not_fail_liveness():
    rig = Rig()
    rig.report(valid_for=6)
    rig.now += 60
    assert (rig.green, rig.passes("liveness")) == (False, True)
    rig.run(18)
    assert not rig.passes("liveness")


def test_beats_keep_an_undated_report_green_unless_they_have_waited_in_the_socket():
    rig = Rig()
    rig.report()
    for _ in range(20):
        rig.run(2)
        rig.say({"is": "beat"})
    assert rig.green
    rig.now += 60
    for _ in range(3):
        rig.holder.take(rig, {"is": "beat"}, rig.now)
    assert not rig.green
    rig.run(2)
    rig.say({"is": "beat"})
    assert rig.green


@pytest.mark.parametrize(
    ("parts", "fix"),
    [({"cause": "a. Fix: b", "fix": "c"}, "c"), ({}, "")],
    ids=["in parts", "as imexd 0.2 sends them"],
)
def test_the_probe_repeats_a_supervisors_last_words(parts, fix):
    rig = Rig(own_child=True)
    rig.say({"is": "quit", "status": "", "why": "a. Fix: b" + ". Fix: c" * bool(parts), **parts})
    rig.holder.lose_supervisor()
    rig.holder.child_ended(2, rig.now)

    cause = "the last supervisor exited with status 2: a. Fix: b"
    assert probe.absence(rig.holder._peek(rig.now)) == (cause, fix)
