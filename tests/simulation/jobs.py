"""Jobs. Each runs `imexd wait` on all of its nodes, and starts if that passes everywhere."""

import itertools

from tests.simulation import truth

PATIENCE = 3  # for all of a job's nodes to answer


class Job:
    def __init__(self, number, nodes, asked_at):
        self.number, self.nodes, self.asked_at = number, nodes, asked_at
        self.passed_on, self.started_at, self.ends_at = set(), None, None
        self.daemons = []  # it dies with any of them
        self.let_in_despite = {}  # node -> the restart that was due there

    def __str__(self):
        return f"job {self.number}"


class Scheduler:
    def __init__(self, rack):
        self._rack, self._clock = rack, rack.clock
        self._numbers, self._started, self.sends_jobs = itertools.count(1), [], False
        self.jobs_started = 0

    def jobs_on(self, node):
        return [job for job in self._started if node in job.nodes]

    def keep_sending(self):
        """At a pace that leaves the nodes now busy and now idle."""
        self.sends_jobs = True
        self._send()

    def _send(self):
        chance = self._rack.chance
        if self.sends_jobs:
            nodes = chance.sample(self._rack.nodes, chance.randint(2, len(self._rack.nodes)))
            self.submit(nodes, chance.choice((3, 10, 60)), over_http=chance.random() < 0.5)
            self._clock.after(chance.expovariate(1 / 12), self._send)

    def submit(self, nodes, lasts, *, over_http=False):
        job = Job(next(self._numbers), nodes, self._clock.now)
        names = [node.name if node.given is None else node.address for node in nodes]

        def passed(pod):
            self._rack.oracle.wait_passed(pod, job)
            job.passed_on.add(pod.node)
            if len(job.passed_on) == len(nodes) and self._clock.now < job.asked_at + PATIENCE:
                self._start(job, lasts)

        for pod in [node.pods[-1] for node in nodes if node.pods]:
            if pod.supervisor:
                pod.supervisor.wait(names, lambda pod=pod: passed(pod), over_http=over_http)
        return job

    def _start(self, job, lasts):
        if not truth.can_run(job.nodes):  # the oracle has judged whether `wait` could know
            return
        job.started_at, job.ends_at = self._clock.now, self._clock.now + lasts
        job.daemons = [node.imex for node in job.nodes]
        self._rack.note(f"{job} starts on {' '.join(map(str, job.nodes))}")
        self._started.append(job)
        self.jobs_started += 1
        self._clock.after(lasts, self._rack.oracle.look)

    def reap(self):
        for job in self._started[:]:
            alive = all(imex.alive and not imex.told_to_stop for imex in job.daemons)
            if not (alive and truth.share_nvlink(job.nodes) and self._clock.now < job.ends_at):
                self._started.remove(job)
                self._rack.note(f"{job} {'fails' if self._clock.now < job.ends_at else 'ends'}")
