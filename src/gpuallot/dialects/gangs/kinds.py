"""The kinds of objects that describe gangs, and the one way to read any of them."""

from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuallot.dialects.gangs import owners, pod_groups, spelling
from gpuallot.model.gang import GangKey, Group, Owner
from gpuallot.model.objects import Metadata, Object
from gpuallot.model.text import printable


class GroupKind(NamedTuple):
    """Its versions differ in nothing that we read, so any that is served will do."""

    dialect: str
    api_group: str
    kind: str

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    def naming(self, name: str) -> str:
        """One such object as a message calls it, as in `Volcano PodGroup train`."""
        is_shared = self.kind == "PodGroup"
        return f"{self.dialect}{' PodGroup' if is_shared else ''} {printable(name)}"


KINDS: Final = {
    each.dialect: each
    for each in (
        GroupKind(spelling.COSCHEDULING, "scheduling.x-k8s.io", "PodGroup"),
        GroupKind(spelling.VOLCANO, "scheduling.volcano.sh", "PodGroup"),
        GroupKind(spelling.KAI, "scheduling.run.ai", "PodGroup"),
        GroupKind(spelling.KUBERNETES, "scheduling.k8s.io", "PodGroup"),
        GroupKind(spelling.WORKLOAD, "scheduling.k8s.io", "Workload"),
        GroupKind(spelling.JOB, "batch", "Job"),
        GroupKind(spelling.VOLCANO_JOB, "batch.volcano.sh", "Job"),
        GroupKind(spelling.JOB_SET, "jobset.x-k8s.io", "JobSet"),
        GroupKind(spelling.LEADER_WORKER_SET, "leaderworkerset.x-k8s.io", "LeaderWorkerSet"),
        GroupKind(spelling.RAY_CLUSTER, "ray.io", "RayCluster"),
        *(GroupKind(kind, "kubeflow.org", kind) for kind in spelling.KUBEFLOW_JOBS),
    )
}
_POD_GROUPS: Final[Mapping[str, Callable[[Mapping[str, Any]], Group]]] = {
    spelling.COSCHEDULING: pod_groups.read_coscheduling,
    spelling.VOLCANO: pod_groups.read_volcano,
    spelling.KAI: pod_groups.read_kai,
    spelling.KUBERNETES: pod_groups.read_kubernetes,
}
_OWNERS: Final[Mapping[str, Callable[[Metadata, Mapping[str, Any]], Owner]]] = {
    spelling.JOB: owners.read_job,
    spelling.VOLCANO_JOB: owners.read_volcano_job,
    spelling.JOB_SET: owners.read_job_set,
    spelling.LEADER_WORKER_SET: owners.read_leader_worker_set,
    spelling.RAY_CLUSTER: owners.read_ray_cluster,
    **dict.fromkeys(spelling.KUBEFLOW_JOBS, owners.read_kubeflow),
}


class GroupObject(Object, frozen=True):
    """An object of any of those kinds, before its own reader has seen it."""

    spec: Any = None


def kind_of(document: Mapping[str, Any]) -> GroupKind | None:
    """None for an object that no dialect reads."""
    given = str(document.get("apiVersion")).partition("/")[0], document.get("kind")
    return next((each for each in KINDS.values() if (each.api_group, each.kind) == given), None)


def read_groups(document: Mapping[str, Any]) -> dict[GangKey, Group]:
    """What an object says of gangs. Nothing, if no dialect reads its kind or it has no name."""
    kind = kind_of(document)
    try:
        return read_object(kind, msgspec.convert(document, GroupObject)) if kind else {}
    except msgspec.ValidationError:
        return {}


def read_object(kind: GroupKind, given: GroupObject) -> dict[GangKey, Group]:
    """One that is malformed gives a group with that as its problem."""
    metadata = given.metadata
    key = GangKey(metadata.namespace, metadata.name, kind.dialect)
    try:
        spec = msgspec.convert(given.spec or {}, dict[str, Any])
        if kind.dialect == spelling.WORKLOAD:
            groups = pod_groups.read_workload(spec)
            return {key._replace(name=f"{key.name}/{name}"): groups[name] for name in groups}
        if kind.dialect in _POD_GROUPS:
            return {key: _POD_GROUPS[kind.dialect](spec)}
        return {key: _with_metadata(_OWNERS[kind.dialect](metadata, spec), metadata)}
    except (ValueError, msgspec.ValidationError) as error:
        problem = f"can't be read: {printable(str(error))}"
        asks = not {spelling.KAI_MINIMUM, spelling.VOLCANO_MINIMUM}.isdisjoint(metadata.annotations)
        is_owner = kind.dialect in _OWNERS
        return {key: Owner(problem=problem, asks=asks) if is_owner else Group(problem=problem)}


def _with_metadata(owner: Owner, metadata: Metadata) -> Owner:
    return replace(
        owner,
        required_domain=metadata.annotations.get(spelling.KAI_REQUIRED, ""),
        preferred_domain=metadata.annotations.get(spelling.KAI_PREFERRED, ""),
        labels={k: v for k, v in metadata.labels.items() if k in spelling.INHERITED_QUEUE_LABELS},
    )
