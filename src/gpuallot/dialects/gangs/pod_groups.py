"""The PodGroups of coscheduling, Volcano, KAI and Kubernetes, and the Workload of its 1.35.

Each function takes an object's `spec`, and raises msgspec.ValidationError for a malformed one.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from gpuallot.dialects.gangs.spelling import VOLCANO_DEFAULT_QUEUE
from gpuallot.model.gang import Group, Role
from gpuallot.model.objects import Value
from gpuallot.model.text import quoted
from gpuallot.model.workloads import Count


class _Plain(Value, frozen=True):
    min_member: Count = 1
    min_resources: dict[str, Any] | None = None

    def as_group(self) -> Group:
        amounts = self.min_resources or {}
        # Kubeflow and Volcano write them as a ResourceQuota's keys too.
        asked = (name.removeprefix("requests.") for name in amounts if str(amounts[name]) != "0")
        return Group(minimum=self.min_member, resources={"": frozenset(asked)})


def read_coscheduling(spec: Mapping[str, Any]) -> Group:
    return convert(spec, _Plain).as_group()


class _Tier(Value, frozen=True):
    mode: str = "hard"


class _VolcanoSubgroup(Value, frozen=True):
    network_topology: _Tier | None = None


class _Volcano(_Plain, frozen=True):
    min_task_member: dict[str, Count] | None = None
    queue: str = ""
    network_topology: _Tier | None = None
    sub_group_policy: tuple[_VolcanoSubgroup, ...] | None = None


def read_volcano(spec: Mapping[str, Any]) -> Group:
    read = convert(spec, _Volcano)
    tasks = read.min_task_member or {}
    # A Job's tasks default to all their replicas, which Volcano sets aside for a lower minimum.
    if sum(tasks.values()) > read.min_member:
        tasks = {}
    tiers = [
        read.network_topology,
        *(each.network_topology for each in read.sub_group_policy or ()),
    ]
    is_hard = any(tier and tier.mode == "hard" for tier in tiers)
    return replace(
        read.as_group(),
        roles=tuple(Role(name, tasks[name]) for name in sorted(tasks)),
        queue="" if read.queue == VOLCANO_DEFAULT_QUEUE else read.queue,
        unread_domain="requires a tier of Volcano's HyperNodes" if is_hard else "",
    )


class _Levels(Value, frozen=True):
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _KaiSubgroup(Value, frozen=True):
    name: str = ""
    parent: str | None = None
    min_member: Count | None = None
    min_sub_group: Count | None = None
    topology_constraint: _Levels | None = None


class _Kai(_KaiSubgroup, frozen=True):
    queue: str = ""
    sub_groups: tuple[_KaiSubgroup, ...] | None = None


def read_kai(spec: Mapping[str, Any]) -> Group:
    """Its tree of subgroups is flattened: the leaves are the roles, since only they have pods."""
    read = convert(spec, _Kai)
    subgroups = read.sub_groups or ()
    children = defaultdict[str, list[_KaiSubgroup]](list)
    for each in subgroups:
        children[each.parent or ""].append(each)
    levels = read.topology_constraint or _Levels()
    required, preferred, unread = (
        levels.required_topology_level,
        levels.preferred_topology_level,
        "",
    )
    roles: list[Role] = []
    # Each with whether the gang needs it, and the constraint that it has from an only parent.
    pending = _branches(read, children.pop("", []), needed=True, inherited=_Levels())
    while pending:
        each, needed, inherited = pending.pop()
        own = each.topology_constraint or inherited
        below = children.pop(each.name, [])
        if not below:
            minimum = (each.min_member or 0) if needed else 0
            roles.append(
                Role(each.name, minimum, own.required_topology_level, own.preferred_topology_level)
            )
        elif len(below) > 1 and own.required_topology_level not in ("", required):
            unread = f"requires one domain for the several subgroups of {quoted(each.name)}"
        pending += _branches(
            each, below, needed=needed, inherited=own if len(below) == 1 else _Levels()
        )
    if children:
        return Group(
            problem=f"has subgroups that don't lead up to it, below {quoted(min(children))}"
        )
    return Group(
        minimum=read.min_member or 1,
        roles=tuple(sorted(roles, key=lambda role: role.name)),
        required_domain=required,
        preferred_domain=preferred,
        queue=read.queue,
        unread_domain=unread,
    )


def _branches(
    parent: _KaiSubgroup, children: list[_KaiSubgroup], *, needed: bool, inherited: _Levels
) -> list[tuple[_KaiSubgroup, bool, _Levels]]:
    """Where any `minSubGroup` of the children would do, the gang needs the first so many."""
    count = len(children) if parent.min_sub_group is None else parent.min_sub_group
    return [(child, needed and n < count, inherited) for n, child in enumerate(children)]


class _Count(Value, frozen=True):
    min_count: Count = 1


class _Policy(Value, frozen=True):
    # The other policy, `basic`, places its pods one by one.
    gang: _Count | None = None

    @property
    def minimum(self) -> int:
        return self.gang.min_count if self.gang else 1


class _Key(Value, frozen=True):
    key: str


class _Constraints(Value, frozen=True):
    topology: tuple[_Key, ...] | None = None


class _Kubernetes(Value, frozen=True):
    scheduling_policy: _Policy = _Policy()
    scheduling_constraints: _Constraints | None = None


def read_kubernetes(spec: Mapping[str, Any]) -> Group:
    read = convert(spec, _Kubernetes)
    keys = (read.scheduling_constraints or _Constraints()).topology or ()
    return Group(
        minimum=read.scheduling_policy.minimum,
        required_domain=keys[0].key if len(keys) == 1 else "",
        unread_domain="requires several domains at once" if len(keys) > 1 else "",
    )


class _WorkloadGroup(Value, frozen=True):
    name: str
    policy: _Policy = _Policy()


class _Workload(Value, frozen=True):
    pod_groups: tuple[_WorkloadGroup, ...] | None = None


def read_workload(spec: Mapping[str, Any]) -> dict[str, Group]:
    """Its groups by name. From 1.36 on a Workload has only templates, which no pod names."""
    groups = convert(spec, _Workload).pod_groups or ()
    return {each.name: Group(minimum=each.policy.minimum) for each in groups}
