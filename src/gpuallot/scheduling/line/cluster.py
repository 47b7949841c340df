"""What the line asks of a cluster, answered from the cache or a snapshot of it by the planner."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Final

from msgspec.msgpack import encode

from gpuallot.dialects.gangs import declared_seconds
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.model.usage import CARD, NO_USAGE, Usage
from gpuallot.placement.hosts import NO_HOST
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job, bound_at, checkpointed_at
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.types import (
    Emptying,
    Offered,
    Permits,
    Room,
    Running,
    Start,
    Waiting,
)
from gpuallot.scheduling.planning.plan import Candidate, JobPlan, Victim
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.planning.request import Request
from gpuallot.scheduling.preemption import Preemption
from gpuallot.scheduling.queues.tree import QueueTree
from gpuallot.scheduling.snapshot import Snapshot, View
from gpuallot.scheduling.spare import Spare, find_spare

_HALF_A_CARD: Final = CARD // 2


def is_large(view: View, demand: PodDemand) -> bool:
    """Whether smaller pods could keep this one out for ever: it takes most of a card, or more."""
    return view.least_usage(demand).total > _HALF_A_CARD


class ViewCluster:
    """A `Cluster` for one pass. It is cheap to make, and remembers what it has looked up."""

    def __init__(
        self,
        view: View,
        *,
        cache: Cache,
        jobs: Jobs,
        planner: Planner,
        preemption: Preemption,
        history: Mapping[str, float],
        preempt: bool,
    ) -> None:
        """`preempt` is the configuration's: whether priority may evict."""
        self._view = view
        self._cache = cache
        self._jobs = jobs
        self._planner = planner
        self._preemption = preemption
        self._history = history
        self._preempt = preempt
        # Those that `waiting` was given, by key. A newcomer is not in `jobs`.
        self._given: dict[str, Job] = {}
        # For each demand, the nodes that have cards for it.
        self._fitting: dict[bytes, frozenset[str]] = {}
        self._fitting_at = cache.version
        self._models: dict[str, list[str]] | None = None
        # The UIDs of the victims of `take`.
        self._taken: set[str] = set()
        # For each queue, its running jobs by key and the usage of its pods that are leaving.
        self._tenants: dict[str, tuple[dict[str, tuple[Running, Job]], Usage]] = {}
        # The spare work by key, and that which gives way to each kind of job.
        self._spare: dict[str, tuple[Running, Spare]] | None = None
        self._yielding: dict[tuple[int, bool, bool], list[Running]] = {}

    def waiting(self, job: Job) -> Waiting:
        """The job as the line knows it. It must have a waiting member."""
        return self._waiting(job, self._planner.shape(job))

    def newcomer(self, info: PodInfo) -> Waiting:
        """A single pod, for the line's questions about one that is not in it. It has no shape."""
        return self._waiting(Job.of_one(info), None)

    def _waiting(self, job: Job, shape: Hashable) -> Waiting:
        view, pod = self._view, job.pod
        self._given[job.key] = job
        each = (view.least_usage(info.demand) if info.demand else NO_USAGE for info in job.waiting)
        usage = sum(sorted(each, key=lambda part: part.total)[: job.needed], NO_USAGE)
        ends = [declared_seconds(info.pod) for info in job.waiting]
        # One that may use no queue is owed nothing, and nothing is done for it.
        allowed = not view.barred(pod)
        queue = view.queue_of(pod) or ""
        is_heir = any(self._cache.idle.is_heir(info.pod) for info in job.waiting)
        may_evict = allowed and not is_heir
        return Waiting(
            key=job.key,
            queue=queue if allowed else "",
            priority=job.priority,
            since=job.since,
            shape=(shape, allowed),
            usage=usage,
            large=may_evict and (job.needed > 1 or usage.total > _HALF_A_CARD),
            preempts=may_evict and self._preempt and pod.spec.preemption_policy != "Never",
            ends_in=max(filter(None, ends)) if all(ends) else None,
            # One without GPUs may be a launcher, which is made only once its workers run.
            is_awaited=job.runs_in_part or not any(info.demand for info in job.waiting),
            is_background=all(info.is_background for info in job.waiting),
            is_heir=is_heir,
        )

    def take(self, start: Start[JobPlan]) -> None:
        """Show a start on a snapshot. As in the cache, its victims count until they have gone."""
        assert isinstance(self._view, Snapshot), "only reservations change the cache"
        plan = start.room.plan
        self._taken.update(info.pod.uid for victim in plan.victims for info in victim.pods)
        for member in plan.members:
            self._view.add(member.info)

    def _job(self, waiting: Waiting) -> Job | None:
        """None for one that has lost its turn while the pass was paused."""
        job = self._jobs.get(waiting.key) or self._given.get(waiting.key)
        return job if job and job.waiting and not job.problem else None

    # Teams.

    @property
    def queues(self) -> QueueTree:
        return self._view.queues

    def usage(self, queue: str) -> Usage:
        return self._view.usage(queue)

    def history(self, queue: str) -> float:
        return self._history.get(queue, 0.0)

    def models(self, job: Waiting) -> Mapping[str, Collection[str]]:
        if self._models is None:
            self._models = {}
            for node in self._view.placer().fleet.names():
                spec = self._view.spec(node)
                for model in {gpu.model for gpu in spec.gpus()} if spec else ():
                    self._models.setdefault(model, []).append(node)
        found = self._job(job)
        demands = filter(None, (info.demand for info in found.waiting)) if found else ()
        wanted = {each.constraints for demand in demands for each in demand.containers.values()}
        return {
            model: nodes
            for model, nodes in self._models.items()
            if any(constraints.allows_model(model) for constraints in wanted)
        }

    # Who runs.

    def staying(self, queue: str) -> Usage:
        leaving = self._tenants_of(queue)[1]
        for child in self.queues[queue].children if queue in self.queues.teams else ():
            leaving += self.usage(child) - self.staying(child)
        return self.usage(queue) - leaving

    def running(self, queue: str) -> Iterable[Running]:
        return (running for running, _ in self._tenants_of(queue)[0].values())

    def spare(self, job: Waiting) -> Sequence[Running]:
        if job.is_heir or not self._cache.may_have_spare_work:
            return ()
        rights = job.priority, job.preempts, job.is_background
        if rights not in self._yielding:
            self._yielding[rights] = [
                running
                for running, spare in self._spare_work().values()
                if spare.yields_to(
                    priority=job.priority, preempts=job.preempts, is_background=job.is_background
                )
            ]
        return self._yielding[rights]

    def _spare_work(self) -> dict[str, tuple[Running, Spare]]:
        if self._spare is None:
            self._spare = {}
            for spare in find_spare(self._cache, self._preemption):
                job = spare.job
                if self._taken.isdisjoint(info.pod.uid for info in job.bound):
                    running = self._running(job, self._view.queue_of(job.pod) or "", job.bound)
                    self._spare[job.key] = running._replace(is_idle=spare.is_idle), spare
        return self._spare

    def _job_behind(self, victim: Running) -> Job:
        if self._spare and victim.key in self._spare:
            return self._spare[victim.key][1].job
        return self._tenants_of(victim.queue)[0][victim.key][1]

    def runs_below(self, job: Waiting) -> bool:
        return min(self._cache.priorities, default=job.priority) < job.priority

    def _tenants_of(self, queue: str) -> tuple[dict[str, tuple[Running, Job]], Usage]:
        if queue not in self._tenants:
            self._tenants[queue] = self._read_tenants(queue)
        return self._tenants[queue]

    def _read_tenants(self, queue: str) -> tuple[dict[str, tuple[Running, Job]], Usage]:
        view = self._view
        if queue:
            holders = self._cache.holders_in(queue)
        else:
            holders = [info for info in self._cache.tenants() if not view.queue_of(info.pod)]
        going = self._taken.union(*map(self._preemption.leaving, {info.node for info in holders}))
        found: dict[str, tuple[Running, Job]] = {}
        leaving = NO_USAGE
        for info in holders:
            pod = info.pod
            if view.holder(pod.uid) is None:
                continue
            # A user's claim goes with the pod that it was made for.
            user = info if pod.spec.containers else self._cache.claimed.owner(info)
            if pod.uid in going or (user and user.pod.uid in going):
                leaving += view.usage_of(info)
            # Neither a reservation nor a claim that outlasts its pods can be evicted.
            elif info.holding and user and user.pod.spec.node_name:
                uid = user.pod.uid
                gang = self._jobs.job_of(uid) if self._jobs.is_member(uid) else None
                job = gang or Job.of_one(user)
                if job.key not in found:
                    found[job.key] = self._running(job, queue, job.bound), job
        return found, leaving

    def _running(self, job: Job, queue: str, pods: Iterable[PodInfo]) -> Running:
        holders = (each for info in pods for each in (info, *self._cache.claimed.owned_by(info)))
        return Running(
            key=job.key,
            queue=queue,
            # Evicting the least urgent member would take the others along.
            priority=max((info.pod.spec.priority for info in job.bound), default=job.priority),
            started=job.started,
            usage=sum(map(self._view.usage_of, holders), NO_USAGE),
            stays=_is_service(job.pod),
            # One member usually saves for all.
            saved=max((checkpointed_at(info.pod) or 0 for info in job.bound), default=0),
            pods=len(job.bound),
            is_background=all(info.is_background for info in job.bound),
        )

    # Room.

    def may_fit(self, job: Waiting) -> bool:
        found = self._job(job)
        return found is not None and self._has_cards(found, frozenset())

    def _has_cards(self, job: Job, avoid: frozenset[str]) -> bool:
        """Whether some node has cards for its first member. Many queues share that answer."""
        demand = next(filter(None, (info.demand for info in job.waiting)), None)
        if demand is None or job.needed < len(job.waiting):
            return True
        key = encode(demand)
        if key not in self._fitting:
            placer = self._view.placer()
            ranking = placer.rank(demand, NO_HOST, list(placer.fleet.names()))
            self._fitting[key] = frozenset(ranking.fitting())
        return not self._fitting[key] <= avoid

    def fit(self, job: Waiting, avoid: frozenset[str]) -> Room[JobPlan] | None:
        found = self._job(job)
        if found is None or not self._has_cards(found, avoid):
            return None
        plan = self._planner.plan_job(self._view, found, avoid=avoid)
        if isinstance(plan, JobPlan):
            return Room(plan, self._usage_of(plan))
        # A start may have taken those cards. Finding that out once spares the others a plan.
        if self._fitting_at != self._cache.version:
            self._fitting_at = self._cache.version
            self._fitting.clear()
        return None

    def clear(
        self, job: Waiting, offered: Sequence[Offered], avoid: frozenset[str], permits: Permits
    ) -> Room[JobPlan] | None:
        found = self._job(job)
        if found is None:
            return None
        known = {each.job.key: each.job for each in offered}
        candidates = [
            Candidate(self._job_behind(each.job), each.cost, each.tier, each.is_spare)
            for each in offered
        ]

        def parts(victims: Sequence[Victim]) -> tuple[Running, ...]:
            """A member beyond its gang's minimum would come back alone."""
            each: list[Running] = []
            for victim in victims:
                whole = known[victim.job.key]
                alone = (self._running(victim.job, whole.queue, [info]) for info in victim.pods)
                members = (member._replace(is_idle=whole.is_idle) for member in alone)
                each += [whole] if victim.whole else members
            return tuple(each)

        least = self._minimum_of(found)
        plan = self._planner.choose_victims(
            self._view, least, candidates, avoid=avoid, permits=lambda these: permits(parts(these))
        )
        if plan is None:
            return None
        placed = {member.info.pod.uid for member in plan.members}
        plan = plan._replace(left=tuple(i for i in found.waiting if i.pod.uid not in placed))
        room = Room(plan, self._usage_of(plan), parts(plan.victims))
        # Carrying it out changes who runs, and may leave room over.
        self._tenants.clear()
        self._fitting.clear()
        self._yielding.clear()
        self._spare = None
        return room

    def _minimum_of(self, job: Job) -> Job:
        """Further members would take a job that is within quota beyond it. They can follow."""
        if job.needed >= len(job.waiting):
            return job
        request = Request(job, self._planner.channels)
        each = zip(request.shapes, request.minimum, strict=True)
        uids = {info.pod.uid for shape, count in each for info in shape.members[:count]}
        return replace(job, waiting=tuple(info for info in job.waiting if info.pod.uid in uids))

    def _usage_of(self, plan: JobPlan) -> Usage:
        return sum((self._view.usage_of(member.info) for member in plan.members), NO_USAGE)

    def keep(self, job: Waiting, stays_before: float) -> Emptying | None:
        found = self._job(job)
        if found is None or self._planner.never_fits(found) or self._over_quota(found, job):
            return None
        # A pod with no controller may never exit either, but its owner is likely to delete it.
        stays: Callable[[Pod], bool] = _is_service if stays_before == -inf else _never_exits

        def holds_on(pod: Pod) -> bool:
            return stays(pod) or (bool(pod.spec.node_name) and bound_at(pod) < stays_before)

        nodes = self._planner.nodes_to_keep(self._view, found, stays=holds_on)
        tenants = [info for node in nodes for info in self._view.tenants_on(node)]
        # Among whole cards, any that comes free is enough for a job of one card.
        if not nodes or (job.usage.total <= CARD and not any(map(self._is_small, tenants))):
            return None
        ending = (info.pod for info in tenants if not holds_on(info.pod))
        return Emptying(frozenset(nodes), [_declared_end(pod) for pod in ending])

    def _is_small(self, info: PodInfo) -> bool:
        return self._view.usage_of(info).total % CARD != 0

    def _over_quota(self, job: Job, waiting: Waiting) -> bool:
        """Whether a ResourceQuota refuses it, which no kept room would change."""
        if not self._view.accounts(job.namespace):
            return False
        members = job.waiting[: job.needed]
        wanted = [(info.pod, info.demand, 1) for info in members if info.demand]
        limits = self.queues.limited(waiting.queue) if waiting.queue else ()
        by_limit = not all(t.limit.allows(self.usage(t.name) + waiting.usage) for t in limits)
        return not by_limit and self._view.refuse_together(wanted) is not None


def _never_exits(pod: Pod) -> bool:
    return pod.spec.restart_policy == "Always" and not declared_seconds(pod)


def _is_service(pod: Pod) -> bool:
    return pod.belongs_to_its_node or (pod.controller is not None and _never_exits(pod))


def _declared_end(pod: Pod) -> float | None:
    seconds = declared_seconds(pod)
    return bound_at(pod) + seconds if seconds and pod.spec.node_name else None
