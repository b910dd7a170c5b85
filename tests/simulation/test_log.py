"""What a supervisor logs when several things have happened before its next turn."""

import pytest
from structlog.testing import CapturingLogger

from imexd.watch import narrator

STOP_TIMEOUT = 5


@pytest.fixture
def logged(monkeypatch):
    monkeypatch.setattr(narrator, "log", log := CapturingLogger())
    return lambda: [call.args[0] for call in log.calls]


@pytest.fixture
def pod(logged, formed):
    return formed("file", size=1).pods()[0]


def sleep_through_the_end_of_imex(pod):
    pod.supervisor.frozen = True
    pod.rack.clock.run(2)
    assert not pod.imex
    pod.supervisor.thaw()


def test_a_kill_is_logged_though_imex_is_gone_when_the_supervisor_hears_of_it(pod, logged):
    clock = pod.rack.clock
    pod.imex.hang()
    pod.terminate()
    clock.run(STOP_TIMEOUT - 1)

    sleep_through_the_end_of_imex(pod)
    clock.run(1)
    assert logged().count("nvidia-imex did not stop in time and was killed") == 1


def test_a_start_is_logged_though_imex_is_gone_when_the_supervisor_hears_of_it(pod, logged):
    clock, supervisor = pod.rack.clock, pod.supervisor
    pod.node.crashes = True
    pod.imex.end(1)
    while supervisor.core.state.last_run == 1:
        clock.run(0.0005)

    sleep_through_the_end_of_imex(pod)
    clock.run(0.1)
    assert logged().count("nvidia-imex started") == 2
