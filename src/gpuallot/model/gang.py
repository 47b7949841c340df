"""Pods that start together or not at all, whichever dialect says so. See `dialects.gangs`."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from gpuallot.model.objects import Value


class GangKey(NamedTuple):
    """Names a gang, or the object that describes one."""

    namespace: str
    name: str
    # Two dialects may use one name for different pods.
    dialect: str = "gpuallot"

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Member(Value, frozen=True):
    """A pod's place in its gang, as far as the pod alone tells."""

    key: GangKey
    # The object that says the rest, in the dialects that have one.
    group: GangKey | None = None
    role: str = ""
    # Sorted by role and then by this, members are in the order in which they are neighbours.
    rank: int | None = None


class Role(Value, frozen=True):
    """What a gang asks for those of its members that have one role."""

    name: str
    minimum: int = 0
    # As a gang's, for these members alone. Two roles may be in different domains.
    required_domain: str = ""
    preferred_domain: str = ""


class Gang(Value, frozen=True):
    """What has to hold before any member is bound."""

    key: GangKey
    # Of all roles together. It is at least 1, and at least the sum of the roles' minimums.
    minimum: int
    roles: tuple[Role, ...] = ()
    # A node label of which all members' nodes have one value, or as few as can be. Empty for none.
    required_domain: str = ""
    preferred_domain: str = ""
    # The one that its object names, if any. A pod's own labels are read by `queue_name`.
    queue: str = ""


class BadGang(Value, frozen=True):
    """A gang whose members wait, whatever room there is."""

    key: GangKey
    # A clause with no full stop, as in "its PodGroup train doesn't exist".
    cause: str


class Group(Value, frozen=True):
    """What an object of another program, such as a PodGroup or a JobSet, says of a gang."""

    minimum: int = 1
    roles: tuple[Role, ...] = ()
    required_domain: str = ""
    preferred_domain: str = ""
    queue: str = ""
    # Why no gang can be made of it, as `BadGang.cause`.
    problem: str = ""
    # Set where it requires a domain that no node label stands for. Its pods then have to name one.
    unread_domain: str = ""
    # By role, the names of the resources that it says its pods ask for.
    resources: dict[str, frozenset[str]] = {}


class Owner(Group, frozen=True):
    """A group that makes its pods itself, as a Job or a RayCluster does."""

    # Whether it asks for a gang under any scheduler. KAI makes one unasked.
    asks: bool = False
    # Roles whose pods are made only once others run. Each is a gang of its own.
    stages: tuple[Role, ...] = ()
    # Its labels that name a queue, which its pods inherit.
    labels: dict[str, str] = {}
    # After which it ends its pods.
    seconds: int | None = None


Groups: TypeAlias = Mapping[GangKey, Group]
