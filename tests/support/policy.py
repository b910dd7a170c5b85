"""Drive the policy by hand, on a clock that is only a number."""

import json

from imexd.common.problem import Problem
from imexd.common.settings import Settings
from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.fabric.verdict import given
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.nvidia.imex.links import LinkReading
from imexd.peers.model import Member, Roster, View
from imexd.supervisor.policy import events, memory
from imexd.supervisor.policy.apply import apply
from imexd.supervisor.policy.decide import decide
from imexd.supervisor.policy.events import Question
from imexd.supervisor.policy.launch import Launch
from imexd.supervisor.policy.state import State

READY, SILENCE = Answer(Outcome.STATE, "READY"), Answer(Outcome.NO_ANSWER)
CRASH = Problem("imex-exited", "it crashed", "look")
LAUNCH = Launch("imex.cfg", "check.cfg", 50005, {"nodes": "s0\n"}, {}, [], {}, "")


def roster(peers=0, subnet=1, serving=True, nodes=18):
    members = tuple(Member(n, f"n{n}", f"127.{subnet}.0.{n}", serving) for n in range(1, peers + 1))
    names = tuple(f"s{n}" for n in range(nodes))
    return Roster("c", "names", names, Member(0, "me", "127.0.0.9"), members)


class Node:
    """One whose IMEX was started at 0, and READY at 1."""

    def __init__(self, peers=0, serving=True, **settings):
        self.settings, self.state = Settings(**settings), State(FabricHistory(), version="580.1")
        self.answer(0, Question.FABRIC, events.FabricRead(given("c")))
        self.at(0, events.ViewChanged(View(roster(peers, serving=serving))))
        self.start(0)
        self.hear(1, READY)

    def at(self, now, *happened):
        for event in happened:
            apply(self.state, event, self.settings, now)
        return decide(self.state, self.settings, now)

    def answer(self, now, question, event, took=0):
        self.at(now - took, events.Asked(question))
        return self.at(now, event)

    def start(self, now):
        self.answer(now, Question.LAUNCH, events.Prepared(self.state.roster, LAUNCH, ()))
        return self.at(now, events.Started())

    def hear(self, now, answer, took=0):
        return self.answer(now, Question.STATE, events.Answered(self.state.last_run, answer), took)

    def end(self, now):
        return self.at(now, events.HolderSaid(self.state.last_run, None, False, False, 0, CRASH))

    def read_links(self, now, connected):
        found = {n: LinkReading("CONNECTED" if n <= connected else "INVALID") for n in range(18)}
        return self.answer(now, Question.LINKS, events.LinksRead(self.state.last_run, found))

    def replace_supervisor(self, now):
        record = json.loads(json.dumps(memory.record(self.state)))
        self.state = State(FabricHistory(), watching_since=now)
        memory.adopt(self.state, record, now)
        return self.at(now)
