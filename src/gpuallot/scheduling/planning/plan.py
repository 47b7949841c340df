"""The planner's answers: where every member of a job goes and who has to leave, or what lacks."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuallot.model.text import counted
from gpuallot.placement.nodes import Offer
from gpuallot.placement.refusal import Cause
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job


class Placed(NamedTuple):
    """One member with its node and cards."""

    # Ready for `Snapshot.add`.
    info: PodInfo
    # None for a member that asks for no GPU.
    offer: Offer | None


class Candidate(NamedTuple):
    """A running job that may be evicted."""

    job: Job
    # Of evicting all of it. A member beyond its minimum costs its part.
    cost: float
    # No job is evicted if those of lower tiers are enough.
    tier: int = 0
    # Whether it is idle or background work that gives way to the job.
    is_spare: bool = False


class Victim(NamedTuple):
    """The pods that one job loses."""

    job: Job
    pods: tuple[PodInfo, ...]
    # If not, the job keeps its minimum.
    whole: bool


class JobPlan(NamedTuple):
    """A complete placement of a job."""

    members: tuple[Placed, ...]
    # The members beyond the minimum for which there is no room.
    left: tuple[PodInfo, ...] = ()
    # Where the members are, as "in LABEL=VALUE" or "in 2 domains of LABEL". It may be empty.
    domain: str = ""
    victims: tuple[Victim, ...] = ()
    # Pods that are on their way out already, for which the plan has to wait too.
    leaving: tuple[PodInfo, ...] = ()

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset(each.info.node for each in self.members)


class Hindrance(NamedTuple):
    """Why a plan can't be carried out."""

    why: str
    # By a member's UID, the nodes that it can't use. Empty if no other plan would do.
    refused: dict[str, frozenset[str]]


class NoRoom(NamedTuple):
    """Why a job has no complete placement. As text it is a clause with no full stop."""

    cause: Cause
    # How many members of the kind that lacks room have to start, and how many could.
    needed: int
    room: int
    what: str
    # How many nodes take none of them, by cause.
    nodes: Mapping[str, int] = {}

    def __str__(self) -> str:
        each = (f"{counted(count, 'node')}: {cause}" for cause, count in self.nodes.items())
        return f"{self.what} ({'; '.join(each)})" if self.nodes else self.what
