"""Drive the policy by hand, on a clock that is only a number."""

import json

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.fabric.verdict import given
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.imex.links import LinkReading
from imexd.peers.model import Member, Roster, View
from imexd.policy import describe, memory
from imexd.policy.answers import Inspection, SilenceCheck
from imexd.policy.decide import decide, questions
from imexd.policy.events import node, running, runs
from imexd.policy.state import Call, Launch, Preparation, Question, State

READY = Answer(Outcome.STATE, "READY")
REFUSED, SILENCE = Answer(Outcome.REFUSED), Answer(Outcome.TIMED_OUT)
CRASH = Problem("imex-exited", "it crashed", "look")
LAUNCH = Launch("imex.cfg", "check.cfg", 50005, {"nodes": "s0\n"}, {}, [], {}, "")
LISTENING = Inspection("ours", stopped=False, cpu_wait=1.0)
DEADLOCK = SilenceCheck(LISTENING, REFUSED, SILENCE, LISTENING)
REPLIES = {
    Question.FABRIC: node.FabricRead,
    Question.JOBS: running.JobsRead,
    Question.VERSION: node.VersionRead,
    Question.STATE: running.StateRead,
    Question.SILENCE: running.SilenceChecked,
    Question.LINKS: running.LinksRead,
    Question.GIVEN_FILE: runs.GivenFileSeen,
    Question.LAUNCH: runs.Prepared,
}


def roster(peers=0, subnet=1, serving=True, nodes=18, addressing="names"):
    members = tuple(Member(n, f"n{n}", f"127.{subnet}.0.{n}", serving) for n in range(1, peers + 1))
    names = tuple(f"s{n}" for n in range(nodes))
    return Roster("c", addressing, names, Member(0, "me", "127.0.0.9"), members)


class Node:
    """One whose IMEX was started at 0, and READY at 1. With `file`, its nodes file is given."""

    def __init__(self, peers=0, serving=True, file="", **settings):
        self.state = State(Settings(**settings), version="580.1", configured_nodes_file=file)
        self.answer(0, Question.FABRIC, given("c"))
        members = roster(peers, serving=serving, addressing="given" if file else "names")
        self.view(0, members, given_signature="1" * bool(file))
        self.start(0)
        self.hear(1, READY)

    def at(self, now, *happened, late=False):
        for event in (node.Woke(now, now, late), *happened):
            event.apply(self.state)
        return decide(self.state)

    def ask(self, now, question):
        self.at(now, node.Asked(call := Call(question, now)))
        return call

    def answer(self, now, question, found, took=0):
        return self.at(now, REPLIES[question](self.ask(now - took, question), found))

    def view(self, now, *found, **more):
        return self.at(now, node.ViewChanged(View(*found, **more), self.state.given_file))

    def start(self, now):
        launch = LAUNCH._replace(given_nodes_file=self.state.given_file)
        self.answer(now, Question.LAUNCH, Preparation(self.state.roster, launch, (), [], {}))
        return self.at(now, runs.Started())

    def hear(self, now, answer, took=0):
        return self.answer(now, Question.STATE, answer, took)

    def check(self, now, check=DEADLOCK, took=0):
        return self.answer(now, Question.SILENCE, check, took)

    def end(self, now):
        return self.at(now, runs.RunSeen(self.state.last_run, ended=CRASH))

    def read_links(self, now, connected):
        """IMEX has just answered READY too."""
        self.hear(now, READY)
        found = {n: LinkReading("CONNECTED" if n <= connected else "INVALID") for n in range(18)}
        return self.answer(now, Question.LINKS, found)

    def replace_supervisor(self, now):
        record, old = json.loads(json.dumps(memory.record(self.state))), self.state
        self.state = State(old.settings, now, configured_nodes_file=old.configured_nodes_file)
        memory.adopt(self.state, record)
        return self.at(now)

    def due(self, question):
        return questions(self.state, decide(self.state).stop).get(question)

    def report(self):
        """The status, with all that the loop does to the state when it makes one."""
        state, decision = self.state, decide(self.state)
        warned = describe.warnings(state, decision)
        status = describe.status(state, decision, warned, "me", 1)
        faults = describe.faults(state, decision, warned)
        node.Judged(decision.ready, status["usable"], faults).apply(state)
        return status

    def blockers(self):
        return [each["code"] for each in self.report()["blockers"]]
