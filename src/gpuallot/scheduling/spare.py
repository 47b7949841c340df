"""Work that gives way to a waiting job first: background shares, and pods idle past their time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import host_of
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.preemption import Preemption


class Spare(NamedTuple):
    """A running job that is idle past its timeout, or else background work."""

    job: Job
    is_idle: bool

    def yields_to(self, *, priority: int, preempts: bool, is_background: bool) -> bool:
        """Whether a waiting job may have its room, unless that is an heir.

        Background work of a higher priority stays, or its replacement would preempt in return.
        """
        return self.is_idle or (preempts and not is_background and self.job.priority <= priority)


def find_spare(cache: Cache, preemption: Preemption) -> list[Spare]:
    """The youngest background work first, then the jobs that have been idle longest."""
    idle = list(_idle_jobs(cache, preemption.jobs))
    taken = {info.pod.uid for job in idle for info in job.bound}
    background = [Job.of_one(info) for info in cache.background() if info.pod.uid not in taken]
    background.sort(key=lambda job: (-job.since, job.key))
    return [
        Spare(job, is_idle)
        for jobs, is_idle in ((background, False), (idle, True))
        for job in jobs
        if all(_may_go(preemption, info.pod) for info in job.bound)
    ]


def _idle_jobs(cache: Cache, jobs: Jobs) -> Iterator[Job]:
    seconds, seen = cache.idle.seconds, set[str]()
    for uid in sorted(seconds, key=seconds.__getitem__, reverse=True):
        info = None if uid in seen else cache.running(uid)
        if info is None or not cache.idle.has_expired(info.pod):
            continue
        job = _job_of(cache, jobs, info)
        uids = [member.pod.uid for member in job.bound]
        if uids == [uid] or (seen.isdisjoint(uids) and _is_idle(cache, job)):
            yield job
        seen.update(uids)


def _is_idle(cache: Cache, job: Job) -> bool:
    """Whether all of it has opted in, and all that has cards has been idle for its timeout."""
    with_cards = {info.pod.uid for info in job.bound if cache.running(info.pod.uid)}
    return bool(with_cards) and all(
        cache.idle.has_expired(info.pod)
        if info.pod.uid in with_cards
        else cache.opt_ins.idle_timeout(info.pod) is not None
        for info in job.bound
    )


def _may_go(preemption: Preemption, pod: Pod) -> bool:
    """A job is tied to its victims' room until they have gone, whatever else comes free."""
    return preemption.may_evict(pod) and not (pod.may_linger or preemption.is_evicted(pod))


def _job_of(cache: Cache, jobs: Jobs, info: PodInfo) -> Job:
    """Pods that share a claim count as one job, since its cards are free only without them all."""
    if jobs.is_member(info.pod.uid) and (gang := jobs.job_of(info.pod.uid)):
        return gang
    if not cache.claimed.user(info.pod.uid):
        return Job.of_one(info)
    sharers = [each for each in cache.claimed.sharers(info) if not jobs.is_member(each.pod.uid)]
    return replace(Job.of_one(info), bound=(info, *sharers))


class Prospects:
    """Tells which single pods have to join the line, which alone evicts spare work.

    It errs towards yes, and holds for the cache as it was when this was made.
    """

    def __init__(self, cache: Cache, preemption: Preemption, *, preempt: bool) -> None:
        """`preempt` is the configuration's: whether priority may evict."""
        self._cache = cache
        self._preemption = preemption
        self._preempt = preempt
        self._by_node: defaultdict[str, list[Spare]] = defaultdict(list)
        for each in find_spare(cache, preemption):
            for node in {info.node for info in each.job.bound}:
                self._by_node[node].append(each)

    @property
    def nodes(self) -> Collection[str]:
        """Those that have spare work."""
        return self._by_node.keys()

    def helps(self, pod: Pod, demand: PodDemand, nodes: Collection[str]) -> bool:
        """Whether the pod would fit on one of these nodes, but for spare work and lesser pods."""
        return any(self.tries(pod, demand, nodes))

    def tries(self, pod: Pod, demand: PodDemand, nodes: Collection[str]) -> Iterator[bool]:
        """That answer node by node, so that a caller can pause."""
        cache = self._cache
        if cache.idle.is_heir(pod):
            return
        if cache.exceeds_quota(pod, demand):
            yield self._eases_quota(pod, demand)
            return
        for node, spare in self._by_node.items():
            going = self._yielding(pod, demand, spare) if node in nodes else None
            if going:
                going |= self._outranked(pod, node) | self._preemption.leaving(node)
                going |= set(cache.claimed.ending_on(node, going))
                yield self._fits(pod, demand, node, going) and not self._fits(pod, demand, node, ())

    def _preempts(self, pod: Pod) -> bool:
        return self._preempt and pod.spec.preemption_policy != "Never"

    def _yielding(self, pod: Pod, demand: PodDemand, spare: Iterable[Spare]) -> set[str]:
        """The UIDs of the pods of that spare work which gives way to this one."""
        priority, preempts = pod.spec.priority, self._preempts(pod)
        is_background = PodInfo(pod, "", None, demand=demand).is_background
        return {
            info.pod.uid
            for each in spare
            if each.yields_to(priority=priority, preempts=preempts, is_background=is_background)
            for info in each.job.bound
        }

    def _outranked(self, pod: Pod, node: str) -> set[str]:
        tenants = self._cache.tenants_on(node) if self._preempts(pod) else ()
        return {info.pod.uid for info in tenants if info.pod.spec.priority < pod.spec.priority}

    def _eases_quota(self, pod: Pod, demand: PodDemand) -> bool:
        """Whether its namespace's spare work is what its quota lacks. A queue's pod is in line."""
        cache, going = self._cache, set[str]()
        for node, spare in self._by_node.items():
            own = (each for each in spare if each.job.namespace == pod.namespace)
            if uids := self._yielding(pod, demand, own):
                going.update(uids, cache.claimed.ending_on(node, uids))
        allowed = cache.without(pod.uid, *going).allowed(pod)
        return bool(going) and not cache.placer().least_excess(demand, allowed)

    def _fits(self, pod: Pod, demand: PodDemand, node: str, without: Collection[str]) -> bool:
        cache = self._cache
        view = cache.without(pod.uid, *without)
        # A pod that has only claims is not among the holders, but has CPU and RAM.
        for info in filter(None, map(cache.claimed.user, without)):
            if info.node == node and not cache.holder(info.pod.uid):
                view.add_room(node, info.host)
        left = view.room(node) - host_of(pod)
        return min(left.cpu_milli, left.ram_mib) >= 0 and view.fit(pod, demand, node) is not None
