"""One try at starting a job, from its plan until the watch shows its members bound."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from gpuallot.kube.eviction import Notice
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.planning.request import role_of


class Stage(Enum):
    """How far an attempt has come."""

    # Its victims have yet to leave.
    CLEARING = auto()
    # The scheduler has been given its members, which gather at the barrier.
    GATHERING = auto()
    # The barrier has opened.
    BINDING = auto()


@dataclass(eq=False, slots=True)
class Seat:
    """A member's part in an attempt."""

    # With its planned node and cards.
    info: PodInfo
    # What those cards are for, which includes its own claims until they are allocated.
    demand: PodDemand | None
    # Whether the job can't start without it. The others follow, or drop out one by one.
    is_needed: bool
    # Whether our gate kept it from the scheduler until this plan.
    was_gated: bool
    is_released: bool = False
    is_filtered: bool = False
    # Set while its bind call waits. It gives why the member is not to be bound, or "".
    turn: asyncio.Future[str] | None = None


@dataclass(eq=False, slots=True, kw_only=True)
class Attempt:
    """A job whose room is reserved."""

    job: Job
    # By UID. A member leaves once it is bound.
    seats: dict[str, Seat]
    # The pods that have to go first, by UID, and what those that we evict are told.
    victims: dict[str, Pod]
    reasons: dict[str, Notice]
    domain: str
    # It cost evictions, so it is worth more patience.
    is_paid: bool = field(init=False)
    # When a member last came a step further, or a victim left. By time.monotonic().
    moved_at: float = field(default_factory=time.monotonic)
    stage: Stage = Stage.CLEARING
    is_over: bool = False
    is_requeued: bool = False
    # The UIDs of the needed members that are not at the barrier.
    awaited: set[str] = field(init=False)
    # When the last of its own evictions was sent. None until then.
    evicted_at: float | None = None
    # Why a member dropped out, if one did.
    lost: str = ""
    bound: list[Seat] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_paid = bool(self.victims)
        self.awaited = {uid for uid, seat in self.seats.items() if seat.is_needed}

    def moved(self) -> None:
        self.moved_at = time.monotonic()


def needed_among(job: Job, members: Iterable[Pod]) -> set[str]:
    """The UIDs of the fewest of these members with which the job has its minimums."""
    short = Counter({role.name: role.minimum for role in job.gang.roles} if job.gang else {})
    short.subtract(role_of(info.pod) for info in job.bound if short)
    needed, others = set(), []
    for pod in members:
        role = role_of(pod) if short else ""
        if short[role] > 0:
            short[role] -= 1
            needed.add(pod.uid)
        else:
            others.append(pod.uid)
    return needed.union(others[: max(job.needed - len(needed), 0)])
