"""Where each queue stands, for its status, its series and `top queues`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.model.usage import Usage
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.queues.tree import Problem, QueueTree, Team


class Standing(NamedTuple):
    """One queue's figures, which include those of the queues below it."""

    team: Team
    granted: Usage
    # What is over its quota, in millionths of a card.
    borrowed: int
    # Pods.
    waiting: int
    problem: Problem | None


def standings(cache: Cache) -> list[Standing]:
    """Every queue, each before those below it. Empty where there is no Queue."""
    tree, balance = cache.queues, cache.balance
    if not tree:
        return []
    waiting: Counter[str] = Counter()
    for pod in cache.unplaced():
        member = cache.membership(pod) if _waits_for_us(pod) else None
        if member and not member.barred:
            for name in tree.path(member.queue):
                waiting[name] += 1
    problems = tree.problems(cache.capacity())
    return [
        Standing(
            team=tree[name],
            granted=balance.used(name),
            borrowed=balance.borrowed(name),
            waiting=waiting[name],
            problem=problems.get(name),
        )
        for name in _downwards(tree, tree.roots)
    ]


def _waits_for_us(pod: Pod) -> bool:
    """Another program's gate is its owner's choice."""
    return not pod.metadata.deletion_timestamp and set(pod.gates) <= set(names.GATES)


def _downwards(tree: QueueTree, tops: Iterable[str]) -> Iterator[str]:
    left = list(tops)[::-1]
    while left:
        name = left.pop()
        yield name
        left += reversed(tree[name].children)
