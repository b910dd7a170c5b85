"""The slot plan and the decision, driven together through a model of the API server.

Each agent sees pods and Leases through its own lagging copies, and its writes can fail before
or after they take effect.
"""

import itertools
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from imexd.nvidia.fabric.history import FabricHistory
from imexd.nvidia.fabric.verdict import failed, given
from imexd.nvidia.imex.ctl import Answer, Outcome
from imexd.peers.model import Candidate
from imexd.peers.pods import slots
from imexd.peers.pods.objects import Lease, Pod
from imexd.problem import Problem
from imexd.settings import Settings
from imexd.supervisor.policy.decide import Action, decide
from imexd.supervisor.policy.state import Node

SLOTS = 3
names = st.sampled_from("abcd")
PROBLEM = Problem("fault", "injected")


@dataclass
class Agent:
    me: slots.Claimant
    pods: dict
    leases: dict
    node: Node = field(
        default_factory=lambda: Node(FabricHistory().after(given("c")), version="580.1")
    )


class Rack(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.counter = 1000.0, itertools.count(1)
        self.pods, self.leases, self.agents = {}, {}, {}
        self.addresses, self.settled_slots, self.ever_joined = {}, {}, set()
        self.lease_lost = False

    @initialize(addressing=st.sampled_from(["names", "ips"]), first=st.lists(names, max_size=3))
    def begin(self, addressing, first):
        self.addressing = addressing
        for name in first:
            self.new_pod(name, same_address=False, overlap=False)

    @property
    def undisturbed(self):
        """Whether there has been room for all, and every slot was remembered."""
        return len(self.ever_joined) <= SLOTS and not self.lease_lost

    def start_agent(self, pod):
        me = slots.Claimant(
            pod.node, pod.uid, pod.address, SLOTS, self.addressing, "p", Candidate("c", 0, True)
        )
        self.agents[pod.node] = Agent(me, dict(self.pods), dict(self.leases))

    @rule(name=names, same_address=st.booleans(), overlap=st.booleans())
    def new_pod(self, name, same_address, overlap):
        self.leave(name, lingers=overlap)
        number = next(self.counter)
        if not same_address or name not in self.addresses:
            self.addresses[name] = f"10.0.{number // 200}.{number % 200 + 1}"
        uid = f"{name}{number}"
        self.pods[uid] = Pod(uid, uid, name, self.addresses[name], number)
        self.ever_joined.add(name)
        self.start_agent(self.pods[uid])

    @rule(name=names, lingers=st.booleans())
    def leave(self, name, lingers):
        if agent := self.agents.pop(name, None):
            pod = self.pods.pop(agent.me.pod_uid)
            if lingers:
                self.pods[pod.uid] = pod._replace(deadline=self.now + 30)

    @rule(name=names)
    def container_restarts(self, name):
        if name in self.agents:
            self.start_agent(self.pods[self.agents[name].me.pod_uid])

    @rule(slot=st.integers(0, SLOTS - 1))
    def lease_is_deleted(self, slot):
        self.lease_lost |= bool(self.leases.pop(slot, None))

    @rule(name=names, fault=st.sampled_from(["crash", "smi", "no-fabric", "ctl"]))
    def local_fault(self, name, fault):
        if not (agent := self.agents.get(name)) or not agent.node.run:
            return
        node = agent.node
        if fault == "crash":
            node.exited(PROBLEM, self.now)
        elif fault == "ctl":
            node.heard(Answer(Outcome.CTL_FAILED, problem=PROBLEM), self.now)
        else:
            node.fabric = node.fabric.after(failed(PROBLEM) if fault == "smi" else given(""))
        self.supervise(agent)

    @rule(
        name=names,
        pods=st.booleans(),
        leases=st.booleans(),
        error=st.sampled_from(["", "", "lost", "unanswered"]),
    )
    def step(self, name, pods, leases, error):
        """With neither copy refreshed, this is a repeated event."""
        if not (agent := self.agents.get(name)):
            return
        self.now += 0.7
        agent.pods = dict(self.pods) if pods else agent.pods
        if leases:
            agent.leases = {
                n: at._replace(version="") for n, at in agent.leases.items()
            } | self.leases
        plan = slots.plan(
            agent.me, agent.pods.values(), agent.leases, agent.node.view.roster, self.now
        )
        agent.node.saw(plan.view, self.now)
        self.supervise(agent)
        if agent.node.run:
            agent.node.heard(Answer(Outcome.STATE, "READY"), self.now)
        if plan.write and error != "lost":
            self.write(agent, plan.write, answered=not error)

    def write(self, agent, write, answered):
        if isinstance(write, slots.SetClaim):
            uid = agent.me.pod_uid
            self.pods[uid] = self.pods[uid]._replace(claim=write.claim)
            agent.pods |= {uid: self.pods[uid]} if answered else {}
        elif write.version == self.leases.get(write.slot, Lease(0, "")).version:
            self.leases[write.slot] = write._replace(version=str(next(self.counter)))
            agent.leases |= {write.slot: self.leases[write.slot]} if answered else {}

    def supervise(self, agent):
        node = agent.node
        while (decision := decide(node, Settings(), self.now)).action:
            if decision.action is Action.START:
                assert not node.run, "a second daemon"
                node.started(node.roster, self.now)
            elif decision.action is Action.STOP:
                self.check_stop(agent, decision.cause)
                node.stopping(decision.cause, decision.reason, self.now)
                node.exited(PROBLEM, self.now)
            else:
                assert decision.action is Action.GIVE_UP
                break

    def check_stop(self, agent, cause):
        launched = agent.node.run.roster
        if cause == "slot-lost":
            rivals = [
                pod.claim for pod in agent.pods.values() if pod.claim and pod.node != agent.me.node
            ]
            assert any(c.slot == launched.me.slot and c.since <= launched.since for c in rivals)
            assert not self.undisturbed
        else:
            assert (cause, self.addressing) == ("nodes-changed", "ips")
            assert set(agent.node.roster.nodes) - set(launched.nodes) or not self.undisturbed

    @invariant()
    def ready_means_ready_and_every_wait_has_a_reason(self):
        for agent in self.agents.values():
            decision = decide(agent.node, Settings(), self.now)
            assert decision.reason.cause
            assert not decision.ready or agent.node.run.answer.state == "READY"

    @invariant()
    def no_roster_has_a_slot_or_an_address_twice(self):
        for roster in filter(None, (agent.node.roster for agent in self.agents.values())):
            assert len({member.slot for member in roster.members}) == len(roster.members)
            assert len(set(roster.nodes)) == len(roster.nodes)

    @rule()
    def everything_settles(self):
        self.now += 31
        for _, name in itertools.product(range(12), list(self.agents)):
            self.step(name, pods=True, leases=True, error="")
        rosters = {name: a.node.roster for name, a in self.agents.items() if a.node.roster}
        assert len(rosters) == min(SLOTS, len(self.agents))
        assert len({(r.nodes, tuple(r.members)) for r in rosters.values()}) <= 1
        for name, roster in rosters.items():
            assert {member.node for member in roster.members} == set(rosters)
            if self.undisturbed:
                assert self.settled_slots.setdefault(name, roster.me.slot) == roster.me.slot

    def teardown(self):
        self.everything_settles()


TestRack = Rack.TestCase
TestRack.settings = settings(max_examples=200, stateful_step_count=50)
