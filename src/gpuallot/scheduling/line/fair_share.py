"""Where a job stands with its queue: what it is owed, who goes first, and who must give way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final, NamedTuple

from gpuallot.model.queue import Bound
from gpuallot.model.usage import NO_USAGE, Usage
from gpuallot.scheduling.line.types import Permits, Running, Teams, Waiting
from gpuallot.scheduling.queues.tree import QueueTree, Team

# How much past use counts beside present use, in the order of borrowers.
HISTORY_WEIGHT: Final = 1.0


class Level(NamedTuple):
    """A queue on the way from the top of the tree to a job.

    The pods directly in a parent are a level of their own, beside its children. They are owed
    what the children's quotas leave.
    """

    queue: str
    quota: Bound
    weight: float
    without: tuple[str, ...] = ()

    def held(self, usage: Callable[[str], Usage]) -> Usage:
        held = usage(self.queue)
        for child in self.without:
            held -= usage(child)
        return held


class FairShare:
    """The rules of one tree of queues. A job in no queue is owed nothing, and has no limit."""

    def __init__(self, queues: QueueTree) -> None:
        self.queues = queues
        self._levels = {name: _levels(team, queues) for name, team in queues.teams.items()}
        self._limited = {
            name: [queues[each] for each in team.path if queues[each].limit != Bound()]
            for name, team in queues.teams.items()
        }

    def within_quota(self, teams: Teams, queue: str, usage: Usage) -> bool:
        """Whether the queue would be within its own quota with that much more."""
        levels = self._levels.get(queue)
        if not levels:
            return False
        own = levels[-1]
        held = own.held(teams.usage)
        if not own.quota.models:
            return held.total + usage.total <= own.quota.owed
        # What it has borrowed of one model doesn't cost it its quota of another.
        return own.quota.borrowed(held + usage) == own.quota.borrowed(held)

    def is_owed(self, teams: Teams, job: Waiting) -> bool:
        """Whether the job would end within quota, on some model that it can use."""
        levels = self._levels.get(job.queue)
        if levels and levels[-1].quota.models:
            return any(self._is_owed_on(teams, job, model) for model in teams.models(job))
        return self.within_quota(teams, job.queue, job.usage)

    def borrowed_nodes(self, teams: Teams, job: Waiting) -> frozenset[str]:
        """For a job that is owed room: the nodes of the models of which it isn't."""
        if not self._levels[job.queue][-1].quota.models:
            return frozenset()
        owed, others = set[str](), set[str]()
        for model, nodes in teams.models(job).items():
            (owed if self._is_owed_on(teams, job, model) else others).update(nodes)
        return frozenset(others - owed)

    def _is_owed_on(self, teams: Teams, job: Waiting, model: str) -> bool:
        total = job.usage.total
        return self.within_quota(teams, job.queue, Usage(total, {model: total}))

    def rank(self, teams: Teams, job: Waiting) -> list[tuple[bool, float]]:
        """At each level from the top: whether it would borrow, and its use for its weight."""
        ranks = []
        for level in self._levels.get(job.queue, ()):
            held = level.held(teams.usage).total
            past = teams.history(level.queue) - sum(map(teams.history, level.without))
            borrows = held + job.usage.total > level.quota.owed
            ranks.append((borrows, (held + HISTORY_WEIGHT * past) / level.weight))
        return ranks

    def limits(self, queue: str) -> Sequence[Team]:
        """The queue and those above it, where they have a limit."""
        return self._limited.get(queue, ())

    def over_limit(self, teams: Teams, queue: str, usage: Usage) -> Team | None:
        """The lowest queue whose limit that much more would pass."""
        for team in self.limits(queue):
            if not team.limit.allows(teams.usage(team.name) + usage):
                return team
        return None

    def debtors(
        self, teams: Teams, job: Waiting, staying: Callable[[str], Usage]
    ) -> dict[str, Sequence[Level]]:
        """The queues that a job which is owed room may take it from, with their side of the tree.

        Below the point where two queues' branches part, the job's must end within quota at every
        level, and the other must be over it at every level.
        """
        own = self._levels[job.queue]
        borrows = [borrows for borrows, _ in self.rank(teams, job)]
        # Its own level has been checked already, by model.
        borrows[-1] = False
        found: dict[str, Sequence[Level]] = {}
        for name, levels in self._levels.items():
            shared = sum(ours == theirs for ours, theirs in zip(own, levels, strict=False))
            if name == job.queue or any(borrows[shared:]):
                continue
            side = levels[shared:]
            # The first is quick to look up, and rules most queues out.
            counts = teams.usage, staying
            if all(level.quota.borrowed(level.held(count)) for count in counts for level in side):
                found[name] = side
        return found

    def below(self, queue: str) -> Iterable[str]:
        """The queue and all under it."""
        return (name for name, team in self.queues.teams.items() if queue in team.path)


def only_borrowed(debtors: dict[str, Sequence[Level]], staying: Callable[[str], Usage]) -> Permits:
    """The rule that each victim would borrow if it alone came back, so none can reclaim back."""
    levels = {(level.queue, level.without): level for side in debtors.values() for level in side}
    held = {key: level.held(staying) for key, level in levels.items()}

    def permits(victims: Sequence[Running]) -> bool:
        taken: dict[tuple[str, tuple[str, ...]], list[Usage]] = {}
        for victim in victims:
            for level in debtors[victim.queue]:
                taken.setdefault((level.queue, level.without), []).append(victim.usage)
        return all(_borrowed(levels[key].quota, held[key], parts) for key, parts in taken.items())

    return permits


def _borrowed(quota: Bound, held: Usage, parts: Sequence[Usage]) -> bool:
    # A launcher holds no card, and goes with its workers.
    parts = [part for part in parts if part]
    if not parts:
        return True
    if not quota.models:
        totals = [part.total for part in parts]
        return held.total - sum(totals) + min(totals) > quota.owed
    left = held - sum(parts, NO_USAGE)
    return all(quota.borrowed(left + part) > quota.borrowed(left) for part in parts)


def _levels(team: Team, queues: QueueTree) -> tuple[Level, ...]:
    path = (queues[name] for name in reversed(team.path))
    levels = tuple(Level(each.name, each.quota, each.weight) for each in path)
    if not team.children:
        return levels
    left = team.quota.owed - sum(queues[child].quota.owed for child in team.children)
    return *levels, Level(team.name, Bound(max(left, 0)), 1, team.children)
