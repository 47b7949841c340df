"""What the line asks of a cluster, answered for equal nodes of whole cards.

It is told what control would know: sizes, queues, priorities, start times, and the last checkpoint
of jobs that report theirs. It is told no duration.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from heapq import heapify, heappop, nsmallest

from gpuallot.model.queue import decayed
from gpuallot.model.usage import CARD, NO_USAGE, Usage
from gpuallot.replay.jobs.nodes import Nodes, Spot, node_name, pods_of
from gpuallot.scheduling.line.types import Emptying, Offered, Permits, Room, Running, Waiting
from gpuallot.scheduling.queues.tree import QueueTree

_Harm = tuple[float, float]


class TracedCluster:
    """A `Cluster` whose plans are spots, and whose jobs start and go at once."""

    def __init__(self, queues: QueueTree, nodes: int, *, report_seconds: float = 0) -> None:
        """Jobs report a checkpoint each `report_seconds` from their start. 0 is never."""
        self._report_seconds = report_seconds
        self.queues = queues
        self.nodes = Nodes(nodes)
        self.now = 0.0
        self._names = [node_name(number) for number in range(nodes)]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._bits = lru_cache(maxsize=16)(self._bits_of)
        self._jobs: dict[str, tuple[Running, Spot]] = {}
        self._running: dict[str, dict[str, Running]] = {name: {} for name in ("", *queues.teams)}
        self._usage = dict.fromkeys(queues.teams, NO_USAGE)
        # With the time at which it was so.
        self._history = dict.fromkeys(queues.teams, (0.0, 0.0))
        self._priorities: dict[int, int] = {}

    def start(self, job: Waiting, spot: Spot) -> None:
        """Run the job there, from now."""
        running = Running(job.key, job.queue, job.priority, self.now, job.usage)
        self._jobs[job.key] = running, spot
        self._running[job.queue][job.key] = running
        self.nodes.take(job.key, job.usage.total // CARD, spot)
        self._count(running, 1)

    def stop(self, key: str) -> None:
        """Free the job's cards."""
        running, spot = self._jobs.pop(key)
        del self._running[running.queue][key]
        self.nodes.give_back(key, spot)
        self._count(running, -1)

    def _count(self, job: Running, sign: int) -> None:
        count = self._priorities.pop(job.priority, 0) + sign
        if count:
            self._priorities[job.priority] = count
        for name in self.queues[job.queue].path if job.queue else ():
            self._history[name] = self.history(name), self.now
            self._usage[name] = Usage(self._usage[name].total + sign * job.usage.total)

    def usage(self, queue: str) -> Usage:
        return self._usage[queue]

    def staying(self, queue: str) -> Usage:
        return self._usage[queue]

    def history(self, queue: str) -> float:
        mean, at = self._history[queue]
        return decayed(mean, self._usage[queue].total, self.now - at)

    def models(self, job: Waiting) -> Mapping[str, Collection[str]]:
        return {"": self._names}

    def running(self, queue: str) -> Iterable[Running]:
        every = self._report_seconds
        for job in self._running[queue].values():
            yield job._replace(saved=self.now - (self.now - job.started) % every) if every else job

    def spare(self, job: Waiting) -> Sequence[Running]:
        return ()

    def runs_below(self, job: Waiting) -> bool:
        return min(self._priorities, default=job.priority) < job.priority

    def may_fit(self, job: Waiting) -> bool:
        return self.nodes.has_room(job.usage.total // CARD)

    def fit(self, job: Waiting, avoid: frozenset[str]) -> Room[Spot] | None:
        spot = self.nodes.fit(job.usage.total // CARD, self._bits(avoid))
        return Room(spot, job.usage) if spot and self._within_limits(job, ()) else None

    def _bits_of(self, names: frozenset[str]) -> int:
        return sum(1 << self._numbers[name] for name in names)

    def _within_limits(self, job: Waiting, victims: Iterable[Running]) -> bool:
        return not any(self._beyond_limits(job, victims))

    def _beyond_limits(self, job: Waiting, victims: Iterable[Running]) -> Iterator[str]:
        for name in self.queues[job.queue].path if job.queue else ():
            limit = self.queues[name].limit.total
            if limit is not None:
                gone = (v.usage.total for v in victims if name in self.queues[v.queue].path)
                if self._usage[name].total - sum(gone) + job.usage.total > limit:
                    yield name

    def clear(
        self, job: Waiting, offered: Sequence[Offered], avoid: frozenset[str], permits: Permits
    ) -> Room[Spot] | None:
        """Free the cheapest nodes, then any limit, and then spare whoever can be."""
        victims = self._free_nodes(job, offered, avoid, permits)
        if victims is None:
            return None
        if not self._within_limits(job, _jobs(victims)):
            for each in sorted(offered, key=lambda each: (each.tier, each.cost)):
                path = self.queues[each.job.queue].path
                helps = any(name in path for name in self._beyond_limits(job, _jobs(victims)))
                if helps and each not in victims and permits(_jobs([*victims, each])):
                    victims.append(each)
        spot = self._fit_without(job, _jobs(victims), avoid)
        if spot is None:
            return None
        for each in sorted(victims, key=lambda each: (each.tier, each.cost), reverse=True):
            fewer = [other for other in victims if other is not each]
            if other_spot := self._fit_without(job, _jobs(fewer), avoid):
                victims, spot = fewer, other_spot
        return Room(spot, job.usage, _jobs(victims))

    def _free_nodes(
        self, job: Waiting, offered: Sequence[Offered], avoid: frozenset[str], permits: Permits
    ) -> list[Offered] | None:
        pods, cards = pods_of(job.usage.total // CARD)
        by_node: dict[int, list[Offered]] = {}
        for each in offered:
            for node in self._jobs[each.job.key][1]:
                by_node.setdefault(node, []).append(each)
        ways = [
            (_harm(way, pods), node, number, way)
            for node, name in enumerate(self._names)
            if name not in avoid
            for number, way in enumerate(self._ways(node, cards, by_node.get(node, [])))
        ]
        heapify(ways)
        victims: list[Offered] = []
        freed = set[int]()
        while ways and len(freed) < pods:
            _, node, _, way = heappop(ways)
            more = victims + [each for each in way if each not in victims]
            if node not in freed and permits(_jobs(more)):
                victims = more
                freed.add(node)
        return victims if len(freed) == pods else None

    def _ways(self, node: int, cards: int, offered: list[Offered]) -> Iterator[list[Offered]]:
        """Each set of these jobs that is enough on the node, once its smallest has been added."""
        held = self.nodes.tenants[node]
        offered.sort(key=lambda each: -held[each.job.key])
        sizes = [held[each.job.key] for each in offered]

        def grow(chosen: list[Offered], first: int, lacking: int) -> Iterator[list[Offered]]:
            if lacking <= 0:
                yield chosen
                return
            for index in range(first, len(offered)):
                if sum(sizes[index:]) < lacking:
                    return
                yield from grow([*chosen, offered[index]], index + 1, lacking - sizes[index])

        return grow([], 0, cards - self.nodes.free[node])

    def _fit_without(
        self, job: Waiting, victims: Sequence[Running], avoid: frozenset[str]
    ) -> Spot | None:
        if not self._within_limits(job, victims):
            return None
        free = list(self.nodes.free)
        for victim in victims:
            for node in self._jobs[victim.key][1]:
                free[node] += self.nodes.tenants[node][victim.key]
        pods, cards = pods_of(job.usage.total // CARD)
        roomy = [(n, node) for node, n in enumerate(free) if n >= cards]
        allowed = [node for _, node in sorted(roomy) if self._names[node] not in avoid]
        return tuple(allowed[:pods]) if len(allowed) >= pods else None

    def keep(self, job: Waiting, stays_before: float) -> Emptying | None:
        """The emptiest nodes. One card needs none: whatever comes free is enough for it."""
        pods, cards = pods_of(job.usage.total // CARD)
        if pods * cards == 1:
            return None
        usable = []
        for node, tenants in enumerate(self.nodes.tenants):
            oldest = next(iter(tenants), None)
            if oldest is None or self._jobs[oldest][0].started >= stays_before:
                usable.append((-self.nodes.free[node], node))
        if len(usable) < pods:
            return None
        return Emptying(frozenset(self._names[node] for _, node in nsmallest(pods, usable)), [None])


def _jobs(offered: Iterable[Offered]) -> tuple[Running, ...]:
    return tuple(each.job for each in offered)


def _harm(way: Sequence[Offered], pods: int) -> _Harm:
    """A victim on several nodes shares its cost among as many of them as are wanted."""
    tier, cost = float("-inf"), 0.0
    for each in way:
        tier = max(tier, each.tier)
        cost += each.cost / min(pods, pods_of(each.job.usage.total // CARD)[0])
    return tier, cost
