"""Kubernetes' own workloads, and the kinds that are a thin layer over them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from msgspec.structs import replace

from gpuallot.model.objects import Object, Value
from gpuallot.model.pod import PodSpec, Toleration
from gpuallot.model.text import counted, quoted
from gpuallot.model.workloads import MAX_PODS, Count, Template
from gpuallot.workloads.sets import (
    LooseSpec,
    PodSet,
    PodTemplate,
    Reading,
    WorkloadError,
    as_container,
    as_spec,
)

NO_TEMPLATE: Final = "it has no pod template"
SCALES_TO_ZERO: Final = "it scales to zero, and is taken with the one replica that a request brings"

# The DaemonSet controller adds these, so that its pods also go to cordoned and unready nodes.
_OF_DAEMONS: Final = tuple(
    Toleration(f"node.kubernetes.io/{name}", "Exists")
    for name in (
        "not-ready",
        "unreachable",
        "unschedulable",
        "disk-pressure",
        "memory-pressure",
        "pid-pressure",
    )
)
_KNATIVE: Final = "autoscaling.knative.dev/"


class _Reference(Value, frozen=True):
    kind: str = "Deployment"
    name: str = ""


class _ReplicasSpec(Value, frozen=True):
    template: PodTemplate | None = None
    replicas: Count = 1
    # An Argo Rollout may borrow its template.
    workload_ref: _Reference | None = None


class _Replicas(Object, frozen=True):
    spec: _ReplicasSpec = _ReplicasSpec()
    # Where an object of kind PodTemplate has it.
    template: PodTemplate | None = None


def read_replicas(reading: Reading) -> Iterator[PodSet]:
    spec = reading.to(_Replicas).spec
    template = spec.template
    if lender := spec.workload_ref:
        found = reading.in_reach(lender.kind, _Replicas, lender.name)
        if not found:
            reading.note(
                f"its pods are not counted: they are those of {lender.kind} "
                f"{quoted(lender.name)}, which is not given"
            )
            return
        template = found[0].template or found[0].spec.template
    yield PodSet(_required(template), spec.replicas)


def read_daemon_set(reading: Reading) -> Iterator[PodSet]:
    template = _required(reading.to(_Replicas).spec.template)
    spec = replace(template.spec, tolerations=(*template.spec.tolerations, *_OF_DAEMONS))
    yield PodSet(replace(template, spec=spec), None)


def _required(template: PodTemplate | None) -> PodTemplate:
    if template is None:
        raise WorkloadError(NO_TEMPLATE)
    return template


class _Task(Value, frozen=True):
    template: PodTemplate
    name: str = ""
    replicas: Count = 0


class JobSpec(Value, frozen=True):
    """The spec of a Job of Kubernetes' or of Volcano's."""

    template: PodTemplate | None = None
    parallelism: Count = 1
    completions: int | None = None
    suspend: bool = False
    # A Job of Volcano's has these instead.
    tasks: tuple[_Task, ...] = ()
    scheduler_name: str = "volcano"
    priority_class_name: str | None = None

    @property
    def at_once(self) -> int:
        most = MAX_PODS if self.completions is None else max(0, self.completions)
        return min(self.parallelism, most)


class Job(Object, frozen=True):
    """A Job, or the template of one."""

    spec: JobSpec = JobSpec()


def read_job(reading: Reading) -> Iterator[PodSet]:
    spec = reading.to(Job).spec
    reading.note_suspended(spec.suspend)
    yield from _of_job(spec)


def _of_job(job: JobSpec) -> Iterator[PodSet]:
    for index, task in enumerate(job.tasks):
        spec = task.template.spec
        if spec.scheduler_name == PodSpec().scheduler_name:
            spec = replace(spec, scheduler_name=job.scheduler_name)
        spec = replace(
            spec, priority_class_name=spec.priority_class_name or job.priority_class_name
        )
        template = replace(task.template, spec=spec)
        yield PodSet(template, task.replicas, task.name or f"default{index}")
    if not job.tasks:
        yield PodSet(_required(job.template), job.at_once)


class _CronJobSpec(Value, frozen=True):
    job_template: Job = Job()
    suspend: bool = False


class _CronJob(Object, frozen=True):
    spec: _CronJobSpec = _CronJobSpec()


def read_cron_job(reading: Reading) -> Iterator[PodSet]:
    """One run of it."""
    spec = reading.to(_CronJob).spec
    reading.note_suspended(spec.suspend or spec.job_template.spec.suspend)
    yield from _of_job(spec.job_template.spec)


class _Dependency(Value, frozen=True):
    name: str = ""
    status: str = ""


class ReplicatedJob(Value, frozen=True):
    """One entry of a JobSet: a Job, and how many of it."""

    name: str
    template: Job = Job()
    replicas: Count = 1
    depends_on: tuple[_Dependency, ...] = ()


class JobSetSpec(Value, frozen=True):
    """The spec of a JobSet."""

    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    suspend: bool = False


class JobSet(Object, frozen=True):
    """A JobSet, or the template of one in a training runtime."""

    spec: JobSetSpec = JobSetSpec()


def read_job_set(reading: Reading) -> Iterator[PodSet]:
    spec = reading.to(JobSet).spec
    reading.note_suspended(spec.suspend)
    yield from of_job_set(spec)


def of_job_set(spec: JobSetSpec) -> Iterator[PodSet]:
    if not spec.replicated_jobs:
        raise WorkloadError("spec.replicatedJobs is missing")
    for job in spec.replicated_jobs:
        template, count = _required(job.template.spec.template), job.template.spec.at_once
        after = tuple(each.name for each in job.depends_on if each.status == "Complete")
        if not job.replicas:
            yield PodSet(template, 0, job.name)
        for index in range(job.replicas):
            yield PodSet(
                template, count, f"{job.name}-{index}", step=job.name, after=after, copy=index
            )


class _Group(Value, frozen=True):
    worker_template: PodTemplate
    leader_template: PodTemplate | None = None
    size: Count = 1


class _LeaderWorkerSetSpec(Value, frozen=True):
    leader_worker_template: _Group
    replicas: Count = 1


class _LeaderWorkerSet(Value, frozen=True):
    spec: _LeaderWorkerSetSpec


def read_leader_worker_set(reading: Reading) -> Iterator[PodSet]:
    spec = reading.to(_LeaderWorkerSet).spec
    group = spec.leader_worker_template
    leader = group.leader_template or group.worker_template
    yield from of_groups(leader, group.worker_template, spec.replicas, group.size)


def of_groups(
    leader: PodTemplate, worker: PodTemplate, groups: int, size: int, role: str = ""
) -> Iterator[PodSet]:
    """A group's size counts its leader."""
    if not groups:
        yield PodSet(leader, 0, role)
    for group in range(groups):
        yield PodSet(leader, 1, role, first=group)
        if size > 1:
            yield PodSet(worker, size - 1, f"{role}-{group}".lstrip("-"), first=1, copy=group)


class _KnativeSpec(Value, frozen=True):
    template: Template[LooseSpec]


class _Knative(Value, frozen=True):
    spec: _KnativeSpec


def read_knative(reading: Reading) -> Iterator[PodSet]:
    """As a new revision starts."""
    given = reading.to(_Knative).spec.template
    several = len(given.spec.containers) > 1
    containers = (
        as_container(
            each, each.name or (f"user-container-{index}" if several else "user-container")
        )
        for index, each in enumerate(given.spec.containers)
    )
    annotations = reading.metadata.annotations | given.metadata.annotations
    template = Template(
        as_spec(given.spec, containers), replace(given.metadata, annotations=annotations)
    )
    least, initial, most = (_scale(annotations, word) for word in ("min", "initial", "max"))
    count = max(least, initial)
    if not count:
        reading.note(SCALES_TO_ZERO)
    # A largest scale of 0 is none.
    count = min(count, most or count) or 1
    note_growth(reading, "it", count, most)
    yield PodSet(template, count)


def _scale(annotations: dict[str, str], word: str) -> int:
    for key in (f"{_KNATIVE}{word}-scale", f"{_KNATIVE}{word}Scale"):
        if key in annotations:
            with suppress(ValueError):
                number = int(annotations[key])
                if number >= 0:
                    return number
            raise WorkloadError(f"{key} is {quoted(annotations[key])}; write a whole number")
    return 1 if word == "initial" else 0


def note_growth(reading: Reading, what: str, count: int, most: int) -> None:
    if most > count:
        reading.note(f"{what} is taken with {counted(count, 'replica')}, and may grow to {most}")
