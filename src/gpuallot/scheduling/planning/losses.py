"""What evicting some pods entails: the rest of their gangs, its cost, and whether it is allowed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from collections.abc import Set as AbstractSet
from copy import copy
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from gpuallot.model.claims import has_own_claims
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import NO_HOST
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.disruptions import Disruptions
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.planning.plan import Candidate, Victim
from gpuallot.scheduling.snapshot import Snapshot, View

# The UIDs of pods.
Gone: TypeAlias = frozenset[str]
# The caller's rule for a set of victims. What it allows, it must allow of any part of that set.
Permits: TypeAlias = Callable[[Sequence[Victim]], bool]


def any_victims(_victims: Sequence[Victim]) -> bool:
    """The rule that allows all."""
    return True


class Member(NamedTuple):
    """A running pod of a candidate."""

    info: PodInfo
    # The candidate's position.
    job: int
    cost: float
    # What the view counts for it: the pod, unless it has no grant, and the claims that end with it.
    holders: tuple[PodInfo, ...]
    budget: str | None
    evictable: bool


class Losses:
    """The candidates' pods, and the rules for evicting sets of them."""

    def __init__(
        self,
        view: View,
        cache: Cache,
        disruptions: Disruptions,
        candidates: Iterable[Candidate],
        *,
        permits: Permits = any_victims,
        going: Collection[Pod] = (),
    ) -> None:
        """Of equals, the first candidates go first. `going` are pods that another will evict."""
        self.candidates: list[Candidate] = []
        self.members: dict[str, Member] = {}
        self._disruptions = disruptions
        self._permits = permits
        self._pods: list[Gone] = []
        taken = {pod.uid for pod in going}
        for candidate in candidates:
            job = candidate.job
            # Members that are about to be bound would be left without the others.
            if any(info.pod.uid in cache.reservations for info in job.waiting):
                continue
            there = [
                i for i in job.bound if not (i.pod.uid in taken or disruptions.is_evicted(i.pod))
            ]
            for info in there:
                self.members[info.pod.uid] = Member(
                    info=info,
                    job=len(self.candidates),
                    cost=candidate.cost / len(job.bound),
                    holders=_holders(view, cache, info, job),
                    budget=disruptions.budget_of(info.pod),
                    evictable=disruptions.may_evict(info.pod),
                )
            if there:
                self.candidates.append(candidate)
                self._pods.append(frozenset(info.pod.uid for info in there))
        guarded = (member.info.pod for member in self.members.values() if member.budget)
        self._allowances = disruptions.allowances(guarded, going)
        self._places = {uid: place for place, uid in enumerate(self.members)}

    def thrifty(self) -> "Losses | None":
        """The same, with each guarded pod dearer than all others. None if no pod is guarded."""
        if not self._allowances:
            return None
        dear, other = self.cost(self.members) + 1, copy(self)
        other.members = {
            uid: member._replace(cost=member.cost + dear) if member.budget else member
            for uid, member in self.members.items()
        }
        return other

    def evictable(self) -> list[str]:
        """The pods that could go, if with their gangs."""
        verdicts: dict[Gone | None, bool] = {None: False}
        found = []
        for uid in self.members:
            entailed = self.entailed([uid], frozenset())
            if entailed not in verdicts:
                verdicts[entailed] = entailed is not None and self._within_budgets(entailed)
            if verdicts[entailed]:
                found.append(uid)
        return found

    def entailed(self, pods: Iterable[str], gone: AbstractSet[str]) -> Gone | None:
        """These pods, and the rest of each gang that they leave short. None if one can't go."""
        more = {uid for uid in pods if uid not in gone}
        for job in {self.members[uid].job for uid in more}:
            own = self._pods[job]
            if len(own) > 1 and not self._survives(job, own - more - gone):
                more |= own - gone
        return frozenset(more) if all(self.members[uid].evictable for uid in more) else None

    def allows(self, gone: AbstractSet[str]) -> bool:
        """Whether the budgets and the caller do."""
        if not self._within_budgets(gone):
            return False
        return self._permits is any_victims or self._permits(self.victims(gone))

    def cost(self, pods: Iterable[str]) -> float:
        # Sums of the same parts in another order must still tie.
        return round(sum(self.members[uid].cost for uid in pods), 9)

    def harm(self, pods: Collection[str]) -> tuple[float, ...]:
        """Lower is better. At equal cost: fewer pods, lower tiers, and fewer jobs ended."""
        members = [self.members[uid] for uid in pods]
        jobs = Counter(member.job for member in members)
        return (
            self.cost(pods),
            len(pods),
            sum(self.candidates[member.job].tier for member in members),
            sum(count == len(self._pods[job]) for job, count in jobs.items()),
            sum(jobs),
            # A gang's last ranks are the ones beyond its minimum.
            -sum(map(self._places.__getitem__, pods)),
        )

    def units(self, pods: Iterable[str]) -> list[Gone]:
        """The smallest sets in which these pods can go or stay."""
        found = (
            self.entailed([uid], frozenset()) for uid in sorted(pods, key=self._places.__getitem__)
        )
        return list(dict.fromkeys(filter(None, found)))

    def job_of(self, uid: str) -> Gone:
        """All pods of the job that this one is in."""
        return self._pods[self.members[uid].job]

    def victims(self, gone: Iterable[str]) -> tuple[Victim, ...]:
        by_job: defaultdict[int, list[PodInfo]] = defaultdict(list)
        for uid in sorted(gone, key=self._places.__getitem__):
            by_job[self.members[uid].job].append(self.members[uid].info)
        return tuple(
            Victim(self.candidates[job].job, tuple(pods), whole=len(pods) == len(self._pods[job]))
            for job, pods in by_job.items()
        )

    def remove(self, view: Snapshot, pods: Iterable[str]) -> None:
        for member in map(self.members.__getitem__, pods):
            for holder in member.holders:
                view.remove(holder.pod.uid)
            if not _counts_itself(member):
                view.add_room(member.info.node, member.info.host)

    def restore(self, view: Snapshot, pods: Iterable[str]) -> None:
        for member in map(self.members.__getitem__, pods):
            for holder in member.holders:
                view.add(holder)
            if not _counts_itself(member):
                view.add_room(member.info.node, NO_HOST - member.info.host)

    def note_failure(self) -> None:
        """Have the search made again when one of the budgets eases."""
        self._disruptions.note_in_the_way(self._allowances)

    def _survives(self, job: int, left: AbstractSet[str]) -> bool:
        running = self.candidates[job].job
        if running.gang is None or len(left) < running.gang.minimum:
            return False
        pods = [self.members[uid].info.pod for uid in left] if running.gang.roles else []
        return not pods or replace(running, bound=()).suffices(pods)

    def _within_budgets(self, gone: Iterable[str]) -> bool:
        if not self._allowances:
            return True
        spent = Counter(filter(None, (self.members[uid].budget for uid in gone)))
        return all(count <= self._allowances[budget] for budget, count in spent.items())


def _holders(view: View, cache: Cache, info: PodInfo, job: Job) -> tuple[PodInfo, ...]:
    uids = [info.pod.uid]
    if info.pod.spec.resource_claims and has_own_claims(info.pod):
        # Pods that are one job only because they share a claim always go together.
        together = [info] if job.gang else job.bound
        uids += cache.claimed.ending_on(info.node, {each.pod.uid for each in together})
    return tuple(filter(None, map(view.holder, uids)))


def _counts_itself(member: Member) -> bool:
    return bool(member.holders) and member.holders[0].pod.uid == member.info.pod.uid
