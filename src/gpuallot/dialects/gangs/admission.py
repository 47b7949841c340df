"""The webhook's rules for a new pod that may be in a gang: whose it is, and what it is given.

Members come one by one, and a launcher without GPUs may come first. So whether a gang is ours is
told from its object and its owner, which all members share, and never from the other members.
"""

from collections.abc import Collection, Iterator
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.dialects import kai, kai_key
from gpuallot.dialects.background import refuse_member
from gpuallot.dialects.fields import BadDemandError, annotation_field
from gpuallot.dialects.gangs import spelling
from gpuallot.dialects.gangs.members import (
    GangOf,
    gang_of,
    member_of,
    owner_of,
    queue_name,
    role_of,
    spelled_member,
)
from gpuallot.dialects.gangs.owners import copy_of
from gpuallot.dialects.gangs.resolution import (
    ROLE_PREFERS,
    ROLE_REQUIRES,
    SIZES,
    has_gpus,
    template_of,
)
from gpuallot.dialects.routing import DEFAULT_SCHEDULER, is_kueues_workload, takes_over
from gpuallot.dialects.terms import without_background
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.gang import GangKey, Groups, Member, Owner
from gpuallot.model.peers import PeersConfig, is_label_key
from gpuallot.model.pod import Pod, SchedulingGate
from gpuallot.model.text import quoted
from gpuallot.model.workloads import MAX_PODS

# The dialects that have a scheduler of their own, by its usual name.
SCHEDULERS: Final = {
    spelling.VOLCANO_SCHEDULER: spelling.VOLCANO,
    kai.SCHEDULER: spelling.KAI,
    "scheduler-plugins-scheduler": spelling.COSCHEDULING,
}
_DOMAINS: Final = (names.REQUIRE_DOMAIN, names.PREFER_DOMAIN, *ROLE_REQUIRES, *ROLE_PREFERS)
# What came with a new pod under these keys was copied from another, or forged.
_WRITTEN: Final = (names.GANG_OF, names.ENDS_WITHIN, names.PLANNED, names.ROOM_FOR)


def is_plain(pod: Pod) -> bool:
    """Whether `admitted` would leave the pod as it is, whatever groups there are."""
    copied = names.ENDS_WITHIN in pod.metadata.annotations
    return not (copied or owner_of(pod) or member_of(pod))


def objects_needed(pod: Pod, peers: PeersConfig) -> list[GangKey]:
    """The objects that `admitted` looks for. A GPU pod is ours whatever its group says."""
    member = spelled_member(pod)
    group = member.group if member and not _has_cards(pod, peers) else None
    return [key for key in (owner_of(pod), group) if key]


def _has_cards(pod: Pod, peers: PeersConfig) -> bool:
    return has_gpus(pod.resources_asked(), peers.resource_names) or kai_key(pod) is not None


def admitted(
    pod: Pod,
    *,
    groups: Groups,
    peers: PeersConfig,
    running: Collection[str] = (),
    opted_out: bool = False,
) -> Pod:
    """The pod with what it inherits; as a member of our gang, with our scheduler and gate too.

    `running` has the dialects whose own scheduler is installed. Repeating this changes nothing.
    Raises BadDemandError.
    """
    if pod.is_mirror or not takes_over(pod, peers, opted_out):
        return pod
    key, has_cards = owner_of(pod), _has_cards(pod, peers)
    found = groups.get(key) if key else None
    owner = found if isinstance(found, Owner) else None
    given = _with_inherited(pod, owner, _record(pod, key, owner, has_cards=has_cards))
    member = member_of(given)
    if member is None:
        return given
    if not has_cards and not _is_ours(given, member, owner, groups, peers, running):
        return pod
    _check(given, member)
    if has_cards or has_own_claims(given):
        refuse_member(given, member)
    # HAMi's priority may have made it background before its owner showed it to be in a gang.
    given = without_background(given)
    gates = given.spec.scheduling_gates
    if not given.has_gate(names.JOB_GATE):
        gates += (SchedulingGate(names.JOB_GATE),)
    spec = replace(given.spec, scheduler_name=names.SCHEDULER, scheduling_gates=gates)
    return replace(given, spec=spec)


def _record(
    pod: Pod, key: GangKey | None, owner: Owner | None, *, has_cards: bool
) -> GangOf | None:
    """What to record on a pod whose owner describes its gang."""
    if key is None or key.dialect == spelling.VOLCANO_JOB:
        return None
    earlier = gang_of(pod)
    # We are called again once we have changed the scheduler, which was part of the reason.
    is_repeat = earlier and (earlier.kind, earlier.name) == (key.dialect, key.name)
    if is_repeat and pod.has_gate(names.JOB_GATE):
        return earlier
    member, is_job = spelled_member(pod), key.dialect == spelling.JOB
    if member:
        by_label = member.key.dialect == spelling.OURS and not is_job
        if not by_label or names.GANG_SIZE in pod.metadata.annotations:
            return None
    is_whole = member is not None or (pod.spec.scheduler_name == kai.SCHEDULER and not is_job)
    if owner is None or not (is_whole or (owner.asks and has_cards)):
        return None
    role, roles = role_of(pod), (*owner.roles, *owner.stages)
    copy = copy_of(role, pod.metadata.labels.get(spelling.JOB_SET_INDEX, ""))
    return GangOf(
        version=1,
        kind=key.dialect,
        name=key.name,
        role=copy if any(each.name == copy for each in roles) else "",
        staged=role in map(template_of, owner.stages),
        gpus_only=not (is_whole or is_job),
    )


def _with_inherited(pod: Pod, owner: Owner | None, record: GangOf | None) -> Pod:
    """The pod with that record, and with its owner's end and queue."""
    labels, given = pod.metadata.labels, pod.metadata.annotations
    annotations = {k: v for k, v in given.items() if k not in _WRITTEN}
    if record:
        annotations[names.GANG_OF] = msgspec.json.encode(record).decode()
    if owner and owner.seconds:
        annotations[names.ENDS_WITHIN] = str(owner.seconds)
    if owner and owner.labels and not queue_name(pod):
        labels = labels | owner.labels
    if annotations == given and labels == pod.metadata.labels:
        return pod
    return replace(pod, metadata=replace(pod.metadata, labels=labels, annotations=annotations))


def _is_ours(
    pod: Pod,
    member: Member,
    owner: Owner | None,
    groups: Groups,
    peers: PeersConfig,
    running: Collection[str],
) -> bool:
    """For a member without GPUs: whether its gang is ours to place."""
    scheduler = pod.spec.scheduler_name
    if scheduler == names.SCHEDULER or pod.metadata.labels.get(names.GANG):
        return True
    described = [each for each in (owner, member.group and groups.get(member.group)) if each]
    resources = {name for each in described for role in each.resources.values() for name in role}
    if has_gpus(resources, peers.resource_names):
        return True
    if scheduler in ("", DEFAULT_SCHEDULER):
        # Only an owner lists all of a gang's pods, and so can show that none needs a card.
        return not (owner and owner.resources) or spelling.CLAIMS in resources
    return SCHEDULERS.get(scheduler, member.key.dialect) not in running


def _check(pod: Pod, member: Member) -> None:
    annotations = pod.metadata.annotations
    if pod.spec.node_name:
        raise BadDemandError(
            "spec.nodeName",
            f"a member of the gang {quoted(member.key.name)} can't skip the scheduler; to pin it, "
            "select the node by its label kubernetes.io/hostname",
        )
    key = SIZES.get(member.key.dialect)
    if key and spelling.size(annotations.get(key)) is None:
        wrong = f"{quoted(annotations[key])} is not" if key in annotations else "a gang needs it:"
        raise BadDemandError(
            annotation_field(key), f'{wrong} a number of pods from 1 to {MAX_PODS}, such as "4"'
        )
    for key in _DOMAINS:
        label = annotations.get(key, "").strip()
        if label and not is_label_key(label):
            raise BadDemandError(
                annotation_field(key),
                f"{quoted(label)} is not the key of a node label, such as nvidia.com/gpu.clique",
            )


def gang_warnings(pod: Pod, peers: PeersConfig) -> Iterator[str]:
    """A warning for each thing about a gang that a new pod asks for in vain."""
    annotations, labels = pod.metadata.annotations, pod.metadata.labels
    member = member_of(pod)
    if names.GANG in labels and not takes_over(pod, peers):
        yield (
            f"metadata.labels[{names.GANG}] has no effect: the pod stays with the scheduler "
            f"{quoted(pod.spec.scheduler_name)}"
        )
    if member is None:
        # An owner may yet make it a member, but gives the size itself.
        unused = (names.GANG_SIZE,) if owner_of(pod) else (names.GANG_SIZE, *_DOMAINS[:2])
        for key in filter(annotations.__contains__, unused):
            yield f"{annotation_field(key)} has no effect: the pod has no label {names.GANG}"
    # Kueue places the slices of its own pods, by node selectors.
    elif takes_over(pod, peers) and not is_kueues_workload(pod):
        for key in filter(annotations.__contains__, (spelling.KUEUE_SLICE, spelling.KAI_SEGMENT)):
            yield f"{annotation_field(key)} is not read: a domain is for a whole gang or role"
