"""Keep the line in step with the jobs, run its pass when that may start one, and begin those."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Final

from gpuallot.control.jobs.attempts import Attempts
from gpuallot.control.jobs.clearer import Clearer
from gpuallot.control.jobs.own_claims import OwnClaims
from gpuallot.control.jobs.pacing import REST, SLICE_SECONDS, Failures, Pace
from gpuallot.daemon import Changes, reconcile, wait_for
from gpuallot.model import names
from gpuallot.placement.hosts import host_of
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import TORN_SECONDS, Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.cluster import ViewCluster
from gpuallot.scheduling.line.enlisting import Enlister
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.types import Cause, Start
from gpuallot.scheduling.planning.plan import JobPlan
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.waiting import Waiting

_ROUND_SECONDS: Final = 1.0
# Victims also appear with no sign: a budget eases, or a spared pod's time is up.
_LOOK_AGAIN_SECONDS: Final = 10.0
_MAX_REST_SECONDS: Final = 2.0
_CATCH_UP_SECONDS: Final = 0.1
_TORN_PAUSE_SECONDS: Final = 0.25


class Dispatcher:
    """The one place where a job is given room."""

    def __init__(
        self,
        *,
        cache: Cache,
        jobs: Jobs,
        waiting: Waiting,
        line: Line,
        cluster: Callable[[], ViewCluster],
        failures: Failures,
        planner: Planner,
        attempts: Attempts,
        clearer: Clearer,
        enlister: Enlister,
        own_claims: OwnClaims,
        changes: Changes,
    ) -> None:
        self._cache = cache
        self._jobs = jobs
        self._waiting = waiting
        self._line = line
        self._cluster = cluster
        self._failures = failures
        self._planner = planner
        self._attempts = attempts
        self._clearer = clearer
        self._enlister = enlister
        self._own_claims = own_claims
        self._changes = changes
        self._is_running = False
        self._woken = asyncio.Event()
        self._hurried = asyncio.Event()
        # Tells of the end of each pass.
        self._passes = Changes()
        # The cache's version when the last pass that has ended began, and what its round wasted.
        self._passed_version = 0
        self._wasted_seconds = 0.0
        # By key: why each job that is neither in line nor under way waits.
        self.aside: dict[str, str] = {}
        # Those of them for which time alone may change that, and since when each gang is torn.
        self._timed: set[str] = set()
        self._torn: dict[str, float] = {}
        self._timed_at = 0.0
        self._pass_at = 0.0
        self._kept: frozenset[str] = frozenset()
        self._queues: object = None
        self._specs_version = 0
        self._card_kinds: set[tuple[str, int]] = set()

    def resume(self) -> None:
        """What must have its room before any other pod is placed in a new term."""
        for earlier in list(self._line):
            self._line.drop(earlier.key)
        self._torn.clear()
        self._timed.clear()
        self.aside.clear()
        self._attempts.abandon_all()
        self._enlister.refresh(time.time())
        self._clearer.resume()
        for job in self._jobs.gangs():
            if job.is_torn and not self._attempts.get(job.key):
                self._complete(job)
        self._passed_version = 0

    async def run(self) -> None:
        self._is_running = True
        self._jobs.touch_all()
        try:
            with self._changes.setting(self._woken), self._attempts.news.setting(self._woken):
                await reconcile(self._step, on=self._woken)
        finally:
            self._is_running = False

    def on_jobs(self) -> None:
        """Call this after telling the jobs anything."""
        if not self._jobs.has_changed:
            return
        if self._is_running:
            self._woken.set()
        else:
            # A follower would gather them for ever, and a term begins by looking at all jobs.
            self._jobs.take_changed()

    @property
    def is_behind(self) -> bool:
        """Whether room has come free that the jobs in line have not been offered."""
        return self._passed_version < self._cache.version

    @property
    def is_quick(self) -> bool:
        """Whether the scheduler, which places no other pod meanwhile, can wait for a pass."""
        return self._wasted_seconds < SLICE_SECONDS

    async def catch_up(self) -> None:
        """Offer that room now."""
        version = self._cache.version
        self._woken.set()
        self._hurried.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self._passes.until(lambda: self._passed_version >= version)

    async def _step(self) -> float:
        pace = Pace()
        self._enlister.refresh(time.time())
        cluster, has_news = self._cluster(), False
        for key in self._keys_to_feed():
            has_news |= self._feed(key, cluster)
            await pace.step()
        has_news |= self._cache.version != self._passed_version or time.time() >= self._pass_at
        if has_news:
            await self._pass(pace)
        self._reopen_nodes()
        await wait_for(self._hurried, min(REST * pace.wasted, _MAX_REST_SECONDS))
        self._hurried.clear()
        return min(max(self._pass_at - time.time(), 0), _ROUND_SECONDS)

    def _keys_to_feed(self) -> list[str]:
        cache, now = self._cache, time.monotonic()
        if cache.queues is not self._queues:
            self._queues = cache.queues
            self._jobs.touch_all()
        if now < self._timed_at + _ROUND_SECONDS / 2:
            return self._jobs.take_changed()
        self._timed_at = now
        # The least that a job can count as depends on the cards.
        if self._line and cache.specs_version != self._specs_version and self._has_new_cards():
            self._jobs.touch_all()
        for key, setback in list(self._attempts.setbacks.items()):
            if now >= setback.forgive_at:
                self._jobs.forgive(key)
        return list(dict.fromkeys([*self._timed, *self._jobs.take_changed()]))

    def _has_new_cards(self) -> bool:
        cache = self._cache
        self._specs_version = cache.specs_version
        specs = filter(None, map(cache.spec, cache.nodes()))
        kinds = {(card.model, card.memory_mib) for spec in specs for card in spec.cards}
        kinds, self._card_kinds = self._card_kinds, kinds
        return kinds != self._card_kinds

    def _feed(self, key: str, cluster: ViewCluster) -> bool:
        """Put the job in line or take it out. Returns whether it is in."""
        self._timed.discard(key)
        self.aside.pop(key, None)
        if self._attempts.get(key):
            self._line.drop(key)
            return False
        job = self._jobs.get(key)
        if job and job.is_torn:
            self._line.drop(key)
            self._complete(job)
            return False
        self._torn.pop(key, None)
        if job is None or not (job.waiting or job.gated):
            self._attempts.setbacks.pop(key, None)
        elif why := self._why_aside(job):
            self.aside[key] = why
        else:
            self._line.put(cluster.waiting(job))
            return True
        self._line.drop(key)
        return False

    def may_begin(self, job: Job) -> bool:
        """Whether only room keeps the job from starting."""
        return not (self._attempts.get(job.key) or job.is_torn or self._why_aside(job))

    def _why_aside(self, job: Job) -> str:
        if job.problem:
            return job.problem
        setback = self._attempts.setbacks.get(job.key)
        if setback and time.monotonic() < setback.retry_at:
            why = f"{setback.why}, so it is tried again after a pause"
        elif self._is_busy(job):
            why = "some of its members are being bound or evicted"
        else:
            why = self._own_claims.lack(job)
        if why:
            self._timed.add(job.key)
        return why

    def _is_busy(self, job: Job) -> bool:
        is_sent = any(self._cache.is_placed(info.pod.uid) for info in job.waiting)
        return is_sent or self._clearer.is_evicting(job)

    def _complete(self, job: Job) -> None:
        """A gang that is bound in part goes before the line, since its cards stand idle."""
        key, now = job.key, time.monotonic()
        since = self._torn.setdefault(key, now)
        self._timed.add(key)
        self.aside[key] = f"only {len(job.bound)} of its members were bound at its start"
        # Its pauses are short, since others may take its room meanwhile.
        setback = self._attempts.setbacks.get(key)
        if self._is_busy(job) or (setback and now < setback.failed_at + _TORN_PAUSE_SECONDS):
            return
        if now > since + TORN_SECONDS:
            self._clearer.roll_back(job)
        elif not (job.problem or self._own_claims.lack(job)):
            plan = self._planner.plan_job(self._cache, job)
            if isinstance(plan, JobPlan):
                del self.aside[key]
                self._clearer.begin(job, plan, Cause.ROOM)

    async def _pass(self, pace: Pace) -> None:
        version = self._cache.version
        if self._line:
            for step in self._line.run(self._cluster(), now=time.time()):
                if isinstance(step, Start):
                    self._start(step)
                await pace.step(is_useful=isinstance(step, Start))
            await pace.step()
        again = min(self._failures.take_due(), _LOOK_AGAIN_SECONDS)
        due = self._line.due if self._line else None
        self._pass_at = min(due or inf, time.time() + again)
        self._passed_version, self._wasted_seconds = version, pace.wasted
        self._passes.notify()

    def _start(self, start: Start[JobPlan]) -> None:
        plan, key = start.room.plan, start.job.key
        job = self._jobs.get(key)
        if job is None or self._is_busy(job) or self._is_in_vain(job, plan):
            self._jobs.touch(key)
            self._woken.set()
        else:
            idle = {victim.key for victim in start.room.victims if victim.is_idle}
            self._clearer.begin(job, plan, start.cause, idle)

    def _is_in_vain(self, job: Job, plan: JobPlan) -> bool:
        """Whether the stock filters dropped a single pod's node for what no eviction mends."""
        waiter, cache = self._waiting.get(job.key), self._cache
        if not (plan.victims and waiter) or waiter.nodes is None or waiter.is_guessed:
            return False
        pod, (node,) = waiter.pod, plan.nodes
        if node in waiter.nodes or self._waiting.has_changed(node, waiter):
            return False
        left = cache.room(node) - host_of(pod)
        is_counted = any(n == names.NVIDIA_GPU or names.is_mig(n) for n in pod.resources_asked())
        if is_counted or min(left.cpu_milli, left.ram_mib) < 0:
            return False
        self._jobs.refuse(pod.uid, [node])
        self._attempts.note_refusal(job.key)
        return True

    def _reopen_nodes(self) -> None:
        """Pods that were kept off nodes have to be woken, since no room has come free there."""
        kept = self._line.kept.nodes if self._line.kept else frozenset()
        reopened, self._kept = self._kept - kept, kept
        for node in reopened:
            self._waiting.reconsider(node)
        if reopened:
            self._changes.notify()
