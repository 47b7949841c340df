"""What a replay came to: waits, allocation and lost work."""

from collections import Counter
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuallot.model.objects import Value
from gpuallot.replay.jobs.simulation import Run
from gpuallot.replay.jobs.trace import CARDS_PER_NODE, Trace

HOUR: Final = 3600
DAY: Final = 24 * HOUR
_WEEK: Final = 7 * DAY
_BUSY_WEEKS: Final = 4
# 1970 began on a Thursday.
_FIRST_MONDAY: Final = 4 * DAY

Floats = NDArray[np.float64]


class Window(NamedTuple):
    """A stretch of time, in seconds from the first submission."""

    start: float
    end: float


class Waits(Value, frozen=True, rename=None):
    """Of some jobs, in hours. None where there are no such jobs."""

    jobs: int
    mean_hours: float | None
    p99_hours: float | None

    @classmethod
    def of(cls, seconds: Floats) -> "Waits":
        if not len(seconds):
            return cls(0, None, None)
        hours = seconds / HOUR
        return cls(len(hours), float(hours.mean()), float(np.percentile(hours, 99)))


class Figures(Value, frozen=True, rename=None):
    """A wait is from submission to end, less the duration. So it includes lost work."""

    policy: str
    wait: Waits
    # Of the jobs that take more than one node.
    large_wait: Waits
    # Until the first start, of the jobs that fit their quota with all that their team had submitted
    # and that had not ended.
    in_quota_wait: Waits
    allocated_percent: float
    evictions: int
    lost_percent: float
    team_waits: dict[str, Waits]


def waits_of(trace: Trace, runs: Sequence[Sequence[Run]]) -> Floats:
    """Each job's wait, in seconds."""
    each = zip(trace.jobs, runs, strict=True)
    return np.maximum([own[-1].end - job.submitted - job.duration for job, own in each], 0.0)


def figures_of(policy: str, trace: Trace, runs: Sequence[Sequence[Run]]) -> Figures:
    """Sum up the runs."""
    waits = waits_of(trace, runs)
    cards = np.array([job.cards for job in trace.jobs])
    teams = np.array([job.team for job in trace.jobs])
    work = sum(job.cards * job.duration for job in trace.jobs)
    lost = sum(
        job.cards * (sum(run.end - run.start for run in own) - job.duration)
        for job, own in zip(trace.jobs, runs, strict=True)
        if own[1:]
    )
    return Figures(
        policy=policy,
        wait=Waits.of(waits),
        large_wait=Waits.of(waits[cards > CARDS_PER_NODE]),
        in_quota_wait=Waits.of(_in_quota_waits(trace, runs)),
        allocated_percent=float(allocated(trace, runs, np.array(busy_window(trace)))[0]),
        evictions=sum(len(own) - 1 for own in runs),
        lost_percent=100 * lost / work if work else 0.0,
        team_waits={queue.name: Waits.of(waits[teams == queue.name]) for queue in trace.queues},
    )


def busy_window(trace: Trace) -> Window:
    """The four weeks from a Monday in which most jobs were submitted.

    Of a shorter trace, all the time until its jobs would have ended had none waited.
    """
    monday = (_FIRST_MONDAY - trace.epoch) % _WEEK
    edges = np.arange(monday, trace.jobs[-1].submitted, _WEEK)
    if len(edges) <= _BUSY_WEEKS:
        return Window(0, max(1, *(job.submitted + job.duration for job in trace.jobs)))
    counts, _ = np.histogram([job.submitted for job in trace.jobs], edges)
    sums = np.convolve(counts, np.ones(_BUSY_WEEKS), "valid")
    start = float(edges[sums.argmax()])
    return Window(start, start + _BUSY_WEEKS * _WEEK)


def allocated(trace: Trace, runs: Sequence[Sequence[Run]], edges: Floats) -> Floats:
    """The percent of the cards that were held, as a mean between each two of these times."""
    each = zip(trace.jobs, runs, strict=True)
    starts, ends, cards = np.array([(*run[:2], job.cards) for job, own in each for run in own]).T
    held = [cards @ (np.minimum(ends, edge) - np.minimum(starts, edge)) for edge in edges]
    return np.array(100 * np.diff(held) / np.diff(edges) / trace.cards, float)


def _in_quota_waits(trace: Trace, runs: Sequence[Sequence[Run]]) -> Floats:
    quotas = {queue.name: queue.spec.quota.cards or 0 for queue in trace.queues}
    present = Counter[str]()
    ends: list[tuple[float, str, int]] = []
    waits = []
    for job, own in zip(trace.jobs, runs, strict=True):
        while ends and ends[0][0] <= job.submitted:
            _, team, cards = heappop(ends)
            present[team] -= cards
        present[job.team] += job.cards
        heappush(ends, (own[-1].end, job.team, job.cards))
        if present[job.team] <= quotas[job.team]:
            waits.append(own[0].start - job.submitted)
    return np.array(waits, float)
