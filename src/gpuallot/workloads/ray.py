"""KubeRay's clusters, alone or inside a job or a service."""

from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from gpuallot.model.objects import Value
from gpuallot.model.pod import Container, PodSpec, Resources
from gpuallot.model.text import quoted
from gpuallot.model.workloads import Count, Template
from gpuallot.workloads.kubernetes import note_growth
from gpuallot.workloads.sets import PodSet, PodTemplate, Reading, WorkloadError

_NO_MOST: Final = 2**31 - 1
_AUTOSCALER: Final = Resources({"cpu": "500m", "memory": "512Mi"})
_SUBMITTER: Final = Container(
    "ray-job-submitter",
    Resources({"cpu": "1", "memory": "1Gi"}, {"cpu": "500m", "memory": "200Mi"}),
)


class _Head(Value, frozen=True):
    template: PodTemplate


class _Workers(Value, frozen=True):
    group_name: str
    template: PodTemplate
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: int = _NO_MOST
    num_of_hosts: Count = 1
    suspend: bool = False


class _Autoscaler(Value, frozen=True):
    resources: Resources = _AUTOSCALER


class _ClusterSpec(Value, frozen=True):
    head_group_spec: _Head
    worker_group_specs: tuple[_Workers, ...] = ()
    enable_in_tree_autoscaling: bool = False
    autoscaler_options: _Autoscaler = _Autoscaler()
    suspend: bool = False


class _Cluster(Value, frozen=True):
    spec: _ClusterSpec


def read_cluster(reading: Reading) -> Iterator[PodSet]:
    yield from _of_cluster(reading, reading.to(_Cluster).spec)


def _of_cluster(reading: Reading, spec: _ClusterSpec, *beside_head: Container) -> Iterator[PodSet]:
    reading.note_suspended(spec.suspend)
    head, scales = spec.head_group_spec.template, spec.enable_in_tree_autoscaling
    if scales:
        beside_head = (Container("autoscaler", spec.autoscaler_options.resources), *beside_head)
    containers = (*head.spec.containers, *beside_head)
    yield PodSet(
        replace(head, spec=replace(head.spec, containers=containers)), 1, "head", part="headgroup"
    )
    for group in spec.worker_group_specs:
        title = f"its group {quoted(group.group_name)}"
        replicas = max(0, min(max(group.replicas, group.min_replicas), group.max_replicas))
        if group.suspend:
            reading.note(f"{title} is suspended, and is taken as it will be once resumed")
        if scales and group.max_replicas < _NO_MOST:
            note_growth(reading, title, replicas, group.max_replicas)
        yield PodSet(
            group.template,
            replicas * group.num_of_hosts,
            f"{group.group_name}-worker",
            part=group.group_name,
        )


class _JobSpec(Value, frozen=True):
    ray_cluster_spec: _ClusterSpec | None = None
    cluster_selector: dict[str, str] = {}
    submission_mode: str = "K8sJobMode"
    submitter_pod_template: PodTemplate = Template(PodSpec((_SUBMITTER,)))
    suspend: bool = False


class _Job(Value, frozen=True):
    spec: _JobSpec


def read_job(reading: Reading) -> Iterator[PodSet]:
    yield from _of_job(reading, reading.to(_Job).spec)


def _of_job(reading: Reading, spec: _JobSpec) -> Iterator[PodSet]:
    reading.note_suspended(spec.suspend)
    if spec.cluster_selector:
        reading.note("it runs on a RayCluster that is there already, and adds no worker to it")
    elif spec.ray_cluster_spec:
        sidecar = [_SUBMITTER] if spec.submission_mode == "SidecarMode" else []
        yield from _of_cluster(reading, spec.ray_cluster_spec, *sidecar)
    else:
        raise WorkloadError("it has neither spec.rayClusterSpec nor spec.clusterSelector")
    if spec.submission_mode == "K8sJobMode":
        yield PodSet(spec.submitter_pod_template, 1, "submitter")


class _CronJobSpec(Value, frozen=True):
    job_template: _JobSpec
    suspend: bool = False


class _CronJob(Value, frozen=True):
    spec: _CronJobSpec


def read_cron_job(reading: Reading) -> Iterator[PodSet]:
    spec = reading.to(_CronJob).spec
    reading.note_suspended(spec.suspend)
    yield from _of_job(reading, spec.job_template)


class _ServiceSpec(Value, frozen=True):
    ray_cluster_config: _ClusterSpec
    suspend: bool = False


class _Service(Value, frozen=True):
    spec: _ServiceSpec


def read_service(reading: Reading) -> Iterator[PodSet]:
    spec = reading.to(_Service).spec
    reading.note_suspended(spec.suspend)
    yield from _of_cluster(reading, spec.ray_cluster_config)
