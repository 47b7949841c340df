"""What a gang needs, by all its members and its object; or why that can't be told."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Final

from msgspec.structs import replace

from gpuallot.dialects import is_resource, renamed_in
from gpuallot.dialects.gangs import spelling
from gpuallot.dialects.gangs.kinds import KINDS
from gpuallot.dialects.gangs.members import gang_of, member_of, role_of
from gpuallot.model import names
from gpuallot.model.gang import BadGang, Gang, GangKey, Group, Groups, Owner, Role
from gpuallot.model.pod import Pod
from gpuallot.model.text import printable, quoted

# The annotation that gives the size, in the dialects that have no object.
SIZES: Final = {spelling.OURS: names.GANG_SIZE, spelling.KUEUE: spelling.KUEUE_SIZE}
# A pod's annotations that speak for its role alone.
ROLE_REQUIRES: Final = (spelling.KUEUE_REQUIRED, spelling.KAI_REQUIRED)
ROLE_PREFERS: Final = (spelling.KUEUE_PREFERRED, spelling.KAI_PREFERRED)


class _NoGangError(Exception):
    """Its message is the cause."""


def resolve(key: GangKey, pods: Collection[Pod], groups: Groups) -> Gang | BadGang:
    """What the gang needs, by its members, of which there is at least one, and its object."""
    try:
        _check_one_scheduler(pods)
        group = _sized(key, pods) if key.dialect in SIZES else _described(pods, groups)
        roles = _with_domains(group.roles, pods)
        gang = Gang(
            key,
            minimum=max(1, group.minimum, sum(role.minimum for role in roles)),
            roles=roles,
            required_domain=_agreed(pods, names.REQUIRE_DOMAIN) or group.required_domain,
            preferred_domain=_agreed(pods, names.PREFER_DOMAIN) or group.preferred_domain,
            queue=group.queue,
        )
        if group.unread_domain and not any(
            names.REQUIRE_DOMAIN in p.metadata.annotations for p in pods
        ):
            raise _NoGangError(
                f"{group.unread_domain}, which gpuallot doesn't read; name a node label in "
                f"the pods' annotation {names.REQUIRE_DOMAIN}"
            )
    except _NoGangError as error:
        return BadGang(key, str(error))
    return _with_shared_domains(gang, pods)


def _check_one_scheduler(pods: Collection[Pod]) -> None:
    if any(pod.spec.scheduler_name == names.SCHEDULER for pod in pods):
        for pod in pods:
            if pod.spec.scheduler_name != names.SCHEDULER and not pod.spec.node_name:
                raise _NoGangError(
                    f"its member {printable(pod.name)} is left to the scheduler "
                    f"{quoted(pod.spec.scheduler_name)}; set its schedulerName to {names.SCHEDULER}"
                )


def _sized(key: GangKey, pods: Collection[Pod]) -> Group:
    annotation = SIZES[key.dialect]
    # By size, one member that gives it.
    sizes: dict[int, str] = {}
    for pod in pods:
        text = pod.metadata.annotations.get(annotation)
        size = spelling.size(text)
        if size is None:
            has = "no annotation" if text is None else f"{quoted(text)}, which is no size, as its"
            raise _NoGangError(f"its member {printable(pod.name)} has {has} {annotation}")
        sizes[size] = min(pod.name, sizes.get(size, pod.name))
    least, most = min(sizes), max(sizes)
    if least != most:
        raise _NoGangError(
            f"its members disagree on {annotation}: {printable(sizes[least])} says {least}, "
            f"and {printable(sizes[most])} says {most}"
        )
    return Group(minimum=least)


def _described(pods: Collection[Pod], groups: Groups) -> Group:
    first = next(iter(pods))
    member = member_of(first)
    assert member
    assert member.group
    kind = KINDS.get(member.group.dialect)
    if kind is None:
        raise _NoGangError(f"its {names.GANG_OF} is of a later release; create its pods again")
    what, group = f"its {kind.naming(member.group.name)}", groups.get(member.group)
    if group is None:
        raise _NoGangError(f"{what} doesn't exist")
    if group.problem:
        raise _NoGangError(f"{what} {group.problem}")
    if group.unread_domain:
        return replace(group, unread_domain=f"{what} {group.unread_domain}")
    return _part_of(group, first, pods) if isinstance(group, Owner) else group


def _part_of(owner: Owner, first: Pod, pods: Collection[Pod]) -> Group:
    """The owner, with only the roles that are in this pod's gang."""
    recorded, roles = gang_of(first), owner.roles
    assert recorded
    if recorded.staged:
        roles = tuple(role for role in owner.stages if template_of(role) == role_of(first))
    if recorded.gpus_only:
        renamed = {name for pod in pods for name in renamed_in(pod)}
        roles = tuple(
            role for role in roles if has_gpus(owner.resources.get(template_of(role), ()), renamed)
        )
    # While a change of size rolls out, the groups that it hasn't reached keep their own.
    size = spelling.size(first.metadata.annotations.get(spelling.LWS_SIZE))
    if size and recorded.kind == spelling.LEADER_WORKER_SET:
        roles = tuple(
            replace(r, minimum=size - 1) if r.name == spelling.WORKER else r for r in roles
        )
    return replace(owner, roles=roles)


def template_of(role: Role) -> str:
    """The role's name in its owner's spec, without the number of a copy."""
    return role.name.partition("/")[0]


def has_gpus(resources: Iterable[str], renamed: Collection[str]) -> bool:
    """Whether any of these names asks for cards of ours."""
    return any(is_resource(name, renamed) for name in resources)


def _agreed(pods: Iterable[Pod], *keys: str) -> str:
    """The one label that these annotations name, on the pods that have any."""
    given = {pod.metadata.annotations.get(key, "").strip() for pod in pods for key in keys} - {""}
    if len(given) > 1:
        one, other, *_ = map(quoted, sorted(given))
        raise _NoGangError(f"its members ask for different domains, {one} and {other}")
    return given.pop() if given else ""


def _by_role(pods: Iterable[Pod]) -> Mapping[str, list[Pod]]:
    found = defaultdict[str, list[Pod]](list)
    for pod in pods:
        if member := member_of(pod):
            found[member.role].append(pod)
    return found


def _asks_for_role(pod: Pod) -> bool:
    return not pod.metadata.annotations.keys().isdisjoint((*ROLE_REQUIRES, *ROLE_PREFERS))


def _with_domains(given: tuple[Role, ...], pods: Collection[Pod]) -> tuple[Role, ...]:
    """The roles, with the domains that their own pods ask for."""
    roles = {role.name: role for role in given}
    for name, asking in _by_role(filter(_asks_for_role, pods)).items():
        role = roles.get(name, Role(name))
        roles[name] = replace(
            role,
            required_domain=_agreed(asking, *ROLE_REQUIRES) or role.required_domain,
            preferred_domain=_agreed(asking, *ROLE_PREFERS) or role.preferred_domain,
        )
    return tuple(roles[name] for name in sorted(roles))


def _with_shared_domains(gang: Gang, pods: Collection[Pod]) -> Gang:
    """The domain of a gang's only role is the gang's. So is that of roles which Kueue joins."""
    asked = {(role.required_domain, role.preferred_domain) for role in gang.roles}
    if len(asked) != 1 or asked == {("", "")} or gang.required_domain or gang.preferred_domain:
        return gang
    joined = {pod.metadata.annotations.get(spelling.KUEUE_TOGETHER) for pod in pods}
    is_joined = len(joined) == 1 and None not in joined
    if not is_joined and len({*_by_role(pods), *(role.name for role in gang.roles)}) > 1:
        return gang
    ((required, preferred),) = asked
    roles = tuple(Role(role.name, role.minimum) for role in gang.roles if role.minimum)
    return replace(gang, roles=roles, required_domain=required, preferred_domain=preferred)
