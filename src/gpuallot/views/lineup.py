"""Control's pass over the line of waiting jobs, run again on what was read of a cluster."""

from functools import cached_property
from math import inf
from typing import Final

from gpuallot.dialects import demand_or_none
from gpuallot.dialects.claims import with_claims
from gpuallot.kube.pods import nominated_node
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.demand import PodDemand
from gpuallot.model.line_record import NO_RECORD, Eviction, LineRecord, read_record
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import refuse_node
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.cluster import ViewCluster
from gpuallot.scheduling.line.enlisting import joins_line
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.types import Kept, Place, Start
from gpuallot.scheduling.planning.plan import Candidate, JobPlan, NoRoom
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.preemption import Preemption
from gpuallot.scheduling.spare import Prospects
from gpuallot.views.claims import named_by
from gpuallot.views.state import ClusterState

_NO_DEMAND: Final = PodDemand(containers={}, stages=((),))


class Lineup:
    """The jobs of a cluster, and what control's next pass would do with those that wait.

    It has a cache of its own, which nobody else may change.
    """

    def __init__(self, cluster: ClusterState) -> None:
        self.cluster = cluster
        self.cache = cluster.cache()
        self.jobs = cluster.jobs(self.cache)
        # By the job's key.
        self.starts: dict[str, Start[JobPlan]] = {}
        self.evictions = {each.job: each for each in _record_of(cluster).evictions}
        self._preemption = Preemption(self.cache, self.jobs)
        self._planner = Planner(self.cache, self._preemption)
        self._line = Line(hold_after_seconds=cluster.config.control.hold_after_seconds)
        self._after = self.cache.snapshot()
        self._view = ViewCluster(
            self._after,
            cache=self.cache,
            jobs=self.jobs,
            planner=self._planner,
            preemption=self._preemption,
            history=self.cache.history,
            preempt=cluster.config.control.preempt,
        )
        if cluster.sees_all:
            self._take_over()
            self._run()

    def _take_over(self) -> None:
        """Learn what a new leader would: who is in line, and what is held for whom."""
        cluster, cache = self.cluster, self.cache
        after = cluster.config.control.hold_after_seconds
        for budget in cluster.budgets:
            self._preemption.on_budget(None, budget)
        prospects = self._prospects(at=cluster.now)
        for pod in cluster.pods:
            joins = joins_line(cache, pod, now=cluster.now, hold_after_seconds=after)
            if joins or self._is_helped(pod, prospects):
                self.jobs.enlist(pod)
        for job in self.jobs.waiting():
            self._read_claims(job)
        for eviction in self.evictions.values():
            for victim in self.victims_of(eviction):
                self._preemption.note_evicted(victim.pod, inf)
        hold_promised(cache, self.jobs, cluster)

    def _prospects(self, *, at: float) -> Prospects:
        """The work that gives way at that moment, if the pods that are idle now stay so."""
        cluster = self.cluster
        seconds = {uid: tally.idle_at(cluster.now) for uid, tally in cluster.tallies.items()}
        self.cache.idle.set({uid: cluster.now - s for uid, s in seconds.items() if s}, now=at)
        return Prospects(self.cache, self._preemption, preempt=cluster.config.control.preempt)

    def _is_helped(self, pod: Pod, prospects: Prospects) -> bool:
        """Whether a single pod that was turned down would fit in the room of that work."""
        if not prospects.nodes or pod.spec.node_name or not pod.turned_down:
            return False
        if pod.spec.scheduler_name != names.SCHEDULER or self.jobs.is_member(pod.uid):
            return False
        demand = demand_or_none(pod)
        if demand is None or pod.metadata.deletion_timestamp:
            return False
        hosts = ((name, self.cache.host(name)) for name in prospects.nodes)
        allowed = {name for name, host in hosts if not (host and refuse_node(pod, host))}
        return prospects.helps(pod, demand, allowed)

    def awaits_timeouts(self, pod: Pod) -> bool:
        """Whether the pod gets room once the pods that are idle now reach their timeouts."""
        if not self.cluster.sees_all or not self.cluster.has_idle_timeouts:
            return False
        later = self._is_helped(pod, self._prospects(at=inf))
        return not self._is_helped(pod, self._prospects(at=self.cluster.now)) and later

    def _read_claims(self, job: Job) -> None:
        """A claim that members share has its cards once."""
        counted: set[str] = set()
        for info in (info for info in job.waiting if has_own_claims(info.pod)):
            claims, limits = named_by(info.pod, self.cluster), info.demand or _NO_DEMAND
            self._planner.channels.learn(info.pod, claims)
            together = with_claims(limits, (c for c in claims if c.name not in counted))
            counted.update(claim.name for claim in claims)
            if together is not limits:
                self.jobs.on_claims(info.pod, together)

    def _run(self) -> None:
        for job in self.jobs.waiting():
            promised = job.key in self.evictions or nominated_node(job.pod)
            if job.waiting and not job.problem and not promised:
                self._line.put(self._view.waiting(job))
        if self.cluster.control:
            self._line.pin(self._kept_by_control())
        for step in self._line.run(self._view, now=self.cluster.now):
            if isinstance(step, Start):
                self.starts[step.job.key] = step
                self._view.take(step)

    def _kept_by_control(self) -> Kept | None:
        room = _record_of(self.cluster).kept
        holder = next((job for job in self._line if room and job.key == room.job), None)
        if not (room and holder):
            return None
        return Kept(holder, frozenset(room.nodes), since=self.cluster.now, until=room.until)

    @cached_property
    def places(self) -> dict[str, Place]:
        """Of the jobs that the pass leaves waiting, by key."""
        return self._line.places(self._view)

    @property
    def kept(self) -> Kept | None:
        return self._line.kept

    def shut_to(self, pod: Pod) -> frozenset[str]:
        """The kept nodes, if this single pod may not use them."""
        if self.kept is None:
            return frozenset()
        newcomer = self._view.waiting(self.jobs.job_of(pod.uid) or Job.of_one(self.cache.read(pod)))
        return self._line.shut_to(newcomer, self._view, now=self.cluster.now)

    def never_fits(self, job: Job) -> NoRoom | None:
        """What the job would lack even in an empty cluster."""
        return self._planner.never_fits(job)

    def lacks(self, job: Job) -> NoRoom | None:
        """What the job lacks once those that go before it have started."""
        found = self._planner.plan_job(self._after, job)
        return found if isinstance(found, NoRoom) else None

    def in_the_way(self, job: Job) -> list[PodInfo]:
        """The fewest pods whose end would let the job start, whether or not it may evict them."""
        cache, jobs = self.cache, self.jobs
        tenants = (info for info in cache.tenants() if info.holding and info.pod.spec.node_name)
        singles = (Job.of_one(info) for info in tenants if not jobs.is_member(info.pod.uid))
        running = (*singles, *(gang for gang in jobs.gangs() if gang.bound and gang is not job))
        # With no budgets: a pod that is protected is in the way all the more.
        plan = Planner(cache, Preemption(cache, jobs)).choose_victims(
            cache.snapshot(),
            job,
            [Candidate(each, cost=len(each.bound)) for each in running],
            permits=lambda _: True,
        )
        return leavers_of(plan) if plan else []

    def victims_of(self, eviction: Eviction) -> list[PodInfo]:
        """Those that have yet to go."""
        return [self.cache.read(pod) for pod in self.cluster.pods if pod.uid in eviction.victims]


def leavers_of(plan: JobPlan) -> list[PodInfo]:
    """The pods that have to go before the plan's members are bound."""
    return [*(info for victim in plan.victims for info in victim.pods), *plan.leaving]


def hold_promised(cache: Cache, jobs: Jobs, cluster: ClusterState, asker: str = "") -> list[str]:
    """Hold the room of pods that have evicted others, but for the pod with the UID `asker`.

    Control does so, or the room that victims have left would look free. Returns the nodes.
    """
    preemption, evictions = Preemption(cache, jobs), _record_of(cluster).evictions
    planned = {uid: each for each in evictions for uid in each.members}
    for pod in cluster.pods:
        plan = planned.get(pod.uid)
        node = plan.members[pod.uid] if plan else nominated_node(pod)
        demand = demand_or_none(pod) if node else None
        if not node or not demand or pod.spec.node_name or pod.uid == asker:
            continue
        going = [*preemption.leaving(node), *(plan.victims if plan else ())]
        if offer := cache.offer_without(pod, demand, node, going):
            cache.hold(pod, offer, 0, nominated=True)
    return sorted({hold.node for hold in cache.reservations.values()})


def _record_of(cluster: ClusterState) -> LineRecord:
    """A leader passes over one that it can't read, too."""
    try:
        return read_record(cluster.control.metadata.annotations) if cluster.control else NO_RECORD
    except ValueError:
        return NO_RECORD
