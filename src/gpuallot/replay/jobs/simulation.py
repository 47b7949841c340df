"""Play a trace's arrivals and ends against a policy. Only this module knows the durations."""

from collections import deque
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from math import inf
from typing import Final, NamedTuple, Protocol, TypeAlias

from gpuallot.model.config import ControlConfig
from gpuallot.model.usage import CARD, Usage
from gpuallot.replay.jobs.cluster import TracedCluster
from gpuallot.replay.jobs.nodes import Spot
from gpuallot.replay.jobs.trace import Trace, TracedJob
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.types import Cause, Start, Waiting
from gpuallot.scheduling.queues.tree import QueueTree

# What an evicted job takes to get back to its last checkpoint.
RESTART_SECONDS: Final = 60

# It is told how many jobs have ended, and of how many.
Progress: TypeAlias = Callable[[int, int], None]


class Settings(NamedTuple):
    """How control is configured, and how the jobs behave."""

    control: ControlConfig = ControlConfig()
    # How often jobs save their work. 0 is never.
    checkpoint_seconds: int = 1800
    # Whether they then say so in their annotation.
    report_checkpoints: bool = True


class Run(NamedTuple):
    """A stretch in which a job held cards."""

    start: float
    end: float
    spot: Spot


class Policy(Protocol):
    """Who decides which waiting jobs start."""

    @property
    def due(self) -> float | None:
        """When it wants a turn, even if no job comes or goes."""

    def put(self, job: Waiting) -> None:
        """Take a job that has arrived, or was evicted."""

    def run(self, cluster: TracedCluster, *, now: float) -> Iterator[object]:
        """Yield a `Start` for each job that starts now."""


class Fifo:
    """The oldest job first. If it doesn't fit, it blocks the rest or is passed over."""

    due = None

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._arrived = 0
        self._by_size: dict[int, deque[tuple[int, Waiting]]] = {}

    def put(self, job: Waiting) -> None:
        self._by_size.setdefault(job.usage.total, deque()).append((self._arrived, job))
        self._arrived += 1

    def run(self, cluster: TracedCluster, *, now: float) -> Iterator[Start[Spot]]:
        lines = [line for line in self._by_size.values() if line]
        while lines:
            oldest = min(lines, key=lambda line: line[0][0])
            job = oldest[0][1]
            room = cluster.fit(job, frozenset()) if cluster.may_fit(job) else None
            if room:
                oldest.popleft()
                yield Start(job, room, Cause.ROOM)
            elif self._strict:
                return
            if not (room and oldest):
                lines = [line for line in lines if line is not oldest]


def baseline(
    trace: Trace, *, strict: bool, progress: Progress = lambda _done, _total: None
) -> list[list[Run]]:
    """The runs of each job under FIFO, which knows no teams."""
    cluster = TracedCluster(QueueTree(), trace.nodes)
    return _Simulation(trace, cluster, Fifo(strict=strict), Settings()).play(progress)


def replay(
    trace: Trace, settings: Settings, *, progress: Progress = lambda _done, _total: None
) -> list[list[Run]]:
    """The runs of each job under control's line."""
    line = Line(hold_after_seconds=settings.control.hold_after_seconds)
    reported = settings.checkpoint_seconds if settings.report_checkpoints else 0
    cluster = TracedCluster(QueueTree(trace.queues), trace.nodes, report_seconds=reported)
    return _Simulation(trace, cluster, line, settings).play(progress)


class _Simulation:
    def __init__(
        self, trace: Trace, cluster: TracedCluster, policy: Policy, settings: Settings
    ) -> None:
        self._jobs = trace.jobs
        self._cluster = cluster
        self._policy = policy
        self._settings = settings
        self._left = [job.duration for job in trace.jobs]
        self._runs: list[list[Run]] = [[] for _ in trace.jobs]
        # The time, the job, and which of its runs that ends, unless it is evicted first.
        self._ends: list[tuple[float, int, Run]] = []

    def play(self, progress: Progress) -> list[list[Run]]:
        jobs, ends, cluster, policy = self._jobs, self._ends, self._cluster, self._policy
        arrived = ended = 0
        while ended < len(jobs):
            now = cluster.now = min(
                jobs[arrived].submitted if arrived < len(jobs) else inf,
                ends[0][0] if ends else inf,
                inf if policy.due is None else policy.due,
            )
            assert now < inf, "jobs wait on an empty cluster"
            while ends and ends[0][0] <= now:
                _, index, run = heappop(ends)
                if self._runs[index][-1] is run:
                    cluster.stop(_key(index))
                    ended += 1
                    progress(ended, len(jobs))
            while arrived < len(jobs) and jobs[arrived].submitted <= now:
                policy.put(self._waiting(arrived, jobs[arrived]))
                arrived += 1
            for step in policy.run(cluster, now=now):
                if isinstance(step, Start):
                    self._start(step, now)
        return self._runs

    def _waiting(self, index: int, job: TracedJob) -> Waiting:
        return Waiting(
            key=_key(index),
            queue=job.team if self._cluster.queues else "",
            priority=job.priority,
            since=job.submitted,
            shape=job.cards,
            usage=Usage(job.cards * CARD),
            large=job.cards > 1,
            preempts=self._settings.control.preempt,
        )

    def _start(self, start: Start[Spot], now: float) -> None:
        for victim in start.room.victims:
            self._evict(int(victim.key), now)
        index = int(start.job.key)
        run = Run(now, now + self._left[index], start.room.plan)
        self._runs[index].append(run)
        heappush(self._ends, (run.end, index, run))
        self._cluster.start(start.job, run.spot)

    def _evict(self, index: int, now: float) -> None:
        run = self._runs[index][-1] = self._runs[index][-1]._replace(end=now)
        ran, every = now - run.start, self._settings.checkpoint_seconds
        self._left[index] += RESTART_SECONDS - (ran // every * every if every else 0)
        self._cluster.stop(_key(index))
        self._policy.put(self._waiting(index, self._jobs[index]))


def _key(index: int) -> str:
    """Keys break ties of age, so they sort as the trace does."""
    return f"{index:08}"
