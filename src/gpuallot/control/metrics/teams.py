"""The series of queues and of gangs."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from gpuallot.model.queue import VALID
from gpuallot.model.usage import CARD
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.queues.standings import Standing

_BY_QUEUE: Final = {
    "quota_cards": "What the queue is owed.",
    "limit_cards": "The most that it may hold, where it has a limit for all models together.",
    "granted_cards": "What it and the queues below it hold.",
    "borrowed_cards": "The part of that which is over its quota.",
    "history_cards": "The mean of what it has held, in which older use counts less.",
    "waiting_pods": "Its pods, and those of the queues below it, that have no cards yet.",
}
_GANG_STATES: Final = ("running", "partial", "waiting", "incomplete")


def queues(standings: Sequence[Standing], history: Mapping[str, float]) -> Iterator[Metric]:
    """Nothing, where there is no Queue."""
    if not standings:
        return
    families = [
        GaugeMetricFamily(f"gpuallot_queue_{name}", text, labels=["queue", "parent"])
        for name, text in _BY_QUEUE.items()
    ]
    valid = GaugeMetricFamily(
        "gpuallot_queue_valid", "0 for a bad Queue.", labels=["queue", "parent", "reason"]
    )
    for team, granted, borrowed, waiting, problem in standings:
        labels = [team.name, team.parent or ""]
        past = history.get(team.name, 0)
        amounts = team.quota.owed, team.limit.total, granted.total, borrowed, past
        figures = [*(None if each is None else each / CARD for each in amounts), waiting]
        for family, figure in zip(families, figures, strict=True):
            if figure is not None:
                family.add_metric(labels, figure)
        valid.add_metric([*labels, problem.reason if problem else VALID], problem is None)
    yield from (*families, valid)


def gangs(jobs: Sequence[Job]) -> Iterator[Metric]:
    """How many are in each state, and the longest wait of those that lack only room."""
    states = [_state_of(job) for job in jobs]
    counts = Counter(states)
    family = GaugeMetricFamily("gpuallot_gangs", "Gangs, by their state.", labels=["state"])
    for state in _GANG_STATES:
        family.add_metric([state], counts[state])
    yield family
    waiting = [job.since for job, state in zip(jobs, states, strict=True) if state == "waiting"]
    yield GaugeMetricFamily(
        "gpuallot_gang_longest_wait_seconds",
        "Age of the oldest gang that waits for room.",
        max(0, time.time() - min(waiting)) if waiting else 0,
    )


def _state_of(job: Job) -> str:
    if job.bound:
        return "partial" if job.runs_in_part else "running"
    return "incomplete" if job.problem else "waiting"
