"""A job: a gang, or a single pod, as it is at one moment."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Final

from gpuallot.dialects.gangs import member_of
from gpuallot.model import names
from gpuallot.model.gang import Gang
from gpuallot.model.pod import Pod
from gpuallot.model.timestamps import epoch_seconds
from gpuallot.scheduling.holdings import PodInfo

# How long a gang that `is_torn` has to be completed, before its bound members are evicted.
TORN_SECONDS: Final = 60.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """A gang or a single pod. It is the same object until something about it changes."""

    # For a single pod, its UID.
    key: str
    namespace: str
    name: str
    # None for a single pod. Its minimums are less by its outsiders and those that succeeded.
    gang: Gang | None = None
    # The unbound members that can be planned, neighbours in turn. One with no demand has no GPU.
    waiting: tuple[PodInfo, ...] = ()
    # The unbound members that can't yet, as for another program's gate.
    gated: tuple[PodInfo, ...] = ()
    # Those that are on a node, and not on their way out.
    bound: tuple[PodInfo, ...] = ()
    succeeded: int = 0
    # How many of `waiting` must be placed together. The rest may follow.
    needed: int = 1
    priority: int = 0
    # When it began to wait, in seconds of the epoch. An eviction doesn't change that.
    since: float = 0.0
    # Why it waits whatever room there is, as a clause. Empty if it can be planned.
    problem: str = ""
    # By a member's UID: the nodes that the stock filters have refused it.
    refused: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def of_one(
        cls, info: PodInfo, *, since: float | None = None, refused: frozenset[str] = frozenset()
    ) -> "Job":
        """A single pod, waiting or bound."""
        pod = info.pod
        return cls(
            key=pod.uid,
            namespace=pod.namespace,
            name=pod.name,
            waiting=() if info.node else (info,),
            bound=(info,) if info.node else (),
            priority=pod.spec.priority,
            since=created(pod) if since is None else since,
            refused={pod.uid: refused} if refused else {},
        )

    @property
    def pod(self) -> Pod:
        """The member that stands for all."""
        return (self.waiting or self.gated or self.bound)[0].pod

    @property
    def started(self) -> float:
        """When its first member that is still bound came to its node. 0 if there is none."""
        return min((bound_at(info.pod) for info in self.bound), default=0.0)

    @property
    def title(self) -> str:
        return f"{'gang' if self.gang else 'pod'} {self.namespace}/{self.name}"

    @property
    def runs_in_part(self) -> bool:
        """Whether some members are bound, but fewer than it needs."""
        return bool(self.bound) and not self.suffices(())

    @property
    def is_torn(self) -> bool:
        """Whether it runs in part because only some of its first Bindings landed."""
        if not self.runs_in_part:
            return False
        return not plans_of(self.waiting).isdisjoint(plans_of(self.bound))

    def suffices(self, pods: Collection[Pod]) -> bool:
        """Whether it has its minimums with these members beside the bound ones."""
        gang = self.gang
        if len(self.bound) + len(pods) < (gang.minimum if gang else 1):
            return False
        if not (gang and gang.roles):
            return True
        roles = roles_of([*pods, *(info.pod for info in self.bound)])
        return all(roles[role.name] >= role.minimum for role in gang.roles)


def created(pod: Pod) -> float:
    """In seconds of the epoch. 0 for a manifest that doesn't say."""
    return epoch_seconds(pod.metadata.creation_timestamp) or 0.0


def bound_at(pod: Pod) -> float:
    """When a pod came to its node, in seconds of the epoch."""
    return epoch_seconds(pod.scheduled.last_transition_time) or created(pod)


def checkpointed_at(pod: Pod) -> float | None:
    """When it has said that it last saved its work. None if it hasn't, or that can't be read."""
    text = pod.metadata.annotations.get(names.CHECKPOINTED_AT)
    return epoch_seconds(text.replace("+00:00", "Z")) if text else None


def plans_of(infos: Iterable[PodInfo]) -> set[str]:
    """The marks of the plans by which these members were let go."""
    return {info.pod.metadata.annotations.get(names.PLANNED, "") for info in infos} - {""}


def roles_of(pods: Iterable[Pod]) -> Counter[str]:
    """How many of these members have each role."""
    return Counter(member.role for member in map(member_of, pods) if member)
