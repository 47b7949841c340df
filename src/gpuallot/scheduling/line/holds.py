"""Room that is kept for large jobs that have waited long, so that small ones can't starve them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import Any, Final

from gpuallot.model.usage import NO_USAGE
from gpuallot.scheduling.line.fair_share import FairShare
from gpuallot.scheduling.line.types import Cluster, Emptying, Kept, Teams, Waiting

_DAY: Final = 86400
_CENTURY: Final = 36525 * _DAY


class Holds:
    """Nodes for one job in the cluster, and a part of each limit for one job under it."""

    def __init__(self, after_seconds: float) -> None:
        self.after_seconds = after_seconds
        self.kept: Kept | None = None
        # Whether `choose` leaves the nodes as they are.
        self.is_pinned = False
        # By the name of the queue that has the limit.
        self._limits: dict[str, Waiting] = {}
        # When kept room last started a job, by its queue and size.
        self._served: dict[tuple[str, int], float] = {}

    @property
    def keeps_limits(self) -> bool:
        return bool(self._limits)

    def due(self, job: Waiting) -> float:
        """From when room may be kept for a large job.

        Kept room takes a job past other teams. So once it has served one, the next of that team
        and size waits anew, or a backlog of large jobs would be a way round fair shares.
        """
        served = self._served.get((job.queue, job.usage.total), -inf)
        return max(job.since, served) + self.after_seconds

    def note_start(self, job: Waiting, now: float) -> None:
        """Call this for each job that starts, before `release`."""
        if job.queue and self.kept and self.kept.job.key == job.key:
            recent = {key: at for key, at in self._served.items() if at + self.after_seconds > now}
            self._served = recent | {(job.queue, job.usage.total): now}

    def release(self, key: str) -> None:
        """Give up whatever is kept for the job."""
        if self.kept and self.kept.job.key == key:
            self.kept = None
        if self._limits:
            self._limits = {name: job for name, job in self._limits.items() if job.key != key}

    def choose(
        self, overdue: Sequence[Waiting], share: FairShare, cluster: Cluster[Any], now: float
    ) -> None:
        """Keep room for the first of these jobs that it would help."""
        before, self.kept, self._limits = self.kept, None, {}
        for job in _in_turn(overdue):
            limits = share.limits(job.queue)
            if any(team.name in self._limits for team in limits):
                continue
            blocked = share.over_limit(cluster, job.queue, job.usage)
            if (self.kept and not blocked) or (blocked and _services_fill(job, share, cluster)):
                continue
            emptying = self._nodes_for(job, cluster, now)
            if emptying is None:
                continue
            self._limits.update((team.name, job) for team in limits)
            # Nodes would stand idle while it waits for its own team's jobs to end.
            if not blocked:
                since = before.since if before and before.job.key == job.key else now
                self.kept = Kept(job, emptying.nodes, since, self._free_by(emptying, since))
        if self.is_pinned:
            self.kept = before

    def _nodes_for(self, job: Waiting, cluster: Cluster[Any], now: float) -> Emptying | None:
        """Prefer nodes with no old pod: one that has run long is likely to run long yet.

        What counts as old changes each time that the job's wait has doubled. So a node that won't
        empty is given up, and in the end any that will is kept for long enough.
        """
        period = self.period(job, now)
        # With no age at all, a pod that never exits counts as one that its owner will soon delete.
        oldest = inf if period < _DAY else _CENTURY
        for age in (period / 2, 2 * period, 8 * period, oldest):
            if emptying := cluster.keep(job, job.since + period - age):
                return emptying
        return None

    def period(self, job: Waiting, now: float) -> float:
        """The job's wait when it last doubled."""
        period = max(self.after_seconds, 1)
        while job.since + 2 * period <= now:
            period *= 2
        return period

    def _free_by(self, emptying: Emptying, since: float) -> float:
        """Where a pod has declared no end, those that fill in may add one more hold's wait."""
        unknown = since + self.after_seconds
        return max((unknown if end is None else end for end in emptying.ends), default=since)

    def shut_to(self, job: Waiting, share: FairShare, teams: Teams, now: float) -> frozenset[str]:
        """The kept nodes, unless the job goes before their holder or would be gone in time."""
        kept = self.kept
        if kept is None or _goes_before(job, kept.job, share, teams):
            return frozenset()
        if job.ends_in is not None and now + job.ends_in <= kept.until:
            return frozenset()
        return kept.nodes

    def takes_kept_limit(self, job: Waiting, share: FairShare, teams: Teams) -> bool:
        """Whether a limit would then be too small for the job that it is kept for."""
        for team in share.limits(job.queue):
            holder = self._limits.get(team.name)
            if holder is None or _goes_before(job, holder, share, teams):
                continue
            if not team.limit.allows(teams.usage(team.name) + holder.usage + job.usage):
                return True
        return False


def _in_turn(jobs: Sequence[Waiting]) -> Iterator[Waiting]:
    """The oldest first, but a queue gives each of its turns to its most urgent job."""
    oldest_first = sorted(jobs, key=lambda job: (job.since, job.key))
    by_queue: dict[str, deque[Waiting]] = {}
    for job in sorted(oldest_first, key=lambda job: -job.priority):
        by_queue.setdefault(job.queue, deque()).append(job)
    return (by_queue[job.queue].popleft() for job in oldest_first)


def _goes_before(job: Waiting, holder: Waiting, share: FairShare, teams: Teams) -> bool:
    if job.is_awaited:
        return True
    if job.queue == holder.queue:
        return job.key == holder.key or job.priority > holder.priority
    return share.is_owed(teams, job) and not share.is_owed(teams, holder)


def _services_fill(job: Waiting, share: FairShare, cluster: Cluster[Any]) -> bool:
    """Whether a limit would be too small for the job even after all that ends has ended."""
    for team in share.limits(job.queue):
        queues: Iterable[str] = share.below(team.name)
        services = (each.usage for name in queues for each in cluster.running(name) if each.stays)
        if not team.limit.allows(sum(services, NO_USAGE) + job.usage):
            return True
    return False
