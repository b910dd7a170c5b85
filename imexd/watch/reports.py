"""Hand each status to the holder, which answers the probes with it."""

import json
import math

from imexd.common.pacing import on_tick
from imexd.common.records import compact
from imexd.common.text import listed
from imexd.holder import wire
from imexd.nvidia.imex.links import Link
from imexd.policy import memory
from imexd.policy.decide import Decision
from imexd.policy.state import Question, State
from imexd.status.model import Status, Verdicts, summary
from imexd.watch.holder_link import Holder

# Any other link is one that a daemon refuses, and `check --imex-peers` fails on.
_NOT_REFUSED = Link.CONNECTED, Link.DOWN, Link.UNREACHABLE, Link.UNKNOWN
_TIME_FOR_AN_ANSWER = 0.2


class Reports:
    def __init__(self, holder: Holder) -> None:
        self.latest: Verdicts | None = None
        self.text = ""  # of the latest status, as JSON
        self.valid_until = -math.inf
        self.beat_at = 0.0
        self._holder = holder
        self._fields: wire.Message = {}
        self._unsent_record = ""

    def set(self, state: State, decision: Decision, status: Status, about: str, query: str) -> None:
        """`about` names the holder's IMEX. `query` is how a probe can run ctl without us."""
        refusing = [peer for peer in status["peers"] if peer["link"] not in _NOT_REFUSED]
        probes = {
            "liveness": True,
            "startup": state.time_to_ready is not None,
            "readiness": decision.ready,
            "check": decision.check,
            "check-peers": decision.check and not refusing,
        }
        self.latest = Verdicts(status, tuple(kind for kind, passes in probes.items() if passes))
        self.text = json.dumps(status) + "\n"
        refused = listed([f"{peer['node']} ({peer['link']})" for peer in refusing])
        signature = state.view.given_signature
        public = {
            "about": about,
            "ready": wire.flag(decision.ready),
            "passing": " ".join(self.latest.passing),
            "summary": summary(status),
            "refused": refused and f"IMEX refuses or is refused by {refused}",
            "query": query,
            "given_file": state.given_file if signature and not status["observing"] else "",
            "given_signature": signature,
            "status": self.text,
        }
        self._fields = {f"public.{name}": value for name, value in public.items()}
        self._fields["systemd"] = public["summary"]
        self._unsent_record = compact(memory.record(state))

    def send(self, state: State, decision: Decision) -> None:
        """A report expires, so a supervisor that is frozen cannot leave a green one behind."""
        lifetime = min(state.answer_max_age, wire.FROZEN_AFTER)
        until = min(state.now + lifetime, decision.ready_until)
        is_ageing = self.valid_until - state.now < lifetime - wire.BEAT * 1.5
        if self._fields and (self._unsent_record or (is_ageing and until > self.valid_until)):
            record = {"record": self._unsent_record} if self._unsent_record else {}
            self.valid_until, self._unsent_record = until, ""
            self._holder.send("report", self._fields | record | {"public.valid_until": str(until)})
        elif self.beat_at <= state.now:
            self._holder.send("beat")
        else:
            return
        self.beat_at = on_tick(state.now + wire.BEAT, state.began_at)
        if self.beat_at == state.due.get(Question.STATE):  # the renewed report will be the beat
            self.beat_at += _TIME_FOR_AN_ANSWER
