"""The guarantees, checked against what really happened in the models. It imports no imexd code."""

import json
import math
import signal

HANG_TIMEOUT, FABRIC_INTERVAL, RECOVERY_TIMEOUT, GIVE_UP_AFTER = 30, 60, 60, 300
DETECTION, FROZEN_AFTER = 7.5, 17.5
CLIQUE_LABEL = "resource.nvidia.com/computeDomain.cliqueID"


class ViolationError(Exception):
    pass


def require(condition, what):
    if not condition:
        raise ViolationError(what)


class Oracle:
    def __init__(self, rack):
        self._rack, self._clock = rack, rack.clock
        self._shown = {}  # node -> the clique that nvidia-smi has shown, since when, and until
        self._seated = {}  # (pod, clique, line) -> when it first ran there
        self._healthy_at = {}

    def fabric_shown(self, node, clique):
        if clique != "none":
            before, since, _ = self._shown.get(node, (None, 0, 0))
            self._shown[node] = (
                clique,
                since if before == clique else self._clock.now,
                self._clock.now,
            )
            self.look()

    def started(self, imex):
        self._rack.note(f"{imex.pod} starts IMEX in {imex.clique}, line {imex.id} of {imex.nodes}")
        self._seated.setdefault((imex.pod, imex.clique, imex.id), self._clock.now)
        self._healthy_at.setdefault(imex.pod, self._clock.now)
        self.look()

    def start_ordered(self, pod):
        """A frozen holder may carry it out long after the job has ended."""
        require(getattr(pod.node, "given_lines", True), f"{pod} started IMEX with no job's file")

    def look(self):
        """Note what would justify a stop. It may be acted on late, so it stays justified."""
        rack = self._rack
        daemons = [pod.imex for pod in rack.pods() if pod.imex]
        for imex in daemons:
            clique, since, until = self._shown.get(imex.node, (imex.clique, 0, 0))
            if clique != imex.clique and until - since >= FABRIC_INTERVAL:
                imex.excuses.add("its GPUs have moved")
            mates = [each for each in daemons if each.node is not imex.node]
            if getattr(imex.node, "given_lines", imex.nodes) not in ((), ("?",), imex.nodes):
                imex.excuses.add("it was given other nodes")
            if rack.by_address:
                if any(pod.address not in imex.nodes for pod in rack.pods()):
                    imex.excuses.add("a peer has a new address")
                # NVIDIA's daemon drops such a node's line, and a clique must have one file.
                if any(
                    row["cliqueID"] != imex.clique for _, _, rows, _ in rack.rows() for row in rows
                ):
                    imex.excuses.add("a node has joined another clique")
                if any(each.nodes != imex.nodes for each in mates):
                    imex.excuses.add("a peer runs with other addresses")
            elif rack.source != "file":
                ours = self._seated[imex.pod, imex.clique, imex.id]
                for pod in rack.pods():
                    if (
                        pod.node is not imex.node
                        and self._seated.get((pod, imex.clique, imex.id), math.inf) < ours + 2
                    ):
                        imex.excuses.add("another was in its slot first, or came with it")

    def signalled(self, imex, number):
        now, pod = self._clock.now, imex.pod
        if number == signal.SIGUSR1:
            imex.signals += 1
            require(
                imex.signals <= imex.new_addresses, f"{pod} bounced its links for no new address"
            )
        elif number == signal.SIGTERM:
            since, until = (imex.hung_since, now) if imex.hung_since is not None else imex.unhung
            hung = until - since >= HANG_TIMEOUT - 2 and now - until < 3
            waited = (
                imex.state == "WAITING_FOR_RECOVERY" and now - imex.state_since >= RECOVERY_TIMEOUT
            )
            stop = pod.supervisor and pod.supervisor.core and pod.supervisor.core.state.run
            self._rack.note(f"{pod} stops IMEX: {stop and stop.stop_reason}")
            # One that has not answered yet holds no job's memory.
            harmless = not imex.state or pod.holder.core.exit_status is not None
            require(hung or waited or imex.excuses or harmless, f"{pod} stopped IMEX without proof")

    def ended(self, imex, status):
        if (
            imex.state
            and (status == 0 or self._clock.now - imex.started_at > 45)
            and imex.hung_since is None
        ):
            self._healthy_at[imex.pod] = self._clock.now

    def gave_up(self, pod):
        healthy = self._clock.now - self._healthy_at.get(pod, -math.inf)
        require(healthy >= GIVE_UP_AFTER - 10, f"{pod} gave up {healthy:.0f} s after a healthy run")

    def check_ready_file(self, pod):
        holder = pod.holder
        if holder.core.folder.ready and self._clock.now - holder.thawed_at > 0.1:
            imex, supervisor = holder.core.daemon.process, holder.core.child.process
            no_fabric = pod.status and pod.status["phase"] == "no-fabric"
            require(
                supervisor and (imex or no_fabric or not supervisor.alive),
                f"{pod} has a stale ready file",
            )

    def check_probes(self):
        now = self._clock.now
        for pod in self._rack.pods():
            if not pod.holder.alive or pod.holder.frozen or now - pod.holder.thawed_at < 1:
                continue
            require(pod.passes("liveness"), f"{pod} fails liveness, which would end its IMEX")
            supervisor, status = pod.supervisor, pod.status
            if status:
                codes = [each["code"] for each in (status["reason"], *status["warnings"])]
                require("internal" not in codes, f"{pod} met a bug: {status}")
            imex = pod.holder.core.daemon.process
            if imex and imex.hung_since is not None and pod.passes("readiness"):
                blind = supervisor and (supervisor.frozen or supervisor.thawed_at > imex.hung_since)
                limit = DETECTION + FROZEN_AFTER * bool(blind)
                unseen_until = max(imex.hung_since, pod.holder.thawed_at)  # all of it was frozen
                require(now - unseen_until < limit, f"{pod} is ready with a hung IMEX")
            elif imex and imex.state != "READY":
                require(not pod.passes("readiness"), f"{pod} is ready and IMEX is {imex.state!r}")

    def what_is_hidden(self):
        """Of the lasting faults, which a node must tell of."""
        for pod in self._rack.pods():
            status = pod.status or {"reason": {"code": ""}, "warnings": []}
            codes = {each["code"] for each in (status["reason"], *status["warnings"])}
            resource = self._rack.server.get("pods", pod.name)
            ending = not resource or "deletionTimestamp" in resource["metadata"]
            if (
                pod.stuck
                and ending
                and not codes & {"pod-dropped", "pod-superseded", "api-not-found"}
            ):
                return f"{pod} is being deleted, and says only {codes}"
            if (
                pod.imex
                and pod.imex.log_level not in (pod.node.log_level, "spoilt")
                and "config-differs" not in codes
            ):
                return f"{pod} runs with another config than it has, and does not say so"
        return None

    def what_is_not_whole(self):
        rack = self._rack
        for node in rack.nodes:
            if len(node.pods) != 1:
                return f"{node} has {len(node.pods)} pods"
            if not (imex := (pod := node.pods[0]).imex) or not pod.passes("readiness"):
                return f"{pod} is not ready: {pod.status and pod.status['reason']}"
            others = [each for each in rack.daemons() if each is not imex]
            if imex.clique != node.clique or not all(map(imex.is_linked_to, others)):
                lines = {line: imex.resolve(line) for line in imex.nodes}
                return f"{pod} lacks a link: it has line {imex.id} of {lines}"
            said = sorted((peer["address"], peer["link"]) for peer in pod.status["peers"])
            if said != sorted((each.address, "connected") for each in others):
                return f"{pod} says that its peers are {said}"
            if warnings := [w for w in pod.status["warnings"] if w["code"] != "config-differs"]:
                return f"{pod} still warns: {warnings}"
            if rack.source != "file" and (stale := self._stale_in_cluster(pod)):
                return f"{pod} has not put back its {stale}"
        return None

    def _stale_in_cluster(self, pod):
        rack = self._rack
        if not (resource := rack.server.get("pods", pod.name)):
            return "pod"
        if resource["metadata"]["labels"].get(CLIQUE_LABEL) != pod.node.clique:
            return "label"
        report = resource["metadata"].get("annotations", {}).get("imexd/status", "")
        if not report.startswith('{"v":1') or not json.loads(report)["ready"]:
            return "report"
        if rack.under_driver:
            rows = [
                (row["ipAddress"], row["status"]) for _, _, some, _ in rack.rows() for row in some
            ]
            return "" if (pod.address, "Ready") in rows else "row"
        holders = [lease["spec"]["holderIdentity"] for lease in rack.server.all("leases")]
        return "" if pod.node.name in holders else "Lease"
