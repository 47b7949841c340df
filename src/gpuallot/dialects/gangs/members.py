"""What a pod alone tells of its gang: which one it is, and the pod's role and rank in it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from gpuallot.dialects.gangs import spelling
from gpuallot.dialects.gangs.spelling import number
from gpuallot.model import names
from gpuallot.model.gang import GangKey, Member
from gpuallot.model.objects import Value
from gpuallot.model.pod import Pod
from gpuallot.model.workloads import MAX_PODS

# The pod's number in its workload, by the first of these that it has as a label or an annotation.
_INDEXES: Final = (
    spelling.KUEUE_INDEX,
    spelling.VOLCANO_INDEX,
    spelling.KUBEFLOW_INDEX,
    spelling.LWS_INDEX,
    spelling.RAY_HOST,
    spelling.JOB_INDEX,
    spelling.STATEFUL_INDEX,
)
# The same for its number among copies that have several pods each.
_COPIES: Final = (spelling.JOB_SET_INDEX, spelling.RAY_REPLICA)
# A pod with none of these keys, and no field for it in its spec, is in no gang.
LABELS: Final = frozenset((names.GANG, spelling.COSCHEDULING_GROUP, spelling.KUEUE_GROUP))
ANNOTATIONS: Final = frozenset(
    (names.GANG_OF, *spelling.VOLCANO_GROUPS, spelling.KAI_GROUP, spelling.KUEUE_GROUP)
)


class GangOf(Value, frozen=True):
    """The annotation by which the webhook records that a pod's owner describes its gang."""

    version: Literal[1]
    kind: str
    name: str
    # Where the owner has a role for each copy of the one that the pod's labels give.
    role: str = ""
    # Whether its role is a gang of its own.
    staged: bool = False
    # Whether the owner's pods without GPUs were left to their scheduler.
    gpus_only: bool = False


def member_of(pod: Pod) -> Member | None:
    """The pod's place in a gang, or None if it spells none. It may be another scheduler's pod."""
    metadata, spec = pod.metadata, pod.spec
    spells = not (
        LABELS.isdisjoint(metadata.labels) and ANNOTATIONS.isdisjoint(metadata.annotations)
    )
    if not (spells or spec.scheduling_group or spec.workload_ref):
        return None
    if recorded := gang_of(pod):
        return _of_owner(pod, recorded)
    return spelled_member(pod)


def spelled_member(pod: Pod) -> Member | None:
    """As `member_of`, by what the pod's maker wrote. Ours comes first, then Kubernetes' own."""
    labels, annotations, spec = pod.metadata.labels, pod.metadata.annotations, pod.spec

    def member(name: str, dialect: str, *, role: str | None = None, group: str = "") -> Member:
        return Member(
            GangKey(pod.namespace, name, dialect),
            group=GangKey(pod.namespace, group, dialect) if group else None,
            role=role_of(pod) if role is None else role,
            rank=_rank(pod),
        )

    if name := labels.get(names.GANG):
        return member(name, spelling.OURS)
    if spec.scheduling_group and spec.scheduling_group.pod_group_name:
        name = spec.scheduling_group.pod_group_name
        return member(name, spelling.KUBERNETES, group=name)
    if spec.workload_ref and spec.workload_ref.name:
        group = f"{spec.workload_ref.name}/{spec.workload_ref.pod_group}"
        copy = spec.workload_ref.pod_group_replica_key
        return member(f"{group}/{copy}" if copy else group, spelling.WORKLOAD, group=group)
    if name := labels.get(spelling.COSCHEDULING_GROUP):
        return member(name, spelling.COSCHEDULING, group=name)
    if name := next(filter(None, map(annotations.get, spelling.VOLCANO_GROUPS)), None):
        task = annotations.get(spelling.VOLCANO_TASK) or labels.get(spelling.VOLCANO_TASK)
        return member(name, spelling.VOLCANO, role=task, group=name)
    if name := annotations.get(spelling.KAI_GROUP):
        return member(name, spelling.KAI, role=labels.get(spelling.KAI_SUBGROUP), group=name)
    name = labels.get(spelling.KUEUE_GROUP) or annotations.get(spelling.KUEUE_GROUP)
    # Kueue admits those groups before all their pods exist, and some are made only as others run.
    is_gradual = (
        annotations.get(spelling.KUEUE_FAST) == "true" or spelling.KUEUE_PARENT in annotations
    )
    return member(name, spelling.KUEUE) if name and not is_gradual else None


def gang_of(pod: Pod) -> GangOf | None:
    """What the webhook recorded. A record that can't be read is none."""
    text = pod.metadata.annotations.get(names.GANG_OF)
    return None if text is None else _decode(text[:1024])


@lru_cache(maxsize=1024)
def _decode(text: str) -> GangOf | None:
    try:
        return msgspec.json.decode(text, type=GangOf)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None


def _of_owner(pod: Pod, recorded: GangOf) -> Member:
    owner = GangKey(pod.namespace, recorded.name, recorded.kind)
    name = owner.name
    # Each group is a gang. Its own webhook may give the number only after ours has run.
    if recorded.kind == spelling.LEADER_WORKER_SET:
        name += f"-{pod.metadata.labels.get(spelling.LWS_GROUP, '')}"
    if recorded.staged:
        name += f"/{role_of(pod)}"
    role = recorded.role or role_of(pod)
    return Member(owner._replace(name=name), group=owner, role=role, rank=_rank(pod))


def as_member(pod: Pod) -> Pod | None:
    """The pod as it would be in its owner's gang, had the webhook recorded one. None for no gang.

    A Job's pods are left out, since they are many and few are in a gang that they don't spell.
    """
    if member_of(pod):
        return pod
    owner = owner_of(pod)
    if owner is None or owner.dialect in (spelling.JOB, spelling.VOLCANO_JOB):
        return None
    record = msgspec.json.encode(GangOf(version=1, kind=owner.dialect, name=owner.name)).decode()
    annotations = pod.metadata.annotations | {names.GANG_OF: record}
    return replace(pod, metadata=replace(pod.metadata, annotations=annotations))


def owner_of(pod: Pod) -> GangKey | None:
    """The object that made the pod, perhaps through another, if it is one that we read."""
    labels = pod.metadata.labels
    controller = next((each for each in pod.metadata.owner_references if each.controller), None)
    if controller is None:
        return None
    if name := labels.get(spelling.JOB_SET_NAME):
        return GangKey(pod.namespace, name, spelling.JOB_SET)
    if name := labels.get(spelling.LWS_NAME):
        return GangKey(pod.namespace, name, spelling.LEADER_WORKER_SET)
    # The launcher's controller is a Job.
    if (
        labels.get(spelling.KUBEFLOW_OPERATOR) == "mpi-operator"
        and spelling.KUBEFLOW_NAME in labels
    ):
        return GangKey(pod.namespace, labels[spelling.KUBEFLOW_NAME], spelling.MPI_JOB)
    kind, group = controller.kind, controller.api_version.partition("/")[0]
    if (group, kind) == ("batch.volcano.sh", "Job"):
        return GangKey(pod.namespace, controller.name, spelling.VOLCANO_JOB)
    is_read = kind in (spelling.RAY_CLUSTER, *spelling.KUBEFLOW_JOBS) or (
        kind == spelling.JOB and group in ("batch", "")
    )
    return GangKey(pod.namespace, controller.name, kind) if is_read else None


def role_of(pod: Pod) -> str:
    """The part of its workload that the pod was made for, as that workload's operator calls it."""
    labels = pod.metadata.labels
    if spelling.LWS_NAME in labels:
        return spelling.LEADER if labels.get(spelling.LWS_INDEX) == "0" else spelling.WORKER
    for key in (spelling.JOB_SET_ROLE, spelling.RAY_ROLE):
        if key in labels:
            return labels[key]
    for key in spelling.KUBEFLOW_ROLES:
        if key in labels:
            return labels[key].lower()
    return pod.metadata.annotations.get(spelling.KUEUE_ROLE, "")


def _rank(pod: Pod) -> int | None:
    marks = pod.metadata.annotations | pod.metadata.labels
    index, copy = _first_number(marks, _INDEXES), _first_number(marks, _COPIES)
    if copy is not None:
        return copy * MAX_PODS + (index or 0)
    # A controller's pods end in a random suffix, which can look like a number.
    if index is None and not pod.metadata.owner_references:
        return number(pod.name.rpartition("-")[2])
    return index


def _first_number(marks: Mapping[str, str], keys: tuple[str, ...]) -> int | None:
    return next((number(marks[key]) for key in keys if key in marks), None)


def queue_name(pod: Pod) -> str:
    """The queue that the pod itself names, in any dialect. Empty for none."""
    labels, annotations = pod.metadata.labels, pod.metadata.annotations
    for key in spelling.QUEUE_LABELS:
        if name := labels.get(key):
            return name
    for key in spelling.QUEUE_ANNOTATIONS:
        if annotations.get(key, "") not in ("", spelling.VOLCANO_DEFAULT_QUEUE):
            return annotations[key]
    return ""


def declared_seconds(pod: Pod) -> int | None:
    """How long the pod can run at most, if it or its Job says so."""
    metadata = pod.metadata
    ends = (
        pod.spec.active_deadline_seconds,
        number(metadata.annotations.get(names.ENDS_WITHIN)),
        number(metadata.labels.get(spelling.KUEUE_SECONDS)),
    )
    return min(filter(None, ends), default=None)
