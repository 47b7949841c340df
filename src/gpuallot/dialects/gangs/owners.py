"""The workloads that describe a gang themselves: Jobs, JobSet, LeaderWorkerSet, Kubeflow and Ray.

Each function takes an object's metadata and `spec`. It raises ValueError for a malformed one, of
which msgspec's errors are a kind.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Final

from msgspec import Meta, convert
from msgspec.structs import replace

from gpuallot.dialects import kai
from gpuallot.dialects.gangs import spelling
from gpuallot.model import names
from gpuallot.model.gang import Owner, Role
from gpuallot.model.objects import Metadata, Value
from gpuallot.model.pod import Container, Pod, PodClaim, PodSpec
from gpuallot.model.text import quoted
from gpuallot.model.workloads import MAX_PODS, Count

# Each may become a role, which a few bytes of a manifest must not make by the million.
_MOST_JOBS: Final = 10_000
# What is not a number of pods at once, such as `completions`, can be as large as it likes.
_Natural = Annotated[int, Meta(ge=0)]


class _PodSpec(Value, frozen=True):
    containers: tuple[Container, ...] | None = None
    init_containers: tuple[Container, ...] | None = None
    resource_claims: tuple[PodClaim, ...] | None = None


class _Template(Value, frozen=True):
    metadata: Metadata = Metadata()
    spec: _PodSpec = _PodSpec()

    def resources(self) -> frozenset[str]:
        containers = (*(self.spec.containers or ()), *(self.spec.init_containers or ()))
        asked = Pod(PodSpec(containers=containers)).resources_asked()
        if kai.amount_key(self.metadata.annotations):
            asked.add(names.CARDS)
        if self.spec.resource_claims:
            asked.add(spelling.CLAIMS)
        return frozenset(asked)


def _stated_minimum(metadata: Metadata) -> int | None:
    for key in (spelling.KAI_MINIMUM, spelling.VOLCANO_MINIMUM):
        if key in metadata.annotations:
            text = metadata.annotations[key]
            if count := spelling.size(text):
                return count
            raise ValueError(f"{key} is {quoted(text)}, which is not a number of pods")
    return None


def _role(name: str, minimum: int, metadata: Metadata) -> Role:
    return Role(
        name,
        minimum,
        required_domain=metadata.annotations.get(spelling.KAI_REQUIRED, ""),
        preferred_domain=metadata.annotations.get(spelling.KAI_PREFERRED, ""),
    )


class _Job(Value, frozen=True):
    parallelism: _Natural = 1
    completions: _Natural | None = None
    active_deadline_seconds: _Natural | None = None
    template: _Template = _Template()

    @property
    def at_once(self) -> int:
        return min(self.parallelism, MAX_PODS if self.completions is None else self.completions)


def read_job(metadata: Metadata, spec: Mapping[str, Any]) -> Owner:
    """It says nothing of resources, since pods of another Job may be in the same gang."""
    job, stated = convert(spec, _Job), _stated_minimum(metadata)
    limits = (
        job.active_deadline_seconds,
        spelling.number(metadata.labels.get(spelling.KUEUE_SECONDS)),
    )
    return Owner(
        minimum=stated or 1,
        asks=stated is not None or spelling.KAI_REQUIRED in metadata.annotations,
        seconds=min(filter(None, limits), default=None),
    )


class _Task(Value, frozen=True):
    name: str = ""
    template: _Template = _Template()


class _VolcanoJob(Value, frozen=True):
    tasks: tuple[_Task, ...] = ()


def read_volcano_job(_metadata: Metadata, spec: Mapping[str, Any]) -> Owner:
    """Its PodGroup says the rest, but counts only the resources of its first pods."""
    tasks = convert(spec, _VolcanoJob).tasks
    return Owner(resources={task.name: task.template.resources() for task in tasks})


class _JobTemplate(Value, frozen=True):
    metadata: Metadata = Metadata()
    spec: _Job = _Job()


class _ReplicatedJob(Value, frozen=True):
    name: str
    replicas: Count = 1
    template: _JobTemplate = _JobTemplate()
    depends_on: tuple[Any, ...] | None = None

    def roles(self) -> list[Role]:
        """One for all its Jobs, unless each asks for a domain of its own."""
        metadata = self.template.metadata
        each = _role(self.name, _stated_minimum(metadata) or self.template.spec.at_once, metadata)
        if self.replicas > 1 and (each.required_domain or each.preferred_domain):
            return [replace(each, name=copy_of(self.name, n)) for n in range(self.replicas)]
        return [replace(each, minimum=each.minimum * self.replicas)]


class _Startup(Value, frozen=True):
    startup_policy_order: str = ""


class _JobSet(Value, frozen=True):
    replicated_jobs: tuple[_ReplicatedJob, ...] = ()
    startup_policy: _Startup | None = None


def copy_of(role: str, number: int | str) -> str:
    """The role of the pods of one of a JobSet's Jobs."""
    return f"{role}/{number}"


def read_job_set(metadata: Metadata, spec: Mapping[str, Any]) -> Owner:
    read, stated = convert(spec, _JobSet), _stated_minimum(metadata)
    jobs = read.replicated_jobs
    if sum(job.replicas for job in jobs) > _MOST_JOBS:
        raise ValueError(f"it has more than {_MOST_JOBS} Jobs")
    in_order = read.startup_policy and read.startup_policy.startup_policy_order == "InOrder"
    # For a JobSet, KAI's minimum counts replicated Jobs.
    together = 1 if in_order else stated or len(jobs)
    roles: list[Role] = []
    stages: list[Role] = []
    for n, job in enumerate(jobs):
        own = job.roles()
        if _waits_for_first_pod(metadata, job.template.metadata):
            own = [replace(role, minimum=0) for role in own]
        (stages if job.depends_on or n >= together else roles).extend(own)
    return Owner(
        roles=tuple(roles),
        stages=tuple(stages),
        asks=stated is not None,
        resources={job.name: job.template.spec.template.resources() for job in jobs},
    )


def _waits_for_first_pod(*levels: Metadata) -> bool:
    """JobSet's webhook then refuses a Job's other pods until its first has a node."""
    return any(
        spelling.JOB_SET_EXCLUSIVE in each.annotations
        and spelling.JOB_SET_SELECTS not in each.annotations
        for each in levels
    )


class _LeaderWorkers(Value, frozen=True):
    size: Count = 1
    leader_template: _Template | None = None
    worker_template: _Template = _Template()


class _LeaderWorkerSet(Value, frozen=True):
    leader_worker_template: _LeaderWorkers = _LeaderWorkers()
    startup_policy: str = ""


def read_leader_worker_set(metadata: Metadata, spec: Mapping[str, Any]) -> Owner:
    read = convert(spec, _LeaderWorkerSet)
    group = read.leader_worker_template
    roles = (Role(spelling.LEADER, 1), Role(spelling.WORKER, max(group.size - 1, 0)))
    # The workers are then made once the leader is ready, or has a node.
    in_turn = read.startup_policy == "LeaderReady" or spelling.LWS_EXCLUSIVE in metadata.annotations
    return Owner(
        roles=() if in_turn else roles,
        stages=roles if in_turn else (),
        resources={
            spelling.LEADER: (group.leader_template or group.worker_template).resources(),
            spelling.WORKER: group.worker_template.resources(),
        },
    )


class _Replicas(Value, frozen=True):
    replicas: Count | None = None
    template: _Template = _Template()


class _SchedulingPolicy(Value, frozen=True):
    min_available: Count | None = None


class _RunPolicy(Value, frozen=True):
    scheduling_policy: _SchedulingPolicy | None = None
    active_deadline_seconds: _Natural | None = None


class _Elastic(Value, frozen=True):
    min_replicas: Count | None = None


class _Kubeflow(Value, frozen=True):
    run_policy: _RunPolicy = _RunPolicy()
    elastic_policy: _Elastic | None = None
    launcher_creation_policy: str = ""


def read_kubeflow(_metadata: Metadata, spec: Mapping[str, Any]) -> Owner:
    read = convert(spec, _Kubeflow)
    # Each kind has its own name for the field, as in pytorchReplicaSpecs.
    given: Any = next((spec[key] for key in spec if str(key).endswith("ReplicaSpecs")), {})
    replicas = {k.lower(): v for k, v in convert(given, dict[str, _Replicas]).items()}
    counts = {
        name: 1 if each.replicas is None else each.replicas for name, each in replicas.items()
    }
    stages: tuple[Role, ...] = ()
    if read.launcher_creation_policy == "WaitForWorkersReady" and "launcher" in counts:
        stages = (Role("launcher", counts.pop("launcher")),)
    stated = (read.run_policy.scheduling_policy or _SchedulingPolicy()).min_available
    total = sum(counts.values())
    if spelling.WORKER in counts and read.elastic_policy and read.elastic_policy.min_replicas:
        counts[spelling.WORKER] = min(counts[spelling.WORKER], read.elastic_policy.min_replicas)
    if stated and stated < total and spelling.WORKER in counts:
        # Workers are what a job can do with fewer of.
        others = sum(counts.values()) - counts[spelling.WORKER]
        counts[spelling.WORKER] = max(stated - others, 0)
    return Owner(
        roles=tuple(Role(name, counts[name]) for name in sorted(counts)),
        stages=stages,
        asks=bool(stated),
        resources={name: each.template.resources() for name, each in replicas.items()},
        seconds=read.run_policy.active_deadline_seconds,
    )


class _RayGroup(Value, frozen=True):
    group_name: str = spelling.RAY_HEAD
    replicas: _Natural | None = None
    min_replicas: _Natural | None = None
    max_replicas: _Natural | None = None
    num_of_hosts: Count = 1
    suspend: bool | None = None
    template: _Template = _Template()

    def minimum(self, *, scales: bool) -> int:
        wanted = self.min_replicas or (0 if scales else self.replicas or 0)
        if self.max_replicas is not None:
            wanted = min(wanted, self.max_replicas)
        return 0 if self.suspend else wanted * (self.num_of_hosts or 1)


class _RayCluster(Value, frozen=True):
    head_group_spec: _RayGroup = _RayGroup()
    worker_group_specs: tuple[_RayGroup, ...] | None = None
    enable_in_tree_autoscaling: bool | None = None


def read_ray_cluster(metadata: Metadata, spec: Mapping[str, Any]) -> Owner:
    read = convert(spec, _RayCluster)
    workers, scales = read.worker_group_specs or (), bool(read.enable_in_tree_autoscaling)
    groups = (read.head_group_spec, *workers)
    return Owner(
        roles=(
            Role(spelling.RAY_HEAD, 1),
            *(Role(each.group_name, each.minimum(scales=scales)) for each in workers),
        ),
        asks=metadata.labels.get(spelling.RAY_ASKS, "false").lower() != "false",
        resources={each.group_name: each.template.resources() for each in groups},
    )
