"""One job's turn in a pass: free room, else that of spare work, of borrowers or of lesser jobs."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Final, Generic

from gpuallot.scheduling.line.fair_share import FairShare, only_borrowed
from gpuallot.scheduling.line.holds import Holds
from gpuallot.scheduling.line.types import (
    Cause,
    Cluster,
    Offered,
    Plan,
    Room,
    Running,
    Start,
    Waiting,
    Why,
)

# What an eviction costs each card beside unsaved work: the job has to find room and start again.
# With much less, a wide job that has just saved is evicted where one card would do.
EVICTION_SECONDS: Final = 900
# Below any priority, so that these go first.
_BACKGROUND_TIER: Final = -(2**33)
_IDLE_TIER: Final = -(2**32)
_NOWHERE: Final = frozenset[str]()


class Turns(Generic[Plan]):
    """Decides for one job at a time, and remembers what didn't fit."""

    def __init__(
        self, cluster: Cluster[Plan], *, share: FairShare, holds: Holds, now: float
    ) -> None:
        self.cluster = cluster
        self.share = share
        self._holds = holds
        self._now = now
        # The earliest time at which an answer changes by itself.
        self.due: float | None = None
        self._no_room: set[Hashable] = set()
        # By key, since the last start. A job that room is kept for has more than one turn.
        self._refused: dict[str, Why] = {}
        self._started: set[str] = set()

    def choose_holds(self, large: Sequence[Waiting]) -> None:
        """Decide what is kept, given the oldest large job of each kind."""
        overdue = []
        for job in large:
            at = self._holds.due(job)
            if at <= self._now:
                overdue.append(job)
            else:
                self._again_at(at)
        self._holds.choose(overdue, self.share, self.cluster, self._now)
        if kept := self._holds.kept:
            # A node that won't empty is given up even if nothing happens.
            self._again_at(kept.job.since + 2 * self._holds.period(kept.job, self._now))

    def before(self, start: Start[Plan]) -> None:
        """Note a start, while what was kept for the job still is."""
        self._holds.note_start(start.job, self._now)
        self._started.add(start.job.key)

    def after(self, start: Start[Plan]) -> None:
        """Go on from a start, whose victims may leave room for jobs that were passed over."""
        self._refused.clear()
        if start.room.victims:
            self._no_room.clear()
            self._again_at(self._now)

    def hopeless(self, job: Waiting) -> Why | None:
        """Why the job can't start whatever its rank, where that is quick to see."""
        cluster = self.cluster
        if cluster.may_fit(job) or self.share.is_owed(cluster, job):
            return None
        if (job.preempts and cluster.runs_below(job)) or cluster.spare(job):
            return None
        if self.share.over_limit(cluster, job.queue, job.usage):
            return Why.LIMIT
        return _lacks_room(job)

    def has_room(self, job: Waiting) -> bool:
        """Whether the job fits as things are, on any nodes."""
        return self._fit(job, _NOWHERE) is not None

    def take(self, job: Waiting) -> Start[Plan] | Why:
        """Find the job room in the least harmful way that it has a right to."""
        if job.key in self._started:
            # It was put back. With one start for each job, a pass always ends.
            self._again_at(self._now)
            return Why.UNTRIED
        result = self._refused.get(job.key) or self._try(job)
        if isinstance(result, Why):
            self._refused[job.key] = result
        return result

    def _try(self, job: Waiting) -> Start[Plan] | Why:
        cluster, share = self.cluster, self.share
        if self._holds.takes_kept_limit(job, share, cluster):
            return Why.LIMIT_KEPT
        owed = share.is_owed(cluster, job)
        shut = self._holds.shut_to(job, share, cluster, self._now)
        borrowed = share.borrowed_nodes(cluster, job) if owed else _NOWHERE
        limited = share.over_limit(cluster, job.queue, job.usage)
        room = None if limited else self._free_room(job, shut, borrowed)
        if room:
            return Start(job, room, Cause.ROOM)
        spare = [_offer_spare(victim) for victim in cluster.spare(job)]
        room = cluster.clear(job, spare, shut, _anyone) if spare else None
        if room:
            return Start(job, room, _cause_of(room.victims))
        why = _lacks_room(job)
        if owed and not job.is_heir:
            reclaimed = self._reclaim(job, spare, shut | borrowed)
            if isinstance(reclaimed, Room):
                return Start(job, reclaimed, Cause.RECLAIM)
            why = reclaimed
        elif limited:
            why = Why.LIMIT
        room = self._preempt(job, spare, shut)
        if room:
            return Start(job, room, Cause.PRIORITY)
        return Why.KEPT if shut and not limited and cluster.may_fit(job) else why

    def _free_room(
        self, job: Waiting, shut: frozenset[str], borrowed: frozenset[str]
    ) -> Room[Plan] | None:
        kept = self._holds.kept
        # A job that may use kept nodes still does so only if it has to.
        spared = kept.nodes if kept and kept.job.key != job.key else _NOWHERE
        for avoid in (spared | borrowed, shut | borrowed, spared) if borrowed else (spared, shut):
            if room := self._fit(job, avoid):
                return room
        return None

    def _fit(self, job: Waiting, avoid: frozenset[str]) -> Room[Plan] | None:
        # Under a limit, what fits depends on the queue too.
        question = job.shape, avoid, job.queue if self.share.limits(job.queue) else ""
        if question in self._no_room or not self.cluster.may_fit(job):
            return None
        room = self.cluster.fit(job, avoid)
        if room is None:
            self._no_room.add(question)
        return room

    def _reclaim(
        self, job: Waiting, spare: list[Offered], avoid: frozenset[str]
    ) -> Room[Plan] | Why:
        cluster, share = self.cluster, self.share
        debtors = share.debtors(cluster, job, cluster.staying)
        offered, protected = [], []
        for queue in debtors:
            min_run = share.queues[queue].min_run_seconds
            for victim in self._running_beside(queue, spare):
                # The other's replacement would evict it in return.
                if job.is_background and not victim.is_background:
                    continue
                if victim.started + min_run > self._now:
                    protected.append(victim.started + min_run)
                else:
                    tier = _BACKGROUND_TIER if victim.is_background else 0
                    offered.append(Offered(victim, self._work_lost(victim), tier))
        if offered:
            borrowed = only_borrowed(debtors, cluster.staying)

            def permits(victims: Sequence[Running]) -> bool:
                return borrowed([victim for victim in victims if victim.queue in debtors])

            room = cluster.clear(job, spare + offered, avoid, permits)
            # A share is a larger part of a small card than the least that it could count as.
            # Quota is of cards, so pods without any are owed nothing.
            if room and room.usage and share.within_quota(cluster, job.queue, room.usage):
                return room
        if not protected:
            return Why.NO_VICTIMS
        self._again_at(min(protected))
        return Why.MIN_RUN

    def _preempt(
        self, job: Waiting, spare: list[Offered], avoid: frozenset[str]
    ) -> Room[Plan] | None:
        """Only within its queue: a borrower that evicted an owner would be evicted in turn."""
        if not (job.preempts and self.cluster.runs_below(job)):
            return None
        offered = [
            Offered(victim, self._work_lost(victim), victim.priority)
            for victim in self._running_beside(job.queue, spare)
            if victim.priority < job.priority
        ]
        return self.cluster.clear(job, spare + offered, avoid, _anyone) if offered else None

    def _running_beside(self, queue: str, spare: list[Offered]) -> Iterable[Running]:
        running = self.cluster.running(queue)
        keys = {each.job.key for each in spare}
        return (victim for victim in running if victim.key not in keys) if keys else running

    def _work_lost(self, victim: Running) -> float:
        unsaved = max(self._now - max(victim.started, victim.saved), 0)
        return victim.usage.total * (unsaved + EVICTION_SECONDS)

    def _again_at(self, time: float) -> None:
        self.due = time if self.due is None else min(self.due, time)


def _offer_spare(victim: Running) -> Offered:
    """It has little to lose, so the fewest pods go."""
    tier = _BACKGROUND_TIER if victim.is_background else _IDLE_TIER
    return Offered(victim, victim.pods, tier, is_spare=True)


def _cause_of(spare: Sequence[Running]) -> Cause:
    if any(victim.is_idle for victim in spare):
        return Cause.IDLE
    # With none, it waits only for pods that were leaving anyway.
    return Cause.BACKGROUND if spare else Cause.ROOM


def _lacks_room(job: Waiting) -> Why:
    if job.is_heir:
        return Why.REPLACES_IDLE
    return Why.BORROWS if job.queue else Why.NO_ROOM


def _anyone(_victims: Sequence[Running]) -> bool:
    return True
