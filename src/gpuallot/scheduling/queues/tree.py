"""The Queues as a tree: who is under whom, which one a pod is in, and what is wrong with any."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from gpuallot.model import names
from gpuallot.model.queue import UNLISTED, Bound, Queue, of_model
from gpuallot.model.text import printable, quoted
from gpuallot.model.usage import NO_USAGE, Usage, cards_text
from gpuallot.placement.quota import Allowance, Barred, QueueAllowance

_NAMES_SHOWN: Final = 5
_FIXES: Final = {
    "MissingParent": "Create the parent, or correct spec.parent.",
    "Cycle": "Remove spec.parent from one of these queues.",
    "LimitUnderQuota": "Raise the limit, or lower the quota.",
    "QuotaBeyondParent": "Raise the parent's quota, or lower those under it.",
    "QuotaBeyondCluster": "Lower the quotas, or add cards: not all can be had at once.",
}


class Team(NamedTuple):
    """One queue at its place in the tree. Amounts are in millionths of a card."""

    name: str
    # Itself, then its parent, and so on up to a queue with none.
    path: tuple[str, ...]
    children: tuple[str, ...] = ()
    quota: Bound = Bound(0)
    limit: Bound = Bound()
    weight: float = 1
    min_run_seconds: int = 0
    namespaces: tuple[str, ...] = ()

    @property
    def parent(self) -> str | None:
        return self.path[1] if self.path[1:] else None


class Problem(NamedTuple):
    """What is wrong with a Queue."""

    # In CamelCase, for its condition.
    reason: str
    message: str

    @property
    def fix(self) -> str:
        return _FIXES[self.reason]


class Membership(NamedTuple):
    """The queue that a pod counts against."""

    queue: str
    # Why it can't be given cards. One that already has some counts against `queue` all the same.
    barred: str | None = None


class QueueTree:
    """All Queues, and `UNLISTED` beside them. With no Queue it is empty, and false.

    A Queue whose parent is missing, or that is in a cycle, stands at the top: its own quota and
    limit hold, so a mistake above a team takes nothing from it.
    """

    def __init__(self, queues: Iterable[Queue] = ()) -> None:
        oldest_first = sorted(queues, key=lambda q: (q.metadata.creation_timestamp or "", q.name))
        self._queues = {queue.name: queue for queue in oldest_first}
        self._misplaced = dict(_misplaced(self._queues))
        self._listing: dict[str, list[str]] = {}
        for queue in oldest_first:
            for namespace in dict.fromkeys(queue.spec.namespaces):
                self._listing.setdefault(namespace, []).append(queue.name)
        self.teams: Mapping[str, Team] = self._teams()
        self.roots = tuple(name for name, team in self.teams.items() if team.parent is None)
        self._limited = {
            name: tuple(self.teams[each] for each in team.path if self.teams[each].limit != Bound())
            for name, team in self.teams.items()
        }
        self._limits_on = {
            namespace: {team.name for name in listing for team in self._limited[name]}
            for namespace, listing in self._listing.items()
        }

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __getitem__(self, name: str) -> Team:
        return self.teams[name]

    def path(self, name: str) -> tuple[str, ...]:
        """The queue and those above it. Empty for one that isn't in the tree."""
        return self.teams[name].path if name in self.teams else ()

    def limited(self, name: str) -> tuple[Team, ...]:
        """Those on the queue's path that have a limit."""
        return self._limited.get(name, ())

    def listing(self, namespace: str) -> Sequence[str]:
        """The queues that list the namespace, oldest first."""
        return self._listing.get(namespace, ())

    def limits_on(self, namespace: str) -> Collection[str]:
        """The queues whose limit may stop a pod of the namespace."""
        return self._limits_on.get(namespace, ())

    def membership(self, namespace: str, named: str | None, *, strict: bool = True) -> Membership:
        """The queue of a pod that names `named`, or none.

        Without `strict`, a name that no Queue has is passed over: manifests that were written for
        other schedulers carry their default queues' names.
        """
        listing = self.listing(namespace)
        if named in listing and named:
            return Membership(named)
        fallback = listing[0] if listing else UNLISTED
        if named in self._queues and named:
            barred = f"queue {quoted(named)} doesn't list the namespace {quoted(namespace)}"
        elif named and strict:
            barred = f"there is no queue {quoted(named)}"
        elif listing[1:]:
            barred = f"the label {names.QUEUE} is missing, and several queues list the namespace"
        else:
            return Membership(fallback)
        choices = f"; its namespace may use {_listed(listing)}" if listing else ""
        return Membership(fallback, barred + choices)

    def problems(self, capacity: Usage) -> dict[str, Problem]:
        """The first thing that is wrong with each bad Queue, in a cluster with these cards."""
        found = dict(self._misplaced)
        for name in self._queues:
            if problem := _limit_under_quota(self.teams[name]):
                found.setdefault(name, problem)
        for name, problem in self._overpromised(capacity):
            found.setdefault(name, problem)
        return found

    def _teams(self) -> dict[str, Team]:
        parents = {
            name: queue.spec.parent
            for name, queue in self._queues.items()
            if queue.spec.parent and name not in self._misplaced
        }
        children: dict[str, list[str]] = {}
        for name in sorted(parents):
            children.setdefault(parents[name], []).append(name)
        teams = {}
        for name in sorted(self._queues):
            path, spec = [name], self._queues[name].spec
            while path[-1] in parents:
                path.append(parents[path[-1]])
            stated = (self._queues[each].spec.min_run_seconds for each in path)
            teams[name] = Team(
                name=name,
                path=tuple(path),
                children=tuple(children.get(name, ())),
                quota=Bound.of(spec.quota),
                limit=Bound.of(spec.limit),
                weight=spec.weight,
                min_run_seconds=next((each for each in stated if each is not None), 0),
                namespaces=spec.namespaces,
            )
        return teams | {UNLISTED: Team(UNLISTED, (UNLISTED,))} if teams else {}

    def _overpromised(self, capacity: Usage) -> Iterator[tuple[str, Problem]]:
        """Queues whose quotas, with their siblings', are more than there is above them."""
        for team in self.teams.values():
            for model in (None, *team.quota.models):
                most = team.quota.owed if model is None else team.quota.models[model]
                whose = f"the queues under {quoted(team.name)}", "its own quota is"
                yield from self._beyond(team.children, model, most, "QuotaBeyondParent", whose)
        models = {model for name in self.roots for model in self.teams[name].quota.models}
        for model in (None, *sorted(models)):
            most = capacity.total if model is None else of_model(capacity, model)
            whose = "the queues with no parent", "the cluster has"
            yield from self._beyond(self.roots, model, most, "QuotaBeyondCluster", whose)

    def _beyond(
        self, among: Iterable[str], model: str | None, most: int, reason: str, who: tuple[str, str]
    ) -> Iterator[tuple[str, Problem]]:
        quotas = {name: self.teams[name].quota for name in among}
        owed = {n: q.owed if model is None else q.models.get(model, 0) for n, q in quotas.items()}
        total = sum(owed.values())
        if total > most:
            kind = "" if model is None else f" of {printable(model)}"
            message = (
                f"the quotas of {who[0]} add up to {cards_text(total, 6)}{kind}, "
                f"and {who[1]} {cards_text(most, 6)}{kind}"
            )
            yield from ((name, Problem(reason, message)) for name in owed if owed[name])


class Balance:
    """What each queue of a tree holds, with all that the queues below it hold."""

    def __init__(self, tree: QueueTree) -> None:
        self.tree = tree
        self._used: dict[str, Usage] = {}

    def copy(self) -> "Balance":
        other = Balance(self.tree)
        other._used = dict(self._used)
        return other

    def used(self, queue: str) -> Usage:
        return self._used.get(queue, NO_USAGE)

    def add(self, queue: str, usage: Usage) -> None:
        for name in self.tree.path(queue):
            self._used[name] = self.used(name) + usage

    def remove(self, queue: str, usage: Usage) -> None:
        for name in self.tree.path(queue):
            self._used[name] = self.used(name) - usage

    def borrowed(self, queue: str, more: Usage = NO_USAGE) -> int:
        """How far the queue is over its own quota, or would be with `more`."""
        used = self.used(queue)
        return self.tree[queue].quota.borrowed(used + more if more else used)

    def allowances(self, membership: Membership) -> list[Allowance]:
        """The limits of a pod's queue and of those above it, for `placement.quota.excess`."""
        if membership.barred:
            return [Barred(membership.queue, "", used=0, limit=-1, why=membership.barred)]
        found: list[Allowance] = []
        for team in self.tree.limited(membership.queue):
            used = self.used(team.name)
            if team.limit.total is not None:
                found.append(QueueAllowance(team.name, "", used.total, team.limit.total))
            for model, most in team.limit.models.items():
                found.append(QueueAllowance(team.name, model, of_model(used, model), most))
        return found


def _misplaced(queues: Mapping[str, Queue]) -> Iterator[tuple[str, Problem]]:
    """Those whose parent is missing, and those that are their own ancestor."""
    for name, queue in queues.items():
        parent = queue.spec.parent
        if parent and parent not in queues:
            yield name, Problem("MissingParent", f"its parent {quoted(parent)} doesn't exist")
        path = {name: None}
        while parent and parent in queues and parent not in path:
            path[parent] = None
            parent = queues[parent].spec.parent
        if parent == name:
            yield name, Problem("Cycle", f"its parents form a cycle: {' > '.join([*path, name])}")


def _limit_under_quota(team: Team) -> Problem | None:
    """The API server refuses most of these, but `plan` reads files."""
    quota, limit = team.quota, team.limit
    under = limit.total is not None and limit.total < quota.owed
    if under or any(most < quota.models.get(model, 0) for model, most in limit.models.items()):
        words = f"its limit ({limit}) is under its quota ({quota})"
        return Problem("LimitUnderQuota", printable(words))
    return None


def _listed(queues: Iterable[str]) -> str:
    ordered = sorted(queues)
    more = f" and {len(ordered) - _NAMES_SHOWN} more" if ordered[_NAMES_SHOWN:] else ""
    return ", ".join(map(quoted, ordered[:_NAMES_SHOWN])) + more
