"""Whose eviction would make room for a pod. No I/O and no clock, like the cache that it reads."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import host_of
from gpuallot.placement.nodes import Offer
from gpuallot.placement.quota import over_quota
from gpuallot.placement.victims import Candidate, choose_victims, harm
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.disruptions import Disruptions
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.planning.channels import Channels
from gpuallot.scheduling.planning.losses import Losses
from gpuallot.scheduling.planning.plan import Candidate as RunningJob
from gpuallot.scheduling.planning.request import Request
from gpuallot.scheduling.planning.sites import Sites
from gpuallot.scheduling.planning.trial import Setting
from gpuallot.scheduling.planning.victims import find_victims
from gpuallot.scheduling.reservations import State


class PreemptionPlan(NamedTuple):
    """How one node could take the pod."""

    offer: Offer
    victims: list[Pod]
    # Waiting pods of lower priority that would lose the room held for them, by UID.
    displaced: list[str]

    @property
    def harm(self) -> tuple[float, ...]:
        return *harm([victim.spec.priority for victim in self.victims]), len(self.displaced)


class Preemption(Disruptions):
    """Chooses a single pod's victims, by whole jobs and within their disruption budgets."""

    def __init__(self, cache: Cache, jobs: Jobs) -> None:
        super().__init__(cache)
        self.jobs = jobs

    def outranks_any(self, pod: Pod) -> bool:
        lowest = min(self._cache.priorities, default=pod.spec.priority)
        return pod.spec.preemption_policy != "Never" and pod.spec.priority > lowest

    def promising(self, pod: Pod, nodes: Iterable[str]) -> Iterator[tuple[float, str]]:
        """Each node that might be cleared, after the least that its highest victim could be."""
        for node in nodes:
            priorities = [tenant.pod.spec.priority for tenant in self._cache.tenants_on(node)]
            lowest = min(priorities, default=pod.spec.priority)
            if self.leaving(node):
                yield harm(())[0], node
            elif lowest < pod.spec.priority:
                yield lowest, node

    def outranked(self, job: Job, tenants: Iterable[PodInfo]) -> list[RunningJob]:
        """These tenants' jobs that `job` may preempt: those of lower priority in its own queue."""
        cache, found = self._cache, dict[str, Job]()
        queue = cache.queue_of(job.pod)
        for tenant in tenants:
            pod = tenant.pod
            if pod.spec.node_name and cache.queue_of(pod) == queue:
                other = self.jobs.job_of(pod.uid) if self.jobs.is_member(pod.uid) else None
                other = other or Job.of_one(tenant)
                found[other.key] = other
        # One member's priority is enough to protect a gang, since the others would take it along.
        ranked = (
            (max((i.pod.spec.priority for i in j.bound), default=0), j) for j in found.values()
        )
        lower = [RunningJob(j, len(j.bound), tier) for tier, j in ranked if tier < job.priority]
        # The youngest have the least work to lose.
        return sorted(lower, key=lambda each: -each.job.since)

    def breaks_a_gang(self, going: Collection[Pod]) -> bool:
        """Whether evicting just these pods would leave some gang running short of its minimum."""
        uids = {pod.uid for pod in going}
        members = filter(self.jobs.is_member, uids)
        for job in filter(None, set(map(self.jobs.job_of, members))):
            left = [i.pod for i in job.bound if not (i.pod.uid in uids or self.is_evicted(i.pod))]
            if left and not replace(job, bound=()).suffices(left):
                return True
        return False

    def clear(
        self, pod: Pod, demand: PodDemand, node: str, going: Collection[Pod] = ()
    ) -> PreemptionPlan | None:
        """Find the least harmful way to make room.

        `going` are pods that kube-scheduler will evict, with ours, which must then be on the node.
        """
        cache, queue = self._cache, self._cache.queue_of(pod)
        foreign = (o for o in going if cache.holder(o.uid) and cache.queue_of(o) != queue)
        if any(foreign):
            return None
        gone = {pod.uid, *(other.uid for other in going), *self.leaving(node)}
        lower = [
            tenant
            for tenant in cache.tenants_on(node)
            if tenant.pod.spec.priority < pod.spec.priority
            and tenant.pod.uid not in gone
            and cache.queue_of(tenant.pod) == queue
        ]
        nominated = (cache.reservation(t.pod.uid, State.NOMINATED) for t in lower)
        held = [each.pod.uid for each in nominated if each and not each.is_planned]
        gone.update(held)
        if any(self.jobs.is_member(each.uid) for each in (*going, *(t.pod for t in lower))):
            victims = self._whole_jobs(pod, demand, node, lower, gone, going)
        else:
            victims = self._single_pods(demand, node, lower, gone, going)
        if victims is None:
            return None
        uids = {victim.uid for victim in victims}
        offer = cache.offer_without(pod, demand, node, gone | uids)
        if offer is None or (not going and self._crowded_out(pod, node, gone | uids)):
            return None
        # A pod over quota waits: it doesn't evict its own team to get under it.
        allowed = cache.seen_by(pod).allowed(pod)
        if uids and not going and over_quota(offer.placement.holding, allowed, cache.spec(node)):
            return None
        evicted = gone.difference(held) | uids
        beside = cache.offer_without(pod, demand, node, evicted) if held else offer
        return PreemptionPlan(beside or offer, victims, [] if beside else held)

    def _single_pods(
        self,
        demand: PodDemand,
        node: str,
        lower: list[PodInfo],
        gone: Collection[str],
        going: Collection[Pod],
    ) -> list[Pod] | None:
        """The victims on a node where each pod stands alone."""
        # The youngest have the least work to lose.
        lower = sorted(lower, key=lambda t: t.pod.metadata.creation_timestamp or "", reverse=True)
        candidates = list(filter(None, map(self._candidate, lower)))
        staying = self._cache.without(*gone, *(each.uid for each in candidates)).ledger(node)
        if staying is None:
            return None
        disruptions = self.allowances((tenant.pod for tenant in lower), going)
        chosen = choose_victims(demand, staying, candidates, disruptions)
        if chosen is None:
            self.note_in_the_way(disruptions)
            return None
        uids = {candidate.uid for candidate in chosen}
        return [tenant.pod for tenant in lower if tenant.pod.uid in uids]

    def _whole_jobs(
        self,
        pod: Pod,
        demand: PodDemand,
        node: str,
        lower: list[PodInfo],
        gone: Collection[str],
        going: Collection[Pod],
    ) -> list[Pod] | None:
        """The victims on a node that has members of gangs, by the search that gangs use."""
        cache = self._cache
        if self.breaks_a_gang(going):
            return None
        view = cache.without(*gone)
        for other in going:
            if not cache.holder(other.uid):
                view.add_room(node, host_of(other))
        job = Job.of_one(PodInfo(pod, "", None, host_of(pod), demand))
        # The stock filters have passed the node, so it needs no labels.
        setting = Setting(cache, Sites({}, [node]), Channels())
        plan = find_victims(
            view,
            setting,
            Request(job, setting.channels),
            setting.sites.flags([node]),
            candidates=self.outranked(job, lower),
            losses_of=partial(Losses, view, cache, self, going=going),
        )
        if plan is None:
            return None
        victims = [info.pod for victim in plan.victims for info in victim.pods]
        if going and any(victim.spec.node_name != node for victim in victims):
            return None
        return victims

    def _crowded_out(self, pod: Pod, node: str, gone: Collection[str]) -> bool:
        """By pods that were promised the node, maybe after the stock filters let this one by."""
        cache, asks = self._cache, host_of(pod)
        pods = [tenant.pod for tenant in cache.tenants_on(node)]
        rivals = [other for other in pods if cache.held(other.uid) and other.uid not in gone]
        if not rivals:
            return False
        room = cache.without(*gone).room(node)
        short = asks.cpu_milli > max(room.cpu_milli, 0) or asks.ram_mib > max(room.ram_mib, 0)
        return short or any(_shuns(pod, rival) or _shuns(rival, pod) for rival in rivals)

    def _candidate(self, tenant: PodInfo) -> Candidate | None:
        pod, holding = tenant.pod, tenant.holding
        if not (holding and self.may_evict(pod)):
            return None
        return Candidate(pod.uid, pod.spec.priority, holding, self.budget_of(pod))


def _shuns(pod: Pod, other: Pod) -> bool:
    """Errs towards yes: namespaces are not looked at."""
    selectors = (term.label_selector for term in pod.spec.affinity.pod_anti_affinity.required)
    return any(selector.selects(other.metadata.labels) for selector in selectors if selector)
