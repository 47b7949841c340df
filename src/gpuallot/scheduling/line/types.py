"""What the line is told of jobs and of a cluster, and what it answers. See `line`."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from gpuallot.model.usage import Usage
from gpuallot.scheduling.queues.tree import QueueTree

# Whatever the cluster needs to carry a decision out. The line doesn't look into it.
Plan = TypeVar("Plan")


class Waiting(NamedTuple):
    """A job that could start if it had room. Times are in seconds."""

    key: str
    # Empty for a job that is in none.
    queue: str
    priority: int
    since: float
    # Jobs of one shape fit in the same places.
    shape: Hashable
    # The least that it can count as.
    usage: Usage
    # Whether smaller work could keep it out for ever, by taking room as it comes free.
    large: bool = False
    # Whether it may evict its own queue's jobs of lower priority.
    preempts: bool = False
    # How long it has declared that it runs at most.
    ends_in: float | None = None
    # Whether pods that run may be unable to end without it, as a gang without a lost member.
    is_awaited: bool = False
    # Whether it asks only for background shares, which reclaim no quota from other work.
    is_background: bool = False
    # Whether it was made in place of an idle pod, and so evicts nobody.
    is_heir: bool = False


class Running(NamedTuple):
    """A job that holds cards, or the part of one that is to be evicted."""

    key: str
    queue: str
    priority: int
    started: float
    usage: Usage
    # Whether it is a service, which never ends by itself.
    stays: bool = False
    # When it last saved its work, if it has said so.
    saved: float = 0
    pods: int = 1
    is_background: bool = False
    # Whether it has been idle for the timeout that it opted in with. Only `spare` tells.
    is_idle: bool = False


class Offered(NamedTuple):
    """A job that may be evicted. The lowest tiers go first, and then the least cost."""

    job: Running
    cost: float
    tier: int = 0
    # Whether it may also go only to bring the waiting job within its ResourceQuota.
    is_spare: bool = False


# Whether these may all be evicted together. What holds for a set holds for each part of it.
Permits: TypeAlias = Callable[[Sequence[Running]], bool]


@dataclass(frozen=True, slots=True)
class Room(Generic[Plan]):
    """A complete placement of a job."""

    plan: Plan
    usage: Usage
    victims: tuple[Running, ...] = ()


class Emptying(NamedTuple):
    """Nodes that a job fits on once those who end have ended."""

    nodes: frozenset[str]
    # When each of those has declared that it ends, if it has.
    ends: Sequence[float | None]


class Teams(Protocol):
    """The queues, and what each holds with those below it."""

    @property
    def queues(self) -> QueueTree:
        """Empty with no Queue."""

    def usage(self, queue: str) -> Usage:
        """What it holds or has reserved."""

    def history(self, queue: str) -> float:
        """The mean of that, in which older use counts less."""

    def models(self, job: Waiting) -> Mapping[str, Collection[str]]:
        """The nodes of each model that the job can use."""


class Cluster(Teams, Protocol[Plan]):
    """What the line asks. No question changes anything, and no `Room` passes a limit."""

    def staying(self, queue: str) -> Usage:
        """Its usage once the pods that are on their way out have gone."""

    def running(self, queue: str) -> Iterable[Running]:
        """The jobs directly in it, without those on their way out."""

    def spare(self, job: Waiting) -> Sequence[Running]:
        """The idle jobs and background work, in any queue, that give way to this one."""

    def runs_below(self, job: Waiting) -> bool:
        """Whether anything of lower priority may be running. It is quick, and errs towards yes."""

    def may_fit(self, job: Waiting) -> bool:
        """Whether there may be room for it now. It is quick, and errs towards yes."""

    def fit(self, job: Waiting, avoid: frozenset[str]) -> Room[Plan] | None:
        """Room that is free now, on other nodes than `avoid`."""

    def clear(
        self, job: Waiting, offered: Sequence[Offered], avoid: frozenset[str], permits: Permits
    ) -> Room[Plan] | None:
        """The room that is cheapest to make, with no victim that it can do without."""

    def keep(self, job: Waiting, stays_before: float) -> Emptying | None:
        """The nodes nearest to having room, if services and all that started earlier stay."""


class Cause(StrEnum):
    """How a job came by its room."""

    ROOM = "room"
    RECLAIM = "reclaim"
    PRIORITY = "priority"
    # From idle jobs, maybe with background work; and from background work alone.
    IDLE = "idle"
    BACKGROUND = "background"


class Why(StrEnum):
    """Why a job was passed over, as a clause."""

    UNTRIED = "it has not had its turn yet"
    NO_ROOM = "there is no room for it"
    BORROWS = "there is no room for it, and it is beyond its queue's quota, so it can't reclaim any"
    NO_VICTIMS = "it is within its queue's quota, but evicting borrowers would not make room for it"
    MIN_RUN = "it is within its queue's quota, and waits for borrowers to reach their minRunSeconds"
    REPLACES_IDLE = "there is no room for it, and it evicts nobody, since it replaces an idle pod"
    LIMIT = "it would take its queue, or one above that, beyond its limit"
    LIMIT_KEPT = "what is left of its queue's limit is kept for a large job that has waited longer"
    KEPT = "it has no room outside the nodes that are kept for a large job that has waited longer"
    EMPTYING = "room is kept for it, and it starts once enough of the pods there have ended"


@dataclass(frozen=True, slots=True)
class Start(Generic[Plan]):
    """A job is to have this room. It has left the line."""

    job: Waiting
    room: Room[Plan]
    cause: Cause


class Passed(NamedTuple):
    """A job waits on, as do all like it that are behind it."""

    job: Waiting
    why: Why


class Kept(NamedTuple):
    """Nodes that are left to empty for one job."""

    job: Waiting
    nodes: frozenset[str]
    since: float
    # A job that has declared that it ends by then may use them.
    until: float


class Place(NamedTuple):
    """Where a job stands, counted from 1."""

    number: int
    of: int
    why: Why
