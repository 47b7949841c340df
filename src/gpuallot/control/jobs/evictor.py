"""Evict for the line's plans, also those of the last leader, and roll back gangs that are torn."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from typing import Final

from msgspec.structs import replace

from gpuallot.control.jobs.affinities import check_affinities
from gpuallot.control.jobs.attempt import Attempt, Stage
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.control.jobs.neighbours import check_ports, check_spread
from gpuallot.control.jobs.record import Record
from gpuallot.control.jobs.volumes import check_volumes
from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.scheduler.preemptor import STUCK, Preemptor
from gpuallot.daemon import reconcile
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.line_record import Eviction
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import TORN_SECONDS, Job, Jobs
from gpuallot.scheduling.line.types import Cause
from gpuallot.scheduling.planning.plan import JobPlan, Placed, Victim

_log = logging.getLogger(__name__)

_ROUND_SECONDS: Final = 1.0
_AT_ONCE: Final = 16
# Once some victims have gone, the rest are tried again this often, for this long.
_RETRY_SECONDS: Final = 2.0
_FINISH_SECONDS: Final = 60.0
# How long an eviction may take to show in the watch.
_SHOW_SECONDS: Final = 30.0


class Evictor:
    """Takes each plan's victims to the preemptor, and ends a plan whose victims don't leave."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        jobs: Jobs,
        pods: Mapping[str, Pod],
        attempts: Attempts,
        preemptor: Preemptor,
        record: Record,
        decisions: Decisions,
        not_ready: Callable[[], str | None],
    ) -> None:
        self._client = client
        self._cache = cache
        self._jobs = jobs
        self._pods = pods
        self._attempts = attempts
        self._preemptor = preemptor
        self._record = record
        self._decisions = decisions
        self._not_ready = not_ready
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # The attempts that have yet to be taken up, and whether each is a reclaim.
        self._new: list[tuple[Attempt, bool]] = []
        # By key: the torn gangs that are to be rolled back, and those that are being so.
        self._torn: dict[str, Job] = {}
        self._rolling_back: set[str] = set()

    def begin(self, job: Job, plan: JobPlan, cause: Cause) -> None:
        """Reserve the plan's room, and from now on count its victims as leaving."""
        victims = {info.pod.uid: info.pod for info in plan.leaving}
        reasons: dict[str, str] = {}
        for victim in plan.victims:
            why = self._reason(job, victim, cause)
            victims.update((info.pod.uid, info.pod) for info in victim.pods)
            reasons.update((info.pod.uid, why) for info in victim.pods)
            if victim.whole:
                self._jobs.note_evicted(victim.job)
                if attempt := self._attempts.get(victim.job.key):
                    self._attempts.fail(attempt, "it is being evicted", pauses=False)
        # A claim has no pod of its own, and goes with the pods that use it.
        there = [pod for pod in victims.values() if pod.uid in self._pods]
        self._begin(job, plan, there, reasons, is_reclaim=cause is Cause.RECLAIM)

    def _begin(
        self, job: Job, plan: JobPlan, victims: list[Pod], why: dict[str, str], *, is_reclaim: bool
    ) -> Attempt:
        attempt = self._attempts.begin(job, plan, victims=victims, reasons=why)
        self._preemptor.expect([pod for pod in victims if pod.uid in why])
        if victims:
            self._new.append((attempt, is_reclaim))
        return attempt

    def _reason(self, job: Job, victim: Victim, cause: Cause) -> str:
        other, cache = victim.job, self._cache
        who = f"Evicted with its {other.title}" if other.gang and victim.whole else "Evicted"
        if cause is Cause.RECLAIM:
            return (
                f"{who} for {job.title} of queue {cache.queue_of(job.pod)}, which takes back its "
                f"quota from the cards that queue {cache.queue_of(other.pod)} had borrowed."
            )
        return (
            f"{who} for {job.title}, whose priority is {job.priority}; "
            f"this pod's is {other.priority}."
        )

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
                told = {pod.uid: eviction.reasons[eviction.victims[pod.uid]] for pod in staying}
                reasons = {uid: why for uid, why in told.items() if why}
                self._begin(job, plan, there, reasons, is_reclaim=False).is_paid = True

    def _plan_again(self, job: Job, eviction: Eviction) -> JobPlan | None:
        leaving = map(self._preemptor.preemption.leaving, set(eviction.members.values()))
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
            # Evicting some and failing on the rest would cost their work and gain nothing.
            errors = await asyncio.gather(*map(self._rehearse, victims))
            if error := next(filter(None, errors), None):
                raise error
            await self._record.save()
        except KubeError as error:
            self._attempts.fail(attempt, f"its victims can't be evicted: {error}")
        # The first eviction decides, since a job that has lost one pod is lost whole.
        if attempt.is_over:
            self._preemptor.forget(victims)
            return
        left = await self._evict_all(victims, attempt.reasons, is_reclaim=is_reclaim)
        attempt.evicted_at = time.monotonic()
        if left:
            self._preemptor.forget(left)
            self._attempts.fail(attempt, f"pod {left[0].full_name} can't be evicted")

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

    async def _rehearse(self, victim: Pod) -> KubeError | None:
        try:
            async with self._turns:
                await self._preemptor.rehearse(victim)
        except KubeError as error:
            return error
        return None

    async def _evict_all(
        self, victims: Collection[Pod], reasons: Mapping[str, str], *, is_reclaim: bool
    ) -> list[Pod]:
        """Returns those that the API server has gone on refusing."""
        left, until = list(victims), time.monotonic() + _FINISH_SECONDS
        while True:
            each = (self._evict(pod, reasons[pod.uid], is_reclaim=is_reclaim) for pod in left)
            done = await asyncio.gather(*each)
            left = [pod for pod, has_gone in zip(left, done, strict=True) if not has_gone]
            if not left or time.monotonic() > until:
                return left
            self._preemptor.expect(left)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _evict(self, victim: Pod, why: str, *, is_reclaim: bool) -> bool:
        queue = self._cache.queue_of(victim) or ""
        async with self._turns:
            if self._not_ready():
                return False
            try:
                if await self._preemptor.evict(victim, why) and is_reclaim:
                    self._decisions.reclaims.labels(queue).inc()
            except KubeError as error:
                _log.warning("not evicted pod=%s: %s", victim.full_name, error)
                return False
        return True

    async def _roll_back(self, job: Job) -> None:
        why = (
            f"Evicted because only {len(job.bound)} of the {len(job.bound) + job.needed} members "
            f"of its {job.title} were bound, and the others could not follow in "
            f"{TORN_SECONDS:.0f} s."
        )
        pods = [info.pod for info in job.bound]
        self._jobs.note_evicted(job)
        await self._evict_all(pods, {pod.uid: why for pod in pods}, is_reclaim=False)
        await asyncio.sleep(_RETRY_SECONDS)
        self._rolling_back.remove(job.key)

    def is_evicting(self, job: Job) -> bool:
        """Whether some bound members are about to go, so that a new one must not count on them."""
        if job.key in self._rolling_back or job.key in self._torn:
            return True
        return any(self._preemptor.preemption.is_evicted(info.pod) for info in job.bound)

    def _review(self, attempt: Attempt) -> None:
        if attempt.evicted_at is None or time.monotonic() < attempt.evicted_at + _SHOW_SECONDS:
            return
        stuck_before = f"{datetime.now(UTC) - STUCK:%FT%TZ}"
        for uid in attempt.victims:
            pod = self._pods[uid]
            if (pod.metadata.deletion_timestamp or "") <= stuck_before:
                self._attempts.fail(attempt, f"pod {pod.full_name} doesn't leave its room")
                return
