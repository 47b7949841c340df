"""Evict for the line's plans, also those of the last leader, and roll back gangs that are torn."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from typing import Final

from msgspec.structs import replace

from gpuallot.control.jobs.attempt import Attempt, Stage
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.control.jobs.record import Record
from gpuallot.control.jobs.volumes import check_volumes
from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.scheduler import notices
from gpuallot.daemon import reconcile
from gpuallot.dialects.gangs import member_of
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.eviction import SHOW_SECONDS, Evictor, Notice, Order, stuck_before
from gpuallot.model.line_record import Eviction
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.disruptions import Disruptions
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.types import Cause
from gpuallot.scheduling.planning.affinities import check_affinities
from gpuallot.scheduling.planning.neighbours import check_ports, check_spread
from gpuallot.scheduling.planning.plan import JobPlan, Placed, Victim

_ROUND_SECONDS: Final = 1.0
# Once some victims have gone, the rest are tried again for this long.
_FINISH_SECONDS: Final = 60.0
# By then the watch shows that a gang has been rolled back.
_SETTLE_SECONDS: Final = 2.0


class Clearer:
    """Takes each plan's victims to the evictor, and ends a plan whose victims don't leave."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        jobs: Jobs,
        pods: Mapping[str, Pod],
        attempts: Attempts,
        disruptions: Disruptions,
        evictor: Evictor,
        record: Record,
        decisions: Decisions,
        not_ready: Callable[[], str | None],
        has_woken: Callable[[Pod], bool],
    ) -> None:
        self._client = client
        self._cache = cache
        self._jobs = jobs
        self._pods = pods
        self._attempts = attempts
        self._disruptions = disruptions
        self._evictor = evictor
        self._record = record
        self._decisions = decisions
        self._not_ready = not_ready
        self._has_woken = has_woken
        # The attempts that have yet to be taken up, and whether each is a reclaim.
        self._new: list[tuple[Attempt, bool]] = []
        # By key: the torn gangs that are to be rolled back, and those that are being so.
        self._torn: dict[str, Job] = {}
        self._rolling_back: set[str] = set()

    def begin(self, job: Job, plan: JobPlan, cause: Cause, idle: Collection[str] = ()) -> None:
        """Reserve the room that the line has found. `idle` has the keys of the idle victims."""

        def notice_of(victim: Victim) -> Notice:
            is_idle = victim.job.key in idle
            return notices.for_job(
                self._cache, job=job, victim=victim, cause=cause, is_idle=is_idle
            )

        self.make_room(job, plan, notice_of, is_reclaim=cause is Cause.RECLAIM)

    def make_room(
        self,
        job: Job,
        plan: JobPlan,
        notice_of: Callable[[Victim], Notice],
        *,
        is_reclaim: bool = False,
    ) -> None:
        """Reserve the plan's room, and from now on count its victims as leaving."""
        victims = {info.pod.uid: info.pod for info in plan.leaving}
        reasons: dict[str, Notice] = {}
        for victim in plan.victims:
            why = notice_of(victim)
            victims.update((info.pod.uid, info.pod) for info in victim.pods)
            reasons.update((info.pod.uid, why) for info in victim.pods)
            if victim.whole:
                # An idle pod's replacement has no claim to its place in line.
                if why.reason != notices.IDLE_EVICTED:
                    self._jobs.note_evicted(victim.job)
                if attempt := self._attempts.get(victim.job.key):
                    self._attempts.fail(attempt, "it is being evicted", pauses=False)
        # A claim has no pod of its own, and goes with the pods that use it.
        there = [pod for pod in victims.values() if pod.uid in self._pods]
        self._begin(job, plan, there, reasons, is_reclaim=is_reclaim)

    def _begin(
        self,
        job: Job,
        plan: JobPlan,
        victims: list[Pod],
        why: dict[str, Notice],
        *,
        is_reclaim: bool,
    ) -> Attempt:
        attempt = self._attempts.begin(job, plan, victims=victims, reasons=why)
        self._evictor.expect([pod for pod in victims if pod.uid in why])
        if victims:
            self._new.append((attempt, is_reclaim))
        return attempt

    def resume(self) -> None:
        """Take up the last leader's plans that have cost evictions, before others get the room."""
        self._new.clear()
        self._torn.clear()
        self._rolling_back.clear()
        for eviction in self._record.found.evictions:
            job = self._jobs.get(eviction.job)
            there = [self._pods[uid] for uid in eviction.victims if uid in self._pods]
            staying = [pod for pod in there if not pod.metadata.deletion_timestamp]
            # Nothing is lost yet, so the line may as well decide again.
            if job is None or job.problem or (staying and len(staying) == len(eviction.victims)):
                continue
            if plan := self._plan_again(job, eviction):
                told = {pod.uid: _told(eviction, pod) for pod in staying}
                reasons = {uid: notice for uid, notice in told.items() if notice.why}
                self._begin(job, plan, there, reasons, is_reclaim=False).is_paid = True

    def _plan_again(self, job: Job, eviction: Eviction) -> JobPlan | None:
        leaving = map(self._disruptions.leaving, set(eviction.members.values()))
        own = (info.pod.uid for info in job.waiting)
        view = self._cache.without(*set(eviction.victims).union(own, *leaving))
        members = []
        for info in job.waiting:
            node = eviction.members.get(info.pod.uid)
            offer = view.fit(info.pod, info.demand, node) if node and info.demand else None
            if node and (offer or not info.demand):
                holding = offer.placement.holding if offer else None
                members.append(Placed(replace(info, node=node, holding=holding), offer))
                view.add(members[-1].info)
        is_complete = members and job.suffices([each.info.pod for each in members])
        return JobPlan(tuple(members)) if is_complete else None

    def roll_back(self, job: Job) -> None:
        """Evict the bound members of a gang that could not be completed."""
        if job.key not in self._rolling_back:
            self._torn[job.key] = job

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:

            async def step() -> None:
                new, self._new = self._new, []
                for attempt, is_reclaim in new:
                    tasks.create_task(self._clear(attempt, is_reclaim=is_reclaim))
                while self._torn:
                    key, job = self._torn.popitem()
                    self._rolling_back.add(key)
                    tasks.create_task(self._roll_back(job))
                for attempt in self._attempts:
                    if attempt.stage is Stage.CLEARING:
                        self._review(attempt)

            await reconcile(step, on=self._attempts.news, every=_ROUND_SECONDS)

    async def _clear(self, attempt: Attempt, *, is_reclaim: bool) -> None:
        victims = [pod for uid, pod in attempt.victims.items() if uid in attempt.reasons]
        try:
            if victims:
                await self._check_members(attempt)
            await self._evictor.rehearse(victims)
            await self._record.save()
        except KubeError as error:
            self._attempts.fail(attempt, f"its victims can't be evicted: {error}")
        idle = [pod for pod in victims if attempt.reasons[pod.uid].reason == notices.IDLE_EVICTED]
        self._fail_if_woken(attempt, idle)
        # The first eviction decides, since a job that has lost one pod is lost whole.
        if attempt.is_over:
            self._evictor.forget(victims)
            return
        orders = [(pod, attempt.reasons[pod.uid]) for pod in victims]
        self._cache.idle.expect_heirs(idle, now=time.monotonic())

        def is_still_due(pod: Pod, evicted: Collection[Pod]) -> bool:
            if self._has_lost_members(pod, evicted):
                return True
            self._fail_if_woken(attempt, [each for each in idle if each not in evicted])
            return not attempt.is_over

        left = await self._evict_all(orders, is_reclaim=is_reclaim, is_still_due=is_still_due)
        attempt.evicted_at = time.monotonic()
        if left:
            self._evictor.forget(left)
            self._cache.idle.forget_heirs([pod for pod in idle if pod in left])
            self._attempts.fail(attempt, f"pod {left[0].full_name} can't be evicted")

    def _fail_if_woken(self, attempt: Attempt, idle: Collection[Pod]) -> None:
        for pod in idle:
            if self._has_woken(pod) and not self._has_lost_members(pod):
                self._attempts.fail(attempt, f"pod {pod.full_name} is no longer idle")

    def _has_lost_members(self, victim: Pod, evicted: Collection[Pod] = ()) -> bool:
        """Whether its gang has, among `evicted` or under the last leader."""
        gang, member = self._jobs.job_of(victim.uid), member_of(victim)
        if gang and gang.runs_in_part:
            return True
        fellows = filter(None, map(member_of, evicted))
        return member is not None and any(each.key == member.key for each in fellows)

    async def _check_members(self, attempt: Attempt) -> None:
        """End the attempt if a filter that plans don't know would refuse one. Raises KubeError."""
        members = [seat.info for seat in attempt.seats.values()]
        pods, nodes = self._pods.values(), self._cache.hosting.nodes
        staying = [pod for pod in pods if pod.uid not in attempt.victims]
        hindrance = (
            check_affinities(members, staying=staying, nodes=nodes)
            or check_ports(members, staying=staying)
            or check_spread(members, staying=staying, nodes=nodes)
            or await check_volumes(self._client, members, nodes)
        )
        if hindrance is None:
            return
        for uid, refused in hindrance.refused.items():
            self._jobs.refuse(uid, refused)
        self._attempts.fail(attempt, hindrance.why, pauses=not hindrance.refused)
        if hindrance.refused:
            self._attempts.note_refusal(attempt.job.key)

    async def _evict_all(
        self,
        orders: Collection[Order],
        *,
        is_reclaim: bool,
        is_still_due: Callable[[Pod, Collection[Pod]], bool] = lambda *_: True,
    ) -> list[Pod]:
        """Returns those that stay. `is_still_due` gets a refused pod, and those evicted so far."""
        evicted: list[Pod] = []
        queues = {pod.uid: self._cache.queue_of(pod) or "" for pod, _ in orders}
        reasons = {pod.uid: notice.reason for pod, notice in orders}

        def count(pod: Pod) -> None:
            evicted.append(pod)
            if reasons[pod.uid] == notices.IDLE_EVICTED:
                self._decisions.idle_evictions.inc()
            elif reasons[pod.uid] == notices.PREEMPTED:
                self._decisions.preemptions.inc()
                if is_reclaim:
                    self._decisions.reclaims.labels(queues[pod.uid]).inc()

        outcome = await self._evictor.evict_all(
            orders,
            patience_seconds=_FINISH_SECONDS,
            may_act=lambda: not self._not_ready(),
            is_still_due=lambda pod: is_still_due(pod, evicted),
            on_evicted=count,
        )
        return outcome.left

    async def _roll_back(self, job: Job) -> None:
        self._jobs.note_evicted(job)
        notice = notices.torn(job)
        await self._evict_all([(info.pod, notice) for info in job.bound], is_reclaim=False)
        await asyncio.sleep(_SETTLE_SECONDS)
        self._rolling_back.remove(job.key)

    def is_evicting(self, job: Job) -> bool:
        """Whether some bound members are about to go, so that a new one must not count on them."""
        if job.key in self._rolling_back or job.key in self._torn:
            return True
        return any(self._disruptions.is_evicted(info.pod) for info in job.bound)

    def _review(self, attempt: Attempt) -> None:
        if attempt.evicted_at is None or time.monotonic() < attempt.evicted_at + SHOW_SECONDS:
            return
        for uid in attempt.victims:
            pod = self._pods[uid]
            if (pod.metadata.deletion_timestamp or "") <= stuck_before():
                self._attempts.fail(attempt, f"pod {pod.full_name} doesn't leave its room")
                return


def _told(eviction: Eviction, victim: Pod) -> Notice:
    """What the last leader meant to tell it. That is nothing if it was leaving anyway."""
    index = eviction.victims[victim.uid]
    reason = eviction.events[index] if index < len(eviction.events) else notices.PREEMPTED
    return Notice(reason=reason, why=eviction.reasons[index], avoid="", makes_room=True)
