"""Put the parts that start jobs together, for control's main."""

import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from gpuallot.control.jobs.announcer import Announcer
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.control.jobs.barrier import Barrier
from gpuallot.control.jobs.clearer import Clearer
from gpuallot.control.jobs.dispatcher import Dispatcher
from gpuallot.control.jobs.launcher import Launcher
from gpuallot.control.jobs.own_claims import OwnClaims
from gpuallot.control.jobs.pacing import Failures, PacedCluster
from gpuallot.control.jobs.record import Record
from gpuallot.control.jobs.singles import Singles
from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.scheduler.binder import Binder
from gpuallot.control.scheduler.claim_checks import ClaimChecker
from gpuallot.daemon import Changes
from gpuallot.kube.client import Client
from gpuallot.kube.eviction import Evictor, Notice
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.config import Config
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.cluster import ViewCluster
from gpuallot.scheduling.line.enlisting import Enlister
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.planning.plan import JobPlan, Victim
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.preemption import Preemption
from gpuallot.scheduling.waiting import Waiting


class JobService:
    """A job goes from the dispatcher to the clearer, then the launcher, then the barrier."""

    def __init__(
        self,
        *,
        client: Client,
        config: Config,
        cache: Cache,
        jobs: Jobs,
        waiting: Waiting,
        enlister: Enlister,
        pods: Mapping[str, Pod],
        binder: Binder,
        claim_checker: ClaimChecker,
        preemption: Preemption,
        evictor: Evictor,
        decisions: Decisions,
        not_ready: Callable[[], str | None],
        has_woken: Callable[[Pod], bool],
        changes: Changes,
    ) -> None:
        settings = config.control
        self.line = line = Line(hold_after_seconds=settings.hold_after_seconds)
        self.planner = planner = Planner(cache, preemption)
        failures = Failures(lambda: cache.version)

        def cluster() -> ViewCluster:
            return PacedCluster(
                failures,
                cache,
                cache=cache,
                jobs=jobs,
                planner=planner,
                preemption=preemption,
                history=cache.history,
                preempt=settings.preempt,
            )

        self._cache = cache
        self._jobs = jobs
        self._waiting = waiting
        self.attempts = attempts = Attempts(cache=cache, jobs=jobs, changes=changes)
        self.record = Record(
            client=client, namespace=config.namespace, attempts=attempts, kept=lambda: line.kept
        )
        self._clearer = Clearer(
            client=client,
            cache=cache,
            jobs=jobs,
            pods=pods,
            attempts=attempts,
            disruptions=preemption,
            evictor=evictor,
            record=self.record,
            decisions=decisions,
            not_ready=not_ready,
            has_woken=has_woken,
        )
        self._enlister = enlister
        self._own_claims = OwnClaims(
            cache=cache,
            jobs=jobs,
            checker=claim_checker,
            channels=planner.channels,
            news=attempts.news,
        )
        self._dispatcher = dispatcher = Dispatcher(
            cache=cache,
            jobs=jobs,
            waiting=waiting,
            line=line,
            cluster=cluster,
            failures=failures,
            planner=planner,
            attempts=attempts,
            clearer=self._clearer,
            enlister=self._enlister,
            own_claims=self._own_claims,
            changes=changes,
        )
        self._announcer = Announcer(
            client=client,
            cache=cache,
            jobs=jobs,
            line=line,
            planner=planner,
            attempts=attempts,
            dispatcher=dispatcher,
        )
        self.launcher = Launcher(client=client, cache=cache, attempts=attempts)
        self.barrier = Barrier(
            cache=cache, jobs=jobs, attempts=attempts, planner=planner, binder=binder
        )
        self.singles = Singles(
            cache=cache,
            jobs=jobs,
            line=line,
            cluster=cluster,
            attempts=attempts,
            dispatcher=dispatcher,
        )

    def waiting_job(self, uid: str) -> Job | None:
        """The waiting pod's gang, or the pod alone. None unless it could start once it had room."""
        job, waiter = self._jobs.job_of(uid), self._waiting.get(uid)
        if job is None and waiter and not self._cache.holder(uid):
            pod = waiter.pod
            # Only the line reads a pod's own claims.
            is_plain = not (pod.metadata.deletion_timestamp or has_own_claims(pod))
            if is_plain and set(pod.gates) <= {names.ROOM_GATE}:
                return Job.of_one(self._cache.read(pod))
        return job if job and job.waiting and self._dispatcher.may_begin(job) else None

    def make_room(self, job: Job, plan: JobPlan, notice_of: Callable[[Victim], Notice]) -> bool:
        """Hold the plan's room, evict its victims, and start the job there. False if it can't."""
        if self.waiting_job(job.pod.uid) is None:
            return False
        if job.gang is None:
            self._enlister.insist(job.key)
        self.line.drop(job.key)
        self._clearer.make_room(job, plan, notice_of)
        return True

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call this after the cache, the jobs and the waiting pods have heard of it."""
        self._enlister.on_pod(old, new, now=time.time())
        self.attempts.on_pod(old, new)
        self._own_claims.on_pod(old, new)
        self.on_jobs()

    def on_node(self, name: str) -> None:
        """What the stock filters had against a node may be over once it changes."""
        for key in self._jobs.refused_on(name):
            self._jobs.forgive(key)

    def on_jobs(self) -> None:
        """Call this after telling the jobs anything."""
        self._dispatcher.on_jobs()

    def take_over(self) -> list[Coroutine[Any, Any, None]]:
        """What only the leader does. Load the record first."""
        self._own_claims.forget()
        # A single pod may have joined the line only for its evictions, which no pod's state shows.
        for eviction in self.record.found.evictions:
            if waiter := self._waiting.get(eviction.job):
                self._enlister.enlist(waiter.pod)
        self._dispatcher.resume()
        parts = self._dispatcher, self._clearer, self.launcher, self._own_claims, self._announcer
        return [*(part.run() for part in parts), self.record.run()]
