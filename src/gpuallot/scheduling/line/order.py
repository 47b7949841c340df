"""The line of waiting jobs, and the one pass over it that control, `plan` and `replay` all run.

Jobs within quota go first. Then comes the least use for the weight at each level of the tree, then
priority, then age. Within one queue, priority comes before all else. What doesn't fit is passed
over, until the oldest large job has waited long enough for room to be kept for it.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any, Generic, TypeAlias

from gpuallot.model.usage import NO_USAGE, Usage
from gpuallot.scheduling.line.fair_share import FairShare
from gpuallot.scheduling.line.holds import Holds
from gpuallot.scheduling.line.turns import Turns
from gpuallot.scheduling.line.types import (
    Cluster,
    Kept,
    Passed,
    Place,
    Plan,
    Start,
    Teams,
    Waiting,
    Why,
)
from gpuallot.scheduling.queues.tree import QueueTree

_Rank: TypeAlias = tuple[Any, ...]


@dataclass(slots=True, eq=False)
class _Group:
    """Jobs that differ only in age. If the oldest can't start, none can."""

    jobs: list[Waiting] = field(default_factory=list)
    why: Why = Why.UNTRIED


def _age(job: Waiting) -> tuple[float, str]:
    return job.since, job.key


def _kind(job: Waiting) -> Hashable:
    rights = job.large, job.preempts, job.ends_in, job.is_awaited, job.is_background, job.is_heir
    return job.queue, job.priority, job.shape, job.usage.total, rights


class Line:
    """The jobs that wait. A pass costs by the number of their kinds, not by their own."""

    def __init__(self, *, hold_after_seconds: float) -> None:
        self._jobs: dict[str, Waiting] = {}
        self._groups: dict[Hashable, _Group] = {}
        self._share = FairShare(QueueTree())
        self._holds = Holds(hold_after_seconds)
        # When the last pass would decide otherwise, even if nothing else changed.
        self.due: float | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, key: str) -> bool:
        return key in self._jobs

    def __iter__(self) -> Iterator[Waiting]:
        return iter(self._jobs.values())

    @property
    def kept(self) -> Kept | None:
        """The nodes that are left to empty, and for whom."""
        return self._holds.kept

    @property
    def keeps_limits(self) -> bool:
        """Whether `takes_kept_limit` can be true of any job."""
        return self._holds.keeps_limits

    def pin(self, kept: Kept | None) -> None:
        """Keep these nodes or none, and choose no others: what another line keeps has a history."""
        self._holds.kept, self._holds.is_pinned = kept, True

    def put(self, job: Waiting) -> None:
        """Add the job, in place of any with its key."""
        known = self._jobs.get(job.key)
        if known == job:
            return
        if known:
            self._unlist(known)
        self._jobs[job.key] = job
        insort(self._groups.setdefault(_kind(job), _Group()).jobs, job, key=_age)

    def drop(self, key: str) -> None:
        """Take the job out, if it is there, and give up what is kept for it."""
        job = self._jobs.pop(key, None)
        if job:
            self._unlist(job)
            self._holds.release(key)

    def _unlist(self, job: Waiting) -> None:
        jobs = self._groups[_kind(job)].jobs
        del jobs[bisect_left(jobs, _age(job), key=_age)]
        if not jobs:
            del self._groups[_kind(job)]

    def run(self, cluster: Cluster[Plan], *, now: float) -> Iterator[Start[Plan] | Passed]:
        """Give each job its turn.

        Make the cluster show each `Start` before asking for the next step. Between steps the caller
        may change the line and the cluster, or stop. No job starts twice in one pass.
        """
        turns = Turns(cluster, share=self._rules(cluster), holds=self._holds, now=now)
        yield from _Pass(self, list(self._groups.values()), turns).steps()
        self.due = turns.due

    def why(self, key: str) -> Why | None:
        """Why the job was last passed over. None if it isn't in line."""
        job = self._jobs.get(key)
        if job is None:
            return None
        if self.kept and self.kept.job.key == key:
            return Why.EMPTYING
        why = self._groups[_kind(job)].why
        return Why.NO_ROOM if why is Why.EMPTYING else why

    def places(self, teams: Teams) -> dict[str, Place]:
        """The order in which the jobs would start if each in its turn found room and none ended."""
        share, counting = self._rules(teams), _Counting(teams)
        order = _Order(share, counting, [_Group(list(g.jobs)) for g in self._groups.values()])
        keys = []
        while group := order.first():
            job = group.jobs.pop(0)
            counting.add(job)
            order.changed()
            keys.append((job.key, order.borrows))
        if self.kept:
            # It goes before all who borrow.
            holder = self.kept.job.key
            keys.sort(key=lambda each: (each[1], each[0] != holder))
        return {
            key: Place(number, len(keys), self.why(key) or Why.UNTRIED)
            for number, (key, _) in enumerate(keys, 1)
        }

    def overtakes(self, newcomer: Waiting, teams: Teams) -> bool:
        """Whether a job in line goes before this one, which is not in it.

        That matters only from when room comes free until the next pass has ended. At other times
        all who are in line have been passed over.
        """
        share = self._rules(teams)

        def rank(job: Waiting, own: bool) -> _Rank:
            borrows = not share.is_owed(teams, job)
            return (-job.priority, borrows) if own else (borrows, share.rank(teams, job))

        ours = {own: rank(newcomer, own) for own in (False, True)}
        for group in self._groups.values():
            own = group.jobs[0].queue == newcomer.queue
            if rank(group.jobs[0], own) <= ours[own]:
                return True
        return False

    def shut_to(self, newcomer: Waiting, teams: Teams, *, now: float) -> frozenset[str]:
        """The kept nodes, if this job may not use them."""
        return self._holds.shut_to(newcomer, self._rules(teams), teams, now)

    def takes_kept_limit(self, newcomer: Waiting, teams: Teams) -> bool:
        """Whether the job would use a part of a limit that is kept for a large one."""
        return self._holds.takes_kept_limit(newcomer, self._rules(teams), teams)

    def _rules(self, teams: Teams) -> FairShare:
        if self._share.queues is not teams.queues:
            self._share = FairShare(teams.queues)
        return self._share


class _Pass(Generic[Plan]):
    def __init__(self, line: Line, groups: list[_Group], turns: Turns[Plan]) -> None:
        self._line = line
        self._groups = groups
        self._turns = turns
        self._large = [group for group in groups if group.jobs[0].large]

    def steps(self) -> Iterator[Start[Plan] | Passed]:
        turns = self._turns
        turns.choose_holds(self._large_jobs())
        yield from self._serve_holders(borrowers=False)
        hopeful = []
        for group in self._groups:
            why = turns.hopeless(group.jobs[0]) if group.jobs else None
            if why:
                group.why = why
                yield Passed(group.jobs[0], why)
            else:
                hopeful.append(group)
        order = _Order(turns.share, turns.cluster, hopeful)
        owners_served = False
        while first := order.first():
            if order.borrows and not owners_served:
                owners_served = True
                for start in self._serve_holders(borrowers=True):
                    yield start
                    order.changed()
                continue
            job = first.jobs[0]
            result = turns.take(job)
            if isinstance(result, Why):
                first.why = result
                order.pass_over()
                yield Passed(job, result)
            else:
                yield from self._start(result)
                order.changed()

    def _serve_holders(self, *, borrowers: bool) -> Iterator[Start[Plan]]:
        """The job that room is kept for goes before others like it, and then so may the next."""
        turns = self._turns
        while kept := self._line.kept:
            job = kept.job
            if not (borrowers or turns.share.is_owed(turns.cluster, job)) or self._yields(job):
                return
            result = turns.take(job)
            if isinstance(result, Why):
                return
            yield from self._start(result)

    def _yields(self, holder: Waiting) -> bool:
        """Whether a more urgent job of its own queue has room now."""
        firsts = (group.jobs[0] for group in self._groups if group.jobs)
        urgent = (j for j in firsts if j.priority > holder.priority and j.queue == holder.queue)
        return any(map(self._turns.has_room, urgent))

    def _start(self, start: Start[Plan]) -> Iterator[Start[Plan]]:
        self._turns.before(start)
        self._line.drop(start.job.key)
        yield start
        self._turns.after(start)
        if start.job.large and not self._line.kept:
            self._turns.choose_holds(self._large_jobs())

    def _large_jobs(self) -> list[Waiting]:
        return [group.jobs[0] for group in self._large if group.jobs]


class _Order:
    """Whose turn it is. Starts only move a queue back, so ranks are put right as they come up."""

    def __init__(self, share: FairShare, teams: Teams, groups: list[_Group]) -> None:
        self._share = share
        self._teams = teams
        self._changes = 0
        # Whether the job whose turn it is would borrow.
        self.borrows = False
        # Two kinds of heap: one of groups for each queue, and one of the queues.
        self._groups: dict[str, list[tuple[_Rank, int, _Group]]] = {}
        for number, group in enumerate(groups):
            if group.jobs:
                entry = self._rank_in_queue(group.jobs[0]), number, group
                self._groups.setdefault(group.jobs[0].queue, []).append(entry)
        for heap in self._groups.values():
            heapify(heap)
        self._queues = [(self._rank(queue), queue, 0) for queue in self._groups]
        heapify(self._queues)

    def first(self) -> _Group | None:
        while self._queues:
            rank, queue, changes = self._queues[0]
            if changes == self._changes and self._groups[queue][0][2].jobs:
                self.borrows = rank[0]
                return self._groups[queue][0][2]
            heappop(self._queues)
            self._enter(queue)
        return None

    def changed(self) -> None:
        """Call this after a job has started."""
        self._changes += 1

    def pass_over(self) -> None:
        """Leave out the first group."""
        _, queue, _ = heappop(self._queues)
        heappop(self._groups[queue])
        self._enter(queue)

    def _enter(self, queue: str) -> None:
        heap = self._groups[queue]
        while heap:
            known, number, group = heap[0]
            if not group.jobs:
                heappop(heap)
            elif (rank := self._rank_in_queue(group.jobs[0])) != known:
                heapreplace(heap, (rank, number, group))
            else:
                heappush(self._queues, (self._rank(queue), queue, self._changes))
                return

    def _rank_in_queue(self, job: Waiting) -> _Rank:
        return -job.priority, not self._share.is_owed(self._teams, job), job.since, job.key

    def _rank(self, queue: str) -> _Rank:
        (urgency, borrows, since, _), _, group = self._groups[queue][0]
        return borrows, self._share.rank(self._teams, group.jobs[0]), urgency, since


class _Counting:
    """The teams, as if some more jobs ran."""

    def __init__(self, teams: Teams) -> None:
        self.queues = teams.queues
        self.history = teams.history
        self.models = teams.models
        self._usage = {name: teams.usage(name) for name in self.queues.teams}

    def usage(self, queue: str) -> Usage:
        return self._usage.get(queue, NO_USAGE)

    def add(self, job: Waiting) -> None:
        for name in self.queues[job.queue].path if job.queue in self._usage else ():
            self._usage[name] += job.usage
