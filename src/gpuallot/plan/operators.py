"""What a workload's operator adds by which its pods form a gang: their marks, and its objects."""

from collections.abc import Iterator
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from gpuallot.dialects.gangs import spelling
from gpuallot.dialects.gangs.kinds import KINDS
from gpuallot.model.objects import Metadata, OwnerReference
from gpuallot.model.pod import Pod
from gpuallot.workloads import Kind, PodSet, Raw, Reading

_VOLCANO_BATCH: Final = KINDS[spelling.VOLCANO_JOB].api_group
_DIALECTS: Final = {
    "Job": spelling.JOB,
    "CronJob": spelling.JOB,
    "JobSet": spelling.JOB_SET,
    "TrainJob": spelling.JOB_SET,
    "LeaderWorkerSet": spelling.LEADER_WORKER_SET,
    **dict.fromkeys(("RayCluster", "RayJob", "RayCronJob", "RayService"), spelling.RAY_CLUSTER),
    **{kind: kind for kind in spelling.KUBEFLOW_JOBS},
}
# Where a kind keeps the spec of the object that it makes.
_INNER: Final = {
    "CronJob": ("jobTemplate", "spec"),
    "RayJob": ("rayClusterSpec",),
    "RayCronJob": ("jobTemplate", "rayClusterSpec"),
    "RayService": ("rayClusterConfig",),
}


class Operator:
    """The controller of one workload."""

    def __init__(self, kind: Kind, reading: Reading) -> None:
        own = reading.metadata
        self._kind = kind
        self._reading = reading
        self._name = own.name or own.generate_name.rstrip("-")
        self._spec = _at(reading.raw, "spec", *_INNER.get(kind.name, ()))
        self._dialect = _DIALECTS.get(kind.name)
        if self._dialect == spelling.JOB and (
            kind.group == _VOLCANO_BATCH or "tasks" in self._spec
        ):
            self._dialect = spelling.VOLCANO_JOB

    def objects(self) -> Iterator[Raw]:
        """The object that owns its pods, and the PodGroup that it makes for them."""
        if self._dialect is None:
            return
        reading, spec = self._reading, self._spec
        given = _at(reading.raw, "metadata")
        if self._kind.name == "CronJob":
            given = _at(reading.raw, "spec", "jobTemplate", "metadata")
        if self._kind.name == "TrainJob":
            spec = {"replicatedJobs": msgspec.to_builtins(reading.jobs)}
        yield self._object(self._dialect, spec, given)
        if self._dialect == spelling.VOLCANO_JOB:
            yield self._object(spelling.VOLCANO, self._volcano_group(), {})
        elif reading.pod_group:
            everyone = sum(each.count or 0 for each in reading.sets)
            yield self._object(self._pod_group(), {"minMember": everyone}, {})

    def marks(self, of: PodSet, index: int) -> Metadata | None:
        """The labels, annotations and owner that the set's pod of that number gets."""
        dialect, name = self._dialect, self._name
        if dialect is None or (dialect == spelling.RAY_CLUSTER and not of.part):
            return None
        labels, annotations = dict[str, str](), dict[str, str]()
        if dialect == spelling.VOLCANO_JOB:
            annotations[spelling.VOLCANO_GROUPS[0]] = name
            annotations |= {spelling.VOLCANO_TASK: of.role, spelling.VOLCANO_INDEX: str(index)}
        elif dialect == spelling.LEADER_WORKER_SET:
            group, place = (index, 0) if of.copy is None else (of.copy, index)
            labels = {spelling.LWS_NAME: name, spelling.LWS_GROUP: str(group)}
            labels[spelling.LWS_INDEX] = str(place)
        elif dialect == spelling.RAY_CLUSTER:
            labels = {spelling.RAY_ROLE: of.part, spelling.RAY_HOST: str(index)}
        elif dialect in spelling.KUBEFLOW_JOBS:
            labels = {spelling.KUBEFLOW_ROLES[0]: of.role, spelling.KUBEFLOW_INDEX: str(index)}
        else:
            annotations[spelling.JOB_INDEX] = str(index)
        if dialect == spelling.JOB_SET:
            labels = {spelling.JOB_SET_NAME: name, spelling.JOB_SET_ROLE: of.step}
            labels[spelling.JOB_SET_INDEX] = str(of.copy)
        if self._reading.pod_group and self._pod_group() == spelling.VOLCANO:
            annotations[spelling.VOLCANO_GROUPS[0]] = name
        elif self._reading.pod_group:
            labels[spelling.COSCHEDULING_GROUP] = name
        kind = KINDS[dialect]
        owner = OwnerReference(
            kind.kind, controller=True, name=name, api_version=f"{kind.api_group}/v1"
        )
        return Metadata(labels=labels, annotations=annotations, owner_references=(owner,))

    def _pod_group(self) -> str:
        return spelling.VOLCANO if self._reading.pod_group == "volcano" else spelling.COSCHEDULING

    def _volcano_group(self) -> Raw:
        """A task that states no minimum needs all its replicas, and so does the Job."""
        spec, tasks = self._spec, {}
        for each, task in zip(self._reading.sets, spec.get("tasks", ()), strict=False):
            tasks[each.role] = task.get("minAvailable", each.count)
        numbers = (count for count in tasks.values() if isinstance(count, int))
        group = {"minMember": spec.get("minAvailable") or sum(numbers), "minTaskMember": tasks}
        return group | {key: spec[key] for key in ("queue", "networkTopology") if key in spec}

    def _object(self, dialect: str, spec: Raw, given: Raw) -> Raw:
        kind, namespace = KINDS[dialect], self._reading.metadata.namespace or "default"
        return {
            "apiVersion": f"{kind.api_group}/v1",
            "kind": kind.kind,
            "metadata": {**given, "name": self._name, "namespace": namespace},
            "spec": spec,
        }


def marked(pod: Pod, marks: Metadata) -> Pod:
    """The pod as its operator makes it."""
    own = pod.metadata
    metadata = replace(
        own,
        labels=own.labels | marks.labels,
        annotations=own.annotations | marks.annotations,
        owner_references=marks.owner_references,
    )
    return replace(pod, metadata=metadata)


def _at(raw: Raw, *keys: str) -> Raw:
    """The map at that path; an empty one, where something else is there."""
    value: Any = raw
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
