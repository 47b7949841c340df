"""The Queues as `top`, `explain` and `doctor` show them. `scheduling.standings` has the figures."""

from collections.abc import Iterator
from typing import Final

from gpuallot.model.finding import Finding, Level
from gpuallot.model.pod import Pod
from gpuallot.model.queue import UNLISTED, VALID, Bound, Queue, of_model
from gpuallot.model.usage import in_cards
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.queues.standings import Standing, standings
from gpuallot.scheduling.queues.tree import Problem
from gpuallot.views.queue_row import ModelRow, QueueRow
from gpuallot.views.state import ClusterState

MEND_QUEUE: Final = (
    "Create the pod again with the right label gpuallot.io/queue, or list its namespace in that "
    "Queue."
)


def queue_rows(cluster: ClusterState, cache: Cache) -> list[QueueRow]:
    """Every queue, each before those below it.

    A user who may not count every pod gets the figures that control last wrote in the Queues.
    """
    if cluster.sees_all:
        found = standings(cache)
        return [_counted(s) for s in found if s.team.name != UNLISTED or s.granted or s.waiting]
    stored = {queue.name: queue for queue in cluster.queues or ()}
    return [_as_stored(s, stored[s.team.name]) for s in standings(cache) if s.team.name in stored]


def _counted(standing: Standing) -> QueueRow:
    return _row(
        standing,
        granted=in_cards(standing.granted.total),
        borrowed=in_cards(standing.borrowed),
        waiting=standing.waiting,
        note=standing.problem.message if standing.problem else None,
        by_model=True,
    )


def _as_stored(standing: Standing, queue: Queue) -> QueueRow:
    status = queue.status
    bad = (
        each.message for each in status.conditions if (each.type, each.status) == (VALID, "False")
    )
    return _row(
        standing,
        granted=status.granted,
        borrowed=status.borrowed,
        waiting=status.waiting,
        note=next(bad, None),
        by_model=False,
    )


def _row(
    standing: Standing,
    *,
    granted: float,
    borrowed: float,
    waiting: int,
    note: str | None,
    by_model: bool,
) -> QueueRow:
    team = standing.team
    models = [
        ModelRow(
            model,
            quota=_of_model(team.quota, model),
            limit=_of_model(team.limit, model),
            granted=in_cards(of_model(standing.granted, model)) if by_model else None,
        )
        for model in sorted(team.quota.models.keys() | team.limit.models.keys())
    ]
    return QueueRow(
        name=team.name,
        parent=team.parent,
        depth=len(team.path) - 1,
        namespaces=list(team.namespaces),
        weight=team.weight,
        quota=in_cards(team.quota.owed),
        limit=None if team.limit.total is None else in_cards(team.limit.total),
        granted=granted,
        borrowed=borrowed,
        waiting=waiting,
        models=models,
        note=note,
    )


def _of_model(bound: Bound, model: str) -> float | None:
    return in_cards(bound.models[model]) if model in bound.models else None


def with_ancestors(rows: list[QueueRow], names: set[str]) -> list[QueueRow]:
    """The queues of these names and all above them, in the order of `rows`."""
    wanted = set(names)
    for row in reversed(rows):
        if row.name in wanted and row.parent:
            wanted.add(row.parent)
    return [row for row in rows if row.name in wanted]


def queues_of(pod: Pod, cluster: ClusterState, cache: Cache) -> list[QueueRow]:
    """The pod's queue, after those above it. Empty for a pod that is in none."""
    name = None if cache.barred(pod) else cache.queue_of(pod)
    return with_ancestors(queue_rows(cluster, cache), {name}) if name else []


def queue_findings(cluster: ClusterState, cache: Cache) -> Iterator[tuple[str, Finding]]:
    """Bad Queues, and the pods that are in no queue that they may use, each with its place."""
    if cluster.gpu_nodes is not None:
        for name, problem in cache.queues.problems(cache.capacity()).items():
            yield f"queue/{name}", Finding("queues", _level(problem), problem.message, problem.fix)
    for pod in cache.unplaced():
        if why := cache.barred(pod):
            words = f"a pod gets no cards, since {why}"
            yield pod.full_name, Finding("queues", Level.WARNING, words, MEND_QUEUE)


def _level(problem: Problem) -> Level:
    """A cluster that scales down, or has lost a node, has fewer cards than were promised."""
    return Level.WARNING if problem.reason == "QuotaBeyondCluster" else Level.FAULT
